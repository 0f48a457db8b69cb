"""`Simulator` runs what a class only declares. Most tests of integers and layout run on it too."""

import pytest
import torch
from quantization import npus
from support import ROOT, Model, assert_runs_like, delegates, host_ops
from torch import nn

import etbackend
from etbackend import AutoTagPartitioner, EtBackendError, op, pattern
from etbackend.backend import Weights
from etbackend.backend.base import rules
from etbackend.quantization import INT8, INT16, INT16_INT4

X = torch.randn(1, 4, 6, 5)


class AnyChip(etbackend.Simulator):
    channels_last = owns_state = True

    @op("convolution", "add.Tensor", "permute")
    @pattern("convolution", "relu")
    def instruction(self, node):
        raise AssertionError("A simulator calls no emitter.")


@pytest.mark.parametrize("depthwise", ["OHWI", "IHWO"])
def test_floats_with_a_layout_a_pattern_and_state(depthwise):
    def forward(m, x):
        m.total.add_(m.up(m.depthwise(x).relu()))
        return m.total + x

    layers = {"depthwise": nn.Conv2d(4, 8, 3, groups=4), "up": nn.ConvTranspose2d(8, 4, 3)}
    model, backend = Model(forward, **layers), AnyChip()
    model.register_buffer("total", torch.ones(1, 4, 6, 5))
    backend.depthwise_layout = depthwise
    lowered = etbackend.lower(model, (X,), AutoTagPartitioner(backend))
    (delegate,) = delegates(lowered)
    assert not host_ops(lowered) and etbackend.serialization.read(delegate.processed_bytes).state
    assert_runs_like(model, lowered.to_executorch().buffer, (X,), (-X,), backends=[backend])


def test_it_runs_only_what_it_declares():
    model = Model(lambda m, x: x.sin())
    with pytest.raises(EtBackendError, match=r"no method for aten\.sin"):
        etbackend.lower(model, (X,), AutoTagPartitioner(AnyChip(), ops=["sin"]))
    other = type("Other", (etbackend.Simulator,), {"f": op("sin")(lambda self, node: None)})()
    (delegate,) = delegates(etbackend.lower(model, (X,), AutoTagPartitioner(other)))
    with pytest.raises(EtBackendError, match="not one of the backend's operators"):
        AnyChip().load(delegate.processed_bytes, Weights(lambda key: None))


@pytest.mark.parametrize(("prefer", "bits"), [(None, (16, 4)), (INT8, (8, 8))])
def test_a_list_of_schemes_is_in_order_of_preference(prefer, bits):
    backend = npus.chip("linear", schemes=[INT16_INT4, INT16, INT8])
    (node,) = npus.deployed(backend, nn.Linear(5, 3), [(X,)], prefer).nodes
    assert tuple(value.quantization.bits for value in node.inputs[:2]) == bits
    assert [rule.scheme for rule in rules(backend).singles[node.op]] == [INT16_INT4, INT16, INT8]


@pytest.mark.parametrize("schemes", [[], [INT8, None], "INT8"])
def test_a_list_of_anything_else_is_an_error(schemes):
    with pytest.raises(EtBackendError, match="a scheme or a list of them"):
        op("linear", quantized=schemes)


def test_the_example_is_short():
    assert len((ROOT / "examples/integer_npu.py").read_text().splitlines()) < 50
