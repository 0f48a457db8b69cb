"""By default a rewrite is as right as its operator, in floats and in integers."""

import pytest
import torch
import torch.nn.functional as F
from quantization import any_chip
from support import Model, host_ops, load
from torch import nn, tensor

import etbackend
from etbackend import AutoTagPartitioner, EtBackendError, op
from etbackend.numerics import decibels
from etbackend.quantization import INT8
from etbackend.sample import SampleBackend

pytestmark = pytest.mark.once

SIZES = tensor([1e-12, 1e-3, 0.7, 2.115, 3e4, 1e12])
# The chip's operators beside `add` and `mul`, the call, its input, and whether the chip takes it.
CALLS = {
    "a wide clamp": ("relu", lambda x: x.clamp(1e-9, 1e9), SIZES, False),
    "a near clamp": ("relu", lambda x: x.clamp(1, 3), SIZES, True),
    "a lower bound": ("relu", lambda x: x.clamp(min=1e-9), SIZES, True),
    "sigmoid": ("tanh", torch.sigmoid, tensor([-20.0, 0]), False),
    "tanh": ("sigmoid clamp.default", torch.tanh, tensor([0.0024, 0.01, 3]).bfloat16(), True),
    "tanh with no clamp": ("sigmoid", torch.tanh, tensor([0.0024, 0.01]).bfloat16(), False),
    "div": ("reciprocal", lambda x: x / (x + x), tensor([5e-42, 1, 1e38]), True),
    "pow": ("log exp maximum", lambda x: x**2.5, tensor([-torch.inf, 2]), True),
    "nearest": ("view expand", lambda x: F.interpolate(x, 82), tensor([[[[1.0, 2]] * 2]]), False),
}


@pytest.mark.parametrize("name", CALLS)
def test_in_floats(name):
    names, function, x, is_taken = CALLS[name]
    ops = ["add.Tensor", "mul.Tensor", *names.split()]
    partitioner = AutoTagPartitioner(SampleBackend(), ops=ops, legalize=True)
    lowered = etbackend.lower(Model(lambda m, x: function(x)), (x,), partitioner)
    assert (not host_ops(lowered)) == is_taken
    tolerance = 1e-4 if x.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(load(lowered)(x), function(x), rtol=tolerance, atol=0)


@pytest.mark.parametrize(("centre", "host"), [(0, []), (-9, ["sigmoid"])])
def test_in_integers_a_lossy_rule_serves_where_its_error_is_below_a_step(centre, host):
    backend = any_chip.chip(op("tanh", "add.Tensor", "mul.Tensor", quantized=INT8), legalize=True)
    model, x = Model(lambda m, x: (x + x).sigmoid()), (torch.randn(64) + centre) / 2
    run = any_chip.Deployed.quantized(backend, model, x)
    assert run.host == host and decibels(run.output, model(x)) > 25


@pytest.mark.parametrize("index", [2**32 + 1, -(2**32) + 1])
def test_a_narrowed_index_does_not_wrap(index):
    class Int32(AutoTagPartitioner):
        def supports(self, node):
            return all(value.dtype != torch.int64 for value in (*node.inputs, *node.outputs))

    model, partitioner = nn.Embedding(4, 2), Int32(SampleBackend(), legalize=True)
    lowered = etbackend.lower(model, (tensor([0]),), partitioner)
    assert "aten.embedding.default" not in host_ops(lowered)
    assert torch.equal(load(lowered)(tensor([1])), model.weight[1:2])
    with pytest.raises((EtBackendError, IndexError)):
        load(lowered)(tensor([index]))
