"""Masks on chips that have only integers."""

import pytest
import torch
from quantization import npus
from quantization.npus import closeness, deployed
from support import Model
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attention
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import etbackend
from etbackend import op, pattern
from etbackend.numerics import decibels
from etbackend.quantization import INT8, INT16, Quantizer

INF, LEAST = torch.inf, torch.finfo(torch.float32).min
CAUSAL = torch.ones(8, 8, dtype=torch.bool).tril()
DISTANCE = (torch.arange(8) - torch.arange(8)[:, None]).abs().float()
pytestmark = pytest.mark.once
slow = pytest.mark.slow


def shifted(z):
    return z - z.amax(-1, keepdim=True)


# Each gives what a softmax reads, from the model, its scores and its ones and zeros.
FORMS = {
    "filled": lambda m, s, k: s.masked_fill(k == 0, -INF),
    "filled mildly": lambda m, s, k: s.masked_fill(k < 0.5, -100),
    "where": lambda m, s, k: torch.where(k.bool(), s, LEAST),
    "added first": lambda m, s, k: (1 - k) * -1e4 + s,
    "subtracted": lambda m, s, k: s - (1 - k) * 1e9,
    "with alpha": lambda m, s, k: torch.add(s, k - 1, alpha=30),
    "a logarithm": lambda m, s, k: s + k.log(),
    "of integers": lambda m, s, k: s + (k.long() - 1) * 10000,
    "multiplied too": lambda m, s, k: s * k + (1 - k) * -1e9,
    "and causal": lambda m, s, k: torch.where(CAUSAL, s, LEAST) + (1 - k) * LEAST,
    "then scaled": lambda m, s, k: (s + (k - 1) * 255) / 4,
    "then a temperature": lambda m, s, k: s.masked_fill(k == 0, -1e9) * m.bias[:, :1, :1].exp(),
    "then viewed": lambda m, s, k: (s + (k - 1) * 255).view(2, 8, 8).view(1, 2, 8, 8),
    "then floored": lambda m, s, k: torch.max(s + (1 - k) * LEAST, torch.tensor(LEAST)),
    "then shifted": lambda m, s, k: shifted(s + (k - 1) * 255),
    "then a bias": lambda m, s, k: s + (k - 1) * 1e4 + m.bias,
    "in a bias": lambda m, s, k: s + (m.bias + (k - 1) * 1e4),
    "filled in a bias": lambda m, s, k: s + m.bias.masked_fill(k == 0, LEAST),
    "by distance": lambda m, s, k: s - DISTANCE * 4 + (k - 1) * 1e4,
    "gentle": lambda m, s, k: s + (k - 1) * 3,
    "filled with 0": lambda m, s, k: s.masked_fill(k == 0, 0),
}


def attending(form, size=1.0, last=lambda z: z.softmax(-1)):
    def forward(m, x, keep):
        return last(form(m, m.q(x) @ x.mT * size, keep)) @ x

    return Model(forward, q=nn.Linear(16, 16), bias=nn.Parameter(torch.randn(2, 8, 8)))


def calls(kept, count=8):
    torch.manual_seed(0)
    return [(torch.randn(1, 2, 8, 16), (torch.arange(8) < kept).float()) for _ in range(count)]


def is_one_delegate(run):
    return len(run.graphs) == 1 and not {"_softmax", "bmm", "exp"} & set(run.host)


@pytest.mark.parametrize(
    "name", [name if name == "subtracted" else pytest.param(name, marks=slow) for name in FORMS]
)
def test_a_mask_works_though_no_sample_is_padded(name):
    model = attending(FORMS[name], 0.5)
    run = deployed(npus.with_softmax(), model, calls(8))
    assert is_one_delegate(run), run.report
    assert min(closeness(run, model, calls(kept)) for kept in (1, 3, 8)) > 33


@slow
@pytest.mark.parametrize("chip", [npus.with_softmax, npus.with_functions, npus.with_tables])
@pytest.mark.parametrize("scheme", [INT8, INT16])
@pytest.mark.parametrize("size", [0.05, 100])
def test_masked_scores_get_no_weight_however_large_the_scores_are(chip, scheme, size):
    def forward(m, x, keep):
        return (m.q(x) @ x.mT * size + (keep - 1) * 1e9).softmax(-1)

    run = deployed(chip(), Model(forward, q=nn.Linear(16, 16)), calls(8), scheme)
    assert is_one_delegate(run)
    for x, keep in calls(3):
        x[..., 3:, :] *= 50  # Far beyond what calibration saw.
        weights = run.loaded(x, keep)[..., :3, :]
        assert not weights[..., 3:].any()
        torch.testing.assert_close(weights.sum(-1), torch.ones(1, 2, 3), atol=0.03, rtol=0)


