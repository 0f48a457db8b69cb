"""Models from torchao's `quantize_`: on the sample, on other chips, and on the host."""

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge
from quantization.any_chip import Deployed, chip
from quantization.intx_models import FLOAT_BYTES, TOKENS, language_model, quantized
from support import Model, assert_runs_like, delegates, host_ops, load, lower_by, owned, reasons
from torch import nn

import etbackend
from etbackend import AutoTagPartitioner, op, serialization
from etbackend.diagnostics import inspect
from etbackend.errors import EtBackendWarning
from etbackend.numerics import decibels
from etbackend.quantization import DYNAMIC_INT4, DYNAMIC_INTX, WEIGHT_INT4, WEIGHT_INTX
from etbackend.serialization.graph_generated import Graph

SHAPES = (({1: torch.export.Dim("length", max=9)},),)
slow, once = pytest.mark.slow, pytest.mark.once


def versions(lowered):
    return [Graph.GetRootAs(each.processed_bytes).Version() for each in delegates(lowered)]


def on_the_host(final):
    return sum(len(each.storage) for each in final.executorch_program.constant_buffer)


def prepared(model, args, partitioner, dynamic_shapes=None):
    edge = to_edge(torch.export.export(model, args, dynamic_shapes=dynamic_shapes))
    return etbackend.prepare(edge, partitioner).to_backend(partitioner)


@pytest.mark.parametrize(
    "route", ["lower", *(pytest.param(r, marks=slow) for r in ("prepare", "to_edge_transform"))]
)
def test_the_sample_packs_each_weight_and_stores_a_tied_table_once(route):
    model, given = language_model(), ((TOKENS,), SamplePartitioner())
    if route == "prepare":
        lowered = prepared(model, *given, SHAPES)
    else:
        route = route.replace("transform", "transform_and_lower")
        lowered = lower_by(route, model, *given, dynamic_shapes=SHAPES)
    assert versions(lowered) == [2] and set(host_ops(lowered)) <= {"aten.sym_size.int"}
    file = lowered.to_executorch().buffer
    assert 0.156 < len(file) / FLOAT_BYTES < 0.2
    assert set(inspect(file).kernels) <= {"aten::sym_size.int"}
    assert_runs_like(model, lowered, (TOKENS,), (TOKENS[:, :1],))


@once
def test_the_tools_take_it_and_use_the_models_names():
    model = language_model()
    inner = model.function
    model.function = lambda m, x: inner(m, x).view(2, x.shape[1], 2, 100)  # It is given a size.
    lowered = etbackend.lower(model, (TOKENS,), SamplePartitioner(), dynamic_shapes=SHAPES)
    assert {"table.weight", "middle.weight_scale", "head.weight"} <= set(owned(lowered)[0])
    assert etbackend.compare(model, lowered, [(TOKENS,), (TOKENS[:, :3],)])
    assert type(model.head.weight).__name__ == "IntxUnpackedToInt8Tensor"


@once
@pytest.mark.parametrize(("trained_in", "stored"), [(torch.bfloat16, 2), (torch.float32, 4)])
def test_scales_take_16_bits_only_where_that_changes_none(trained_in, stored):
    table = quantized(nn.Embedding(16, 64).to(trained_in).float())
    lowered = etbackend.lower(table, (rows := torch.arange(16),), SamplePartitioner())
    (node,) = serialization.read(delegates(lowered)[0].processed_bytes).nodes
    assert node.args["scales"].dtype.itemsize == stored and node.args["zero_points"] is None
    assert torch.equal(load(lowered)(rows), table(rows))


@once
def test_any_other_model_is_still_format_version_1():
    def forward(m, x):
        dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor
        return nn.functional.linear(m.plain(x), dequantize(m.codes, 0.1, 0, -127, 127, torch.int8))

    codes = nn.Buffer(torch.randint(-127, 128, (3, 32), dtype=torch.int8))
    model = Model(forward, plain=nn.Linear(4, 32), codes=codes)
    assert versions(etbackend.lower(model, (torch.randn(2, 4),), SamplePartitioner())) == [1]


