"""Norms, long softmaxes and quotients keep their precision in integers."""

import math

import pytest
import torch
from quantization import npus
from quantization.npus import closeness, deployed
from support import Model
from torch import nn
from torch.nn import functional as F

from etbackend.quantization import INT8, INT16

pytestmark = pytest.mark.once
slow = pytest.mark.slow


def centred(x, dim=-1):
    return x - x.mean(dim, keepdim=True)


def by_hand(function):
    return lambda: Model(function, gain=nn.Parameter(1 + torch.rand(64)))


NORMS = {
    "layer": lambda: nn.LayerNorm(64),
    "rms": lambda: nn.RMSNorm(64),
    "group": lambda: nn.GroupNorm(8, 16),
    "instance": lambda: nn.InstanceNorm1d(16, affine=True),
    "llama's": by_hand(lambda m, x: m.gain * (x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt())),
    "a quotient": by_hand(lambda m, x: x / ((x * x).mean(-1, True) + 1e-6).sqrt()),
    "centred twice": by_hand(
        lambda m, x: centred(x) / (centred(x).pow(2).mean(-1, True) + 1e-5).sqrt()
    ),
    "by variance": by_hand(
        lambda m, x: centred(x) * (x.var(-1, unbiased=False, keepdim=True) + 1e-5).rsqrt()
    ),
    "of channels": by_hand(lambda m, x: x * (x.square().mean(1, True) + 1e-6).pow(-0.5)),
}


def rows():
    x = torch.randn(2, 16, 64)
    x[0, 0, 7], x[1, 5] = 500, 0
    return [(x,)]


@pytest.mark.parametrize(
    "name", [n if n == "layer" else pytest.param(n, marks=slow) for n in NORMS]
)
def test_a_huge_token_and_a_blank_one_do_not_ruin_the_others(name):
    model, calls = NORMS[name](), rows()
    run = deployed(npus.with_functions(), model, calls)
    assert "bmm" in run.whole and closeness(run, model, calls) > 38


@slow
@pytest.mark.parametrize(
    "chip",
    [
        lambda: npus.with_functions(without="bmm"),
        npus.with_tables,
        lambda: npus.with_tables(interpolates_tables=True),
    ],
)
def test_the_same_on_other_chips(chip):
    model, calls = nn.LayerNorm(64), rows()
    run = deployed(chip(), model, calls)
    assert run.whole and closeness(run, model, calls) > 38


@slow
def test_an_epsilon_counts_where_the_rows_are_as_small():
    model, calls = nn.LayerNorm(64), [(torch.randn(16, 64) * 2e-3,)]
    assert closeness(deployed(npus.with_tables(), model, calls), model, calls) > 60


@slow
@pytest.mark.parametrize(
    ("name", "operator"),
    [("layer", "native_layer_norm"), ("llama's", "rms_norm"), ("group", "native_group_norm")],
)
def test_a_chips_own_norm_gets_a_weight_and_a_bias(name, operator):
    model, calls = NORMS[name](), [(torch.randn(2, 16, 64),)]
    for each in model.parameters():
        each.data *= torch.logspace(-2, 1, len(each))
        each.data += 0.01
    run = deployed(npus.with_functions(operator), model, calls)
    (node,) = run.nodes
    x, weight, bias = (node.args.get(each) for each in ("input", "weight", "bias"))
    assert operator in node.op and (weight.dtype, weight.quantization.axis) == (torch.int8, 0)
    if name != "llama's":
        scale = x.quantization.scale * weight.quantization.scale
        assert bias.dtype == torch.int32 and torch.equal(bias.quantization.scale, scale)
    assert closeness(run, model, calls) > 60


@slow
@pytest.mark.parametrize(("length", "sums"), [(32, 1), (2048, 2)])
def test_only_a_long_softmax_is_normalized_twice(length, sums):
    model = Model(lambda m, x: x.softmax(-1))
    calls = [(torch.randn(32, length) * torch.logspace(-1, 1, 32)[:, None],)]
    run = deployed(npus.with_tables(), model, calls)
    assert run.whole.count("sum") == sums and closeness(run, model, calls) > 50