@slow
@pytest.mark.parametrize("chip", [npus.with_softmax, npus.with_tables])
def test_a_mask_costs_the_other_scores_no_precision(chip):
    masked = attending(FORMS["subtracted"], 2)
    plain = attending(lambda m, s, k: s, 2)
    plain.q = masked.q
    runs = [(deployed(chip(), each, calls(8), INT8), each) for each in (masked, plain)]
    with_mask, without = (closeness(*each, calls(8)) for each in runs)
    assert with_mask > without - 1.5


@slow
@pytest.mark.parametrize("name", ["where", "added first", "subtracted", "filled", "and causal"])
def test_a_row_that_is_wholly_masked_is_as_in_pytorch(name):
    """That is even weights, the weights without the mask, or zeros in the place of NaN."""
    model = attending(FORMS[name], 0.5)
    run = deployed(npus.with_softmax(), model, calls(5) + calls(0, 1))
    assert is_one_delegate(run)
    got, want = run.loaded(*calls(0)[0]), model(*calls(0)[0]).nan_to_num(0)
    torch.testing.assert_close(got, want, atol=0.03, rtol=0)


@slow
@pytest.mark.parametrize("slope", [0, 5])
def test_an_input_may_be_a_mask_and_a_bias_at_once(slope):
    model = Model(lambda m, x, mask: attention(m.q(x) * 20, x, x, mask), q=nn.Linear(16, 16))
    run = deployed(npus.with_tables(), model, [(x, DISTANCE * -slope) for x, _ in calls(8)])
    padded = [(x, DISTANCE * -slope + keep.log()) for x, keep in calls(5)]
    assert is_one_delegate(run) and closeness(run, model, padded) > 30


@slow
def test_layers_share_what_the_host_prepares_but_not_their_scales():
    def forward(m, x, keep):
        for size in (1, 30, 1):
            x = attention(m.q(x) * size, x, x, keep.bool()[None])
        return x

    run = deployed(npus.with_softmax(), Model(forward, q=nn.Linear(16, 16)), calls(6))
    first, second, _ = (n.inputs[0].quantization.scale for n in run.nodes if "softmax" in n.op)
    assert run.host.count("amax") == 1 and second > 3 * first


@slow
def test_a_constant_mask_leaves_nothing_on_the_host():
    model = Model(lambda m, x, _: attention(m.q(x), x, x, is_causal=True), q=nn.Linear(16, 16))
    run = deployed(npus.with_tables(), model, calls(8))
    assert "table" in run.whole and closeness(run, model, calls(8)) > 40


@slow
def test_a_chip_with_attention_of_its_own_gets_no_float_mask():
    model = Model(lambda m, x, mask: attention(m.q(x), x, x, mask), q=nn.Linear(16, 16))
    backend = npus.with_functions("scaled_dot_product_attention")
    run = deployed(backend, model, [(x, keep.log()[None]) for x, keep in calls(8)])
    assert closeness(run, model, [(x, keep.log()[None]) for x, keep in calls(3)]) > 33


@slow
def test_pytorchs_own_layers():
    def forward(m, x, keep):
        padding = (keep == 0).expand(2, 8)
        y = m.block(x[0], src_key_padding_mask=padding)
        return m.heads(y, y, y, padding, attn_mask=~CAUSAL)[0]

    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = Model(forward, block=block, heads=nn.MultiheadAttention(16, 2, batch_first=True))
    run = deployed(npus.with_tables(), model, calls(8))
    with torch.backends.mkldnn.flags(enabled=False):
        assert is_one_delegate(run) and closeness(run, model, calls(3)) > 30


@slow
@pytest.mark.parametrize(
    "steps",
    [
        "mul.Tensor add.Tensor",
        "add.Tensor _softmax",
        "mul.Tensor mul.Tensor",
        "mul.Tensor mul.Tensor add.Tensor _softmax",
    ],
)
def test_a_pattern_may_take_the_mask_with_its_neighbours(steps):
    fused = pattern(*steps.split(), quantized=npus.BOTH)(lambda self, node: None)
    backend = type("AnyChip", (type(npus.with_softmax()),), {"fused": fused})()
    model = attending(FORMS["subtracted"], 0.5)
    run = deployed(backend, model, calls(8))
    assert steps.replace(".Tensor", "").replace(" ", "+") in run.ops
    assert closeness(run, model, calls(3)) > 33


@slow
def test_scores_with_a_fixed_scale():
    tanh = op("tanh", quantized=INT16.fixed(1 / 32768, 0))(lambda self, node: None)
    backend = type("AnyChip", (type(npus.with_softmax()),), {"tanh": tanh})()
    model = attending(lambda m, s, k: s.tanh() + (k - 1) * 1e4, 0.2)
    run = deployed(backend, model, calls(8))
    assert is_one_delegate(run) and closeness(run, model, calls(3)) > 33