@slow
@once
@pytest.mark.parametrize(
    ("schemes", "form", "bits", "block"),
    [
        ((DYNAMIC_INTX, WEIGHT_INTX), {"bits": 3, "group": 64, "symmetric": False}, 3, 64),
        ((DYNAMIC_INT4, WEIGHT_INT4), {"group": 64}, 4, 32),
    ],
    ids=["as given", "repeated"],
)
def test_a_chip_gets_integer_nodes(schemes, form, bits, block):
    layers = op("linear", quantized=schemes[0]), op("embedding", quantized=schemes[1])
    backend, model = chip(*layers, op("relu")), language_model(**form)
    lowered = prepared(model, (TOKENS,), AutoTagPartitioner(backend))
    run = Deployed(backend, model, (TOKENS,), lowered=lowered)
    assert run.whole == ["embedding", "linear", "relu", "linear"]
    found = [node.args["weight"].quantization for node in run.nodes if node.scheme]
    assert {(each.bits, each.block_size) for each in found} == {(bits, (1, block))}


@slow
@once
def test_a_transposed_weight_takes_the_scales_of_its_blocks_along():
    backend, model = chip(op("addmm", quantized=WEIGHT_INT4)), quantized(nn.Linear(64, 6))
    run = Deployed(backend, model, (torch.randn(3, 64),), least=100)
    assert run.whole == ["addmm"] and run.nodes[0].args["mat2"].quantization.block_size == (32, 1)


@slow
def test_what_is_refused_runs_on_the_host_and_stays_integers():
    backend = chip(op("linear", "embedding", quantized=WEIGHT_INT4), op("embedding", "relu"))
    model = language_model(bits=8)
    lowered = etbackend.lower(model, (TOKENS,), AutoTagPartitioner(backend), dynamic_shapes=SHAPES)
    said = " ".join(reasons(lowered))
    assert "runs from -128 to 127" in said and "only the rows" in said
    assert "will not load" not in str(etbackend.explain(lowered))
    folding = ExecutorchBackendConfig(do_quant_fusion_and_const_prop=True)
    final = lowered.to_executorch(folding)
    assert on_the_host(final) / FLOAT_BYTES < 0.3
    assert_runs_like(model, final.buffer, (TOKENS,), (TOKENS[:, :1],), backends=[backend])


@slow
@once
def test_the_host_looks_up_rows_without_dequantizing_the_table():
    table = quantized(nn.Embedding(2000, 64), symmetric=False)
    lowered = lower_by("to_backend", table, (TOKENS,), SamplePartitioner(exclude=["embedding"]))
    final = lowered.to_executorch()
    (plan,) = final.executorch_program.execution_plan
    assert sum(plan.non_const_buffer_sizes) < 2000 * 64 / 4
    assert 0.125 < on_the_host(final) / (4 * 2000 * 64) < 0.17
    assert torch.equal(load(final.buffer)(TOKENS), table(TOKENS))


@slow
@once
def test_a_refused_layer_is_explained_once():
    backend = chip(op("linear", quantized=DYNAMIC_INTX), legalize=True)
    layer, x = quantized(nn.Linear(32, 4)), torch.randn(1, 3, 32)
    (report,) = etbackend.explain(etbackend.lower(layer, (x,), AutoTagPartitioner(backend))).methods
    assert sum(each.ops.get("aten.linear.default", 0) for each in report.refusals) == 1


@slow
def test_the_hosts_integers_can_go_to_a_data_file(tmp_path):
    model, pte, ptd = language_model(), tmp_path / "m.pte", tmp_path / "m.ptd"
    etbackend.save(etbackend.lower(model, (TOKENS,)), pte, data_path=ptd)
    assert ptd.stat().st_size / FLOAT_BYTES < 0.2
    torch.testing.assert_close(etbackend.runtime.load(pte, data_path=ptd)(TOKENS), model(TOKENS))


@slow
@once
def test_a_convolution_gets_its_weight_from_the_host():
    layer = quantized(nn.Conv2d(8, 3, 3), group=4, symmetric=False)
    x = torch.randn(1, 8, 5, 5)
    assert_runs_like(layer, etbackend.lower(layer, (x,), SamplePartitioner()), (x,))


@slow
def test_plain_to_backend_is_right_and_says_how_to_be_fast():
    layer, x = quantized(nn.Linear(32, 4)), torch.randn(3, 32)
    with pytest.warns(EtBackendWarning, match=r"dequantizes their weights.*prepare"):
        lowered = lower_by("to_backend", layer, (x,), SamplePartitioner())
    assert_runs_like(layer, lowered, (x,))


@slow
@once
def test_a_later_partitioner_still_finds_torchaos_operators():
    layer, x = quantized(nn.Linear(32, 8), dynamic=True), torch.randn(3, 32)
    model = nn.Sequential(layer, nn.Tanh())
    chain = [SamplePartitioner(ops=["tanh"]), XnnpackPartitioner()]
    lowered = etbackend.lower(model, (x,), chain)
    assert host_ops(lowered) == [] and decibels(load(lowered)(x), model(x)) > 35
