"""A PT2E model, in each form that `lower` takes."""

import pytest
import torch
from etbackend.partitioners import OwningPartitioner, SamplePartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from support import Model, assert_runs_like, host_ops, owned
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import etbackend

X = torch.randn(3, 8, generator=torch.Generator().manual_seed(0))
SHAPES = ({0: torch.export.Dim("batch", min=2, max=9)},)


@pytest.fixture(scope="module")
def converted():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval()
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    prepared = prepare_pt2e(
        torch.export.export(model, (X,), dynamic_shapes=SHAPES).module(), quantizer
    )
    prepared(X)
    return convert_pt2e(prepared)


def test_an_exported_program_is_repaired_and_stays_dynamic(converted):
    program = torch.export.export(converted, (X,), dynamic_shapes=SHAPES)
    lowered = etbackend.lower(program, partitioner=SamplePartitioner())
    assert not [name for name in owned(lowered)[0] if "frozen" in name]
    assert_runs_like(converted, lowered, (X,), (X.repeat(3, 1),))


def test_a_graph_module_inside_a_model_is_repaired(converted):
    model = Model(None)
    model.function, model.inner = lambda m, x: m.inner(x).neg(), converted
    lowered = etbackend.lower(model, (X,), SamplePartitioner())
    assert not [name for name in owned(lowered)[0] if "frozen" in name]
    assert model.inner is converted
    assert_runs_like(model, lowered, (X,))


def test_xnnpack_still_finds_its_quantized_layers(converted):
    lowered = etbackend.lower(converted, (X,), OwningPartitioner(XnnpackPartitioner()))
    assert host_ops(lowered) == []
    assert_runs_like(converted, lowered, (X,))