@slow
def test_a_softmax_in_float_keeps_its_mask_in_float():
    floats = op("_softmax", "add.Tensor")(lambda self, node: None)
    model = attending(FORMS["added first"], 0.5)
    run = deployed(npus.chip("linear bmm mul.Tensor", floats=floats), model, calls(8))
    assert "amax" not in run.host and closeness(run, model, calls(5)) > 25


@slow
def test_a_dynamic_length():
    @op("linear", "bmm", "add.Tensor", "mul.Tensor", "_softmax", quantized=INT16)
    @op("view", "permute", "expand", quantized=INT16.shared())
    def more(self, node): ...

    backend = type("AnyChip", (etbackend.Simulator,), {"more": more, "legalize": True})()
    model, length = attending(FORMS["subtracted"], 0.5), torch.export.Dim("length", min=3, max=16)
    run = deployed(backend, model, calls(8), dynamic_shapes=(({2: length}, {0: length}),))
    shorter = [(x[:, :, :5].contiguous(), keep[:5]) for x, keep in calls(3)]
    assert is_one_delegate(run) and closeness(run, model, shorter) > 33


@slow
def test_a_term_that_the_scores_can_make_up_is_no_mask():
    model = attending(lambda m, s, k: s + (k - 1) * 20, 20)
    assert closeness(deployed(npus.with_softmax(), model, calls(8)), model, calls(3)) > 25


@slow
@pytest.mark.parametrize("names", ["softmax", "_softmax", "_safe_softmax softmax"])
def test_any_name_for_the_chips_softmax_will_do(names):
    model = Model(
        lambda m, x, keep: attention(m.q(x), x, x, keep.bool()[None]), q=nn.Linear(16, 16)
    )
    run = deployed(npus.chip(f"linear bmm add.Tensor mul.Tensor {names}"), model, calls(4))
    assert is_one_delegate(run) and closeness(run, model, calls(1)) > 33


@slow
def test_a_mask_in_front_of_a_maximum_is_not_quantized_away():
    model = Model(
        lambda m, x, keep: (m.q(x) - 1e3 * (1 - keep[:, None])).amax(2), q=nn.Linear(16, 16)
    )
    assert closeness(deployed(npus.with_tables(), model, calls(8)), model, calls(3)) > 35


UNSAFE = {
    "under a cap": ("added first", lambda z: (z.minimum(z.flip(-2) + 5)).softmax(-1)),
    "by hand": ("then scaled", lambda z: z.exp() / z.exp().sum(-1, keepdim=True)),
    "in a logarithm": ("then scaled", lambda z: z.log_softmax(-1).exp()),
    "with a sink": ("then scaled", lambda z: torch.cat([z, z[..., :1]], -1).softmax(-1)[..., :8]),
    "huge, by hand": ("added first", lambda z: z.exp() / z.exp().sum(-1, keepdim=True)),
}


@slow
@pytest.mark.parametrize("name", [*UNSAFE, "no softmax", "from a layer"])
def test_a_mask_that_cannot_be_made_safe_stays_in_float_with_its_reason(name):
    backend = npus.with_functions("log")
    if name == "no softmax":
        model, backend = attending(FORMS["then scaled"]), npus.with_functions(without="exp sigmoid")
    elif name == "from a layer":
        model = attending(lambda m, s, k: s + (k.expand(8, 8) @ k.diag() - 1) * 255, 0.5)
    else:
        model = attending(FORMS[UNSAFE[name][0]], 0.3, UNSAFE[name][1])
    run = deployed(backend, model, calls(8))
    assert "may hold an infinity, NaN, or a mask" in run.reasons
    assert closeness(run, model, calls(1 if name in ("under a cap", "from a layer") else 5)) > 20
    assert not [op for each in run.report.advice for op in each.ops if "add" in op or "exp." in op]


@slow
@pytest.mark.parametrize("last", [lambda z: z.softmax(-1), UNSAFE["by hand"][1]])
def test_a_mask_survives_training_without_padding(last):
    model, backend = attending(FORMS["with alpha"], 0.2, last), npus.with_tables()
    module = torch.export.export(model, calls(8)[0]).module()
    training = prepare_qat_pt2e(module, Quantizer(backend, prefer=INT16, observer="minmax"))
    for call in calls(8):
        training(*call).square().mean().backward()
    assert all(
        each.grad.isfinite().all() for each in training.parameters() if each.grad is not None
    )
    call = calls(4)[0]
    assert decibels(convert_pt2e(training)(*call), model(*call)) > 25