LENGTHS = {
    "layer": lambda x: F.layer_norm(x, [64]),
    "rms": lambda x: F.rms_norm(x, [64], eps=1e-9),
    "normalize": lambda x: F.normalize(x, dim=-1),
    "std": lambda x: centred(x) / (x.std(-1, keepdim=True) + 1e-6),
    "a sum": lambda x: x * (x.square().sum(-1, True) + 1e-9).rsqrt(),
    "a mean": lambda x: x / x.square().mean(-1).sqrt()[:, None],
    "cosine": lambda x: F.cosine_similarity(x, x + x.flip(-1)),
}


@slow
@pytest.mark.parametrize("name", LENGTHS)
@pytest.mark.parametrize("without", ["", "rsqrt reciprocal", "rsqrt reciprocal sum mean.dim"])
def test_a_row_may_be_far_smaller_than_in_calibration(name, without):
    model, x = Model(lambda m, x: LENGTHS[name](x + x)), torch.randn(16, 64)
    run = deployed(npus.with_functions("index_select", without), model, [(x,)])
    small = x * torch.logspace(-2, 0, 16)[:, None]
    assert (without or run.whole) and closeness(run, model, [(small,)]) > 33


@slow
@pytest.mark.parametrize("without", ["mean.dim", "sum"])
def test_or_shifted(without):
    model, x = nn.LayerNorm(64), torch.randn(16, 64)
    backend = npus.with_functions(without=without)
    assert closeness(deployed(backend, model, [(x,)]), model, [(x / 2 + 1,)]) > 50


@slow
def test_a_mean_over_fewer_tokens_than_in_calibration():
    model = Model(lambda m, x, keep: (x * keep).sum(1) / keep.sum(1).clamp(min=1e-9))
    x, keep = torch.randn(4, 1, 16).expand(4, 12, 16).clone(), torch.ones(4, 12, 1)
    run = deployed(npus.with_tables(), model, [(x, keep)])
    assert run.whole and closeness(run, model, [(x, keep * (torch.arange(12) < 1)[:, None])]) > 50


GUARDED = {
    "a sum": lambda h: h / (h.mean(-1, True) + 1e-6),
    "a clamp": lambda h: h / h.sum(-1, True).clamp(min=1e-9),
    "normalize": lambda h: F.normalize(h, dim=-1),
}


@slow
@pytest.mark.parametrize("name", GUARDED)
@pytest.mark.parametrize("without", ["", "reciprocal"])
def test_an_epsilon_is_not_rounded_to_zero(name, without):
    model, calls = Model(lambda m, x: GUARDED[name](x.relu())), [(torch.randn(16, 16),)]
    calls[0][0][3] = 0
    run = deployed(npus.with_functions(without=without), model, calls, INT8)
    assert ("div" in run.host) == bool(without)
    assert run.output.isfinite().all() and closeness(run, model, calls) > 25


def gelu_by_hand(m, x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


@slow
@pytest.mark.parametrize("gelu", [gelu_by_hand, lambda m, x: F.gelu(x)])
def test_a_huge_operand_does_not_ruin_a_gelu(gelu):
    model, x = Model(gelu), torch.linspace(-4, 4, 256).index_fill(0, torch.tensor(0), -200)
    run = deployed(npus.with_functions(without="erf"), model, [(x,)])
    assert run.whole and closeness(run, model, [(x,)]) > 50


@slow
def test_a_rewrite_in_the_preferred_bits_is_better_than_fewer_bits():
    def narrow(names):
        return npus.chip(names, "flip", type(npus.with_functions()), INT8)

    calls = [(torch.randn(16, 16),)]
    run = deployed(narrow("gelu"), nn.GELU(), calls)
    assert "gelu" not in run.whole and closeness(run, nn.GELU(), calls) > 60
    assert deployed(narrow("gelu"), nn.GELU(), calls, INT8).whole == ["gelu"]
    assert deployed(narrow("sin"), Model(lambda m, x: x.sin()), calls, INT16).whole == ["sin"]
