"""The judge, the methods that mend, mixed precision, and the verdict."""

import ast
import json
import re

import pytest
import torch
from quantization import npus
from quantization.any_chip import Deployed, chip, npu
from quantization.npus import closeness
from support import Model, load
from torch import nn

import etbackend
from etbackend import EtBackendError, op
from etbackend.diagnostics import accuracy_of, signal_to_noise
from etbackend.errors import EtBackendWarning
from etbackend.numerics import decibels
from etbackend.quantization import (
    DYNAMIC_INT4,
    INT8,
    INT8_INT4,
    INT8_PER_TENSOR,
    INT16,
    RESCALE,
    WEIGHT_INT4,
    WEIGHT_INT8,
    edges_of,
)
from etbackend.quantization.accuracy import judge

pytestmark = pytest.mark.once
slow = pytest.mark.slow
short = pytest.mark.filterwarnings("ignore:The quantized model")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def draw(*shapes, count=16):
    return [tuple(map(torch.randn, shapes)) for _ in range(count)]


def quantized(model, calls, backend, **options):
    return etbackend.quantize(model.eval(), calls[0], backend, calibration=calls, **options)


def deployed(model, calls, backend, **options):
    return Deployed(backend, quantized(model, calls, backend, **options), calls[-1], least=20)


def kept(run):
    return {each.method for each in accuracy_of(run.program).methods if each.is_kept}


def with_a_fragile_layer():
    """Two huge channels that a `tanh` flattens leave the others of `second` few steps."""
    layers = {name: nn.Linear(32, 32) for name in ("first", "second", "third", "fourth")}
    layers["second"].bias.data[:2] = torch.tensor([60.0, -60.0])

    def forward(m, x):
        y = m.second(m.first(x))
        return m.fourth(m.third(y.tanh() + y.tanh().mean(-1, True) * y.sigmoid()))

    return Model(forward, **layers), draw((8, 32))


def widths(run):
    return [node.output.quantization.bits for node in run.nodes if "linear" in node.op]


def test_an_odd_sample_is_named_and_does_not_ruin_the_rest():
    model, calls = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)), draw((4, 8), count=8)
    calls[2][0][0, 0] = 9999
    with pytest.warns(EtBackendWarning, match=r"falls short.*calls \[2\] have far larger"):
        run = deployed(model, calls, npu())
    assert closeness(run, model, calls[3:]) > 35
    with pytest.raises(EtBackendError, match="mostly noise"):
        quantized(model, calls, npu(), observer="minmax")


@slow
def test_an_odd_sample_is_kept_too_where_sixteen_bits_can_hold_it():
    model, calls = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)), draw((4, 8), count=8)
    calls[2][0].mul_(100)
    run = deployed(model, calls, npus.with_tables())
    assert min(closeness(run, model, [call]) for call in calls) > 20


def detector(join):
    def forward(m, x):
        y = m.head(x)
        return join(y[:, :4].sigmoid() * 640, y[:, 4:].sigmoid())

    return Model(forward, head=nn.Linear(8, 8)), draw((6, 8))


@pytest.mark.parametrize(
    "join",
    [
        lambda boxes, scores: torch.cat([boxes, scores], 1),
        pytest.param(lambda b, s: torch.cat([torch.cat([b, s], 1)] * 2).T.T, marks=slow),
    ],
)
def test_the_host_joins_scores_to_boxes(join):
    model, calls = detector(join)
    run = deployed(model, calls, npu())
    assert decibels(run.output[:, 4:], model(*calls[-1])[:, 4:]) > 35
    assert len(run.graphs) == 1 and "cat" in run.host and "very different sizes" in run.reasons
    assert accuracy_of(run.program).plain < 1


@slow
def test_an_integer_output_is_widened_and_not_joined_in_float():
    model, calls = detector(lambda boxes, scores: torch.cat([boxes, scores], 1))
    program = quantized(model, calls, npus.with_tables(), integer_io=True)
    assert edges_of(program).outputs[0].bits == 16
    assert accuracy_of(program).parts["part 1 of output 0"] > 30


def test_a_reordered_top_k_is_no_noise():
    def forward(m, x):
        best = m.scores(x).flatten().topk(20).indices
        return m.refine(m.boxes(x)[best])

    model = Model(forward, scores=nn.Linear(4, 1), boxes=nn.Linear(4, 4), refine=nn.Linear(4, 4))
    calls = draw((4096, 4), count=4)
    program = quantized(model, calls, npu())
    assert decibels(program.module()(*calls[0]), model(*calls[0])) < 15  # It is reordered.
    found = accuracy_of(program)
    assert found.decibels > 30 and len(found.parts) == 2


@pytest.mark.parametrize("scheme", [INT8, pytest.param(INT8_PER_TENSOR, marks=slow)])
def test_channels_of_very_different_sizes_are_equalized(scheme):
    first, second, sizes = (
        nn.Conv2d(4, 16, 1),
        nn.Conv2d(16, 16, 3, groups=16),
        torch.logspace(-2, 2, 16),
    )
    first.weight.data *= sizes.view(-1, 1, 1, 1)
    first.bias.data *= sizes
    second.weight.data /= sizes.view(-1, 1, 1, 1)
    model, calls = nn.Sequential(first, nn.ReLU(), second), draw((1, 4, 8, 8))
    before = [p.clone() for p in model.parameters()]
    run = deployed(model, calls, npu(scheme))
    assert closeness(run, model, draw((1, 4, 8, 8))) > 28 and "equalization" in kept(run)
    assert all(map(torch.equal, before, model.parameters()))
    assert signal_to_noise(model, run.program, calls[:2]).worst.alone > 30


BETWEEN = {
    "a pool": lambda m, y: nn.functional.max_pool2d(y.relu(), 2).mean((2, 3)),
    "a padding": lambda m, y: nn.functional.pad(y, (1, 1, 0, 1)).permute(0, 2, 3, 1),
    "a gate": lambda m, y: (y * m.gate.sigmoid()).mean((2, 3), True).flatten(1),
    "a sum": lambda m, y: (y + y.relu()).flatten(2).mT,
    "a function": lambda m, y: y.clamp(-6, 6).mean((2, 3)),
    "other channels": lambda m, y: (y + y.mean(1, True)).mean((2, 3)),
}


@slow
@short
@pytest.mark.parametrize("name", BETWEEN)
def test_equalization_passes_only_what_keeps_the_function(name):
    first, last, sizes = nn.Conv2d(4, 8, 1), nn.Linear(8, 8, bias=False), torch.logspace(-2, 1, 8)
    first.weight.data *= sizes.view(-1, 1, 1, 1)
    first.bias.data *= sizes
    last.weight.data /= sizes
    layers = {"first": first, "last": last, "gate": nn.Parameter(torch.randn(8, 1, 1))}
    model, calls = (
        Model(lambda m, x: m.last(BETWEEN[name](m, m.first(x))), **layers),
        draw((2, 4, 4, 4)),
    )
    run = deployed(model, calls, npu(), goal=15)
    is_possible = name not in ("a function", "other channels")
    assert ("equalization" in kept(run)) == is_possible
    assert not is_possible or closeness(run, model, calls) > 27


@short
@pytest.mark.parametrize(
    "scheme",
    [INT8_INT4, *(pytest.param(each, marks=slow) for each in (WEIGHT_INT4, DYNAMIC_INT4))],
)
def test_four_bits_gain_from_error_feedback(scheme):
    model, mixing = nn.Sequential(nn.Linear(64, 64)), torch.randn(8, 64)
    seen, unseen = ([(x @ mixing + y / 4,) for x, y in draw((32, 8), (32, 64))] for _ in range(2))
    backend = chip(op("linear", quantized=scheme))
    plain, mended = (deployed(model, seen, backend, goal=goal) for goal in (None, 20))
    assert closeness(mended, model, unseen) > closeness(plain, model, unseen) + 8
    assert "rounding with error feedback" in kept(mended)


@slow
@short
@pytest.mark.parametrize(
    "options", [{"stride": 2, "padding": (1, 0)}, {"dilation": 2, "groups": 2}]
)
def test_error_feedback_knows_what_each_tap_of_a_convolution_sees(options):
    model = nn.Sequential(nn.Conv2d(4, 8, (3, 2), bias=False, **options))
    calls = [(nn.functional.interpolate(x, 24, mode="bicubic"),) for (x,) in draw((1, 4, 3, 3))]
    plain, mended = (deployed(model, calls, npu(INT8_INT4), goal=goal) for goal in (None, 20))
    assert closeness(mended, model, calls) > closeness(plain, model, calls) + 4


@short
def test_a_bias_takes_up_a_steady_error():
    """The weight has two readers, so no other method can change it."""
    first, second = nn.Linear(16, 16), nn.Linear(16, 16)
    second.weight = first.weight
    model = Model(lambda m, x: m.first(x) + m.second(x), first=first, second=second)
    calls = [(x / 8 + 1,) for (x,) in draw((8, 16))]
    plain, mended = (deployed(model, calls, npu(INT8_INT4), goal=goal) for goal in (None, 20))
    assert closeness(mended, model, calls) > closeness(plain, model, calls) + 8
    assert "bias correction" in kept(mended)


def test_a_range_is_cut_where_finer_steps_are_worth_more_than_an_outlier():
    model = Model(lambda m, x: m.head(x)[1:], head=nn.Linear(8, 8, bias=False))
    model.head.weight.data[:, 0], calls = 0, draw((16384, 8), count=4)
    for (x,) in calls:
        x[0, 0] = 100
    run = deployed(model, calls, npu())
    assert closeness(run, model, calls) > accuracy_of(run.program).plain + 1
    assert "ranges by error" in kept(run)


@slow
def test_a_range_has_room_for_larger_inputs_where_that_costs_nothing():
    model, calls = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), draw((4, 8))
    larger = [(x * 1.9,) for (x,) in calls]
    roomy, tight = (
        deployed(model, calls, npu(INT16), goal=45, observer=each)
        for each in ("histogram", "minmax")
    )
    assert closeness(roomy, model, larger) > 40 > 25 > closeness(tight, model, larger)


def test_only_the_fragile_layer_is_widened():
    model, calls = with_a_fragile_layer()
    run = deployed(model, calls, npus.with_tables(), goal=30, observer="minmax")
    found = accuracy_of(run.lowered)
    assert run.whole and widths(run) == [8, 16, 8, 8] and found.wide_share == 0.25
    assert closeness(run, model, calls) == pytest.approx(found.decibels, abs=0.5)
    assert found.plain < 25 < 30 < found.decibels and "second (linear)  INT16   25.0%" in re.sub(
        " {3,}I", "  I", str(found)
    )
    assert json.loads(found.to_json())["curve"][0]["share"] == 0
    assert "<circle" in found.to_html() and "<circle" in etbackend.explain(run.lowered).to_html()


def two_widths(*ways, check=None):
    both = [INT8, INT16]
    names = "linear", "tanh", "sigmoid", "add.Tensor", "mul.Tensor", "mean.dim"
    return chip(op(*names, check=check, quantized=both), op(RESCALE, quantized=[*both, *ways]))


@slow
@pytest.mark.parametrize(
    ("ways", "expected"),
    [
        ((), [16] * 4),
        ((INT16.reading(INT8),), [8, 16, 16, 16]),
        ((INT8.reading(INT16),), [16, 16, 8, 8]),
    ],
)
def test_widths_change_only_where_the_chip_can_change_them(ways, expected):
    run = deployed(*with_a_fragile_layer(), two_widths(*ways), goal=30, observer="minmax")
    assert run.whole and widths(run) == expected


@slow
@short
def test_a_layer_that_is_refused_at_its_wide_scales_goes_back_to_the_narrow_ones():
    def check(node):
        found = node.output.quantization
        return "linear" not in node.op or found.bits == 8 or found.scale == 1

    backend = two_widths(INT16.reading(INT8), INT8.reading(INT16), check=check)
    run = deployed(*with_a_fragile_layer(), backend, goal=30, observer="minmax")
    assert run.whole and widths(run) == [8] * 4


@slow
@pytest.mark.parametrize("schemes", [[INT8_INT4, INT8], [WEIGHT_INT4, WEIGHT_INT8]])
def test_weights_are_widened_too(schemes):
    layers = {name: nn.Linear(32, 32) for name in ("main", "side", "last")}
    model = Model(lambda m, x: m.last(m.main(x) + m.side(x) / 20), **layers)
    run = deployed(model, draw((8, 32)), chip(op("linear", quantized=schemes)), goal=30)
    assert sorted(node.args["weight"].quantization.bits for node in run.nodes) == [4, 8, 8]
    assert [each.layer for each in accuracy_of(run.program).wide] == [
        "main (linear)",
        "last (linear)",
    ]


@slow
def test_a_pinned_scheme_stays_and_the_advice_is_to_lift_it():
    model, calls = with_a_fragile_layer()
    with pytest.warns(EtBackendWarning, match="prefer=INT16 it reaches") as caught:
        run = deployed(
            model, calls, npus.with_tables(), goal=30, prefer={"s*d": INT8}, observer="minmax"
        )
    assert widths(run)[1] == 8 and "comes from second (linear)" in str(caught[0].message)


def test_noise_is_refused_with_advice_that_works():
    layers = nn.Linear(8, 8), nn.Linear(8, 8), nn.Hardswish(), nn.Linear(8, 8), nn.Linear(8, 8)
    layers[1].bias.data[0], layers[3].weight.data[:, 0] = 3000, 0
    layers[3].weight.data *= 30
    model = Model(
        lambda m, x: m.b(m.a(x) * m.gain),
        a=nn.Sequential(*layers[:3]),
        b=nn.Sequential(*layers[3:]),
        gain=torch.tensor(1.5),
    )
    calls, options = draw((8, 8)), {"observer": "minmax"}
    with pytest.raises(EtBackendError, match=r"mostly noise.*comes from.*on the host") as caught:
        quantized(model, calls, npu(), **options)
    advice = ast.literal_eval(re.search(r"in_float=(\[.*?\])", str(caught.value))[1])
    run = deployed(model, calls, npu(), in_float=advice, **options)
    assert closeness(run, model, calls) > 20 and run.graphs
    with pytest.warns(EtBackendWarning, match="mostly noise"):
        quantized(model, calls, npu(), goal=15, **options)


@slow
def test_a_metric_of_the_callers_own_is_the_goal():
    model, calls = with_a_fragile_layer()
    named = Model(lambda m, x: {"logits": m.net(x)}, net=model)

    def nearness(got, want):
        return -(got["logits"] - want["logits"]).abs().max()

    options = {"metric": nearness, "observer": "minmax"}
    loose, tight = (
        quantized(named, calls, npus.with_tables(), goal=g, **options) for g in (-1, -0.005)
    )
    assert not accuracy_of(loose).wide and accuracy_of(tight).wide
    reached = [nearness(tight.module()(*call), named(*call)) for call in calls]
    assert torch.stack(reached).mean().item() == pytest.approx(accuracy_of(tight).figure, rel=0.01)
    with pytest.raises(EtBackendError, match="float model itself scores"):
        quantized(named, calls, npu(), **options)
    with pytest.raises(EtBackendError, match=r"`metric` failed.*KeyError"):
        quantized(named, calls, npu(), metric=lambda got, want: got[0], goal=1)


@pytest.mark.parametrize("goal", ["20", float("nan"), True])
def test_a_goal_is_a_number(goal):
    with pytest.raises(EtBackendError, match="number of decibels"):
        quantized(nn.Linear(4, 4), draw((1, 4)), npu(), goal=goal)


@short
def test_what_was_fitted_does_not_flatter_the_figure():
    """Its 256 taps can make up for each other on twelve samples, and on no others."""
    model, calls = nn.Sequential(nn.Linear(256, 64)), draw((1, 256))
    run = deployed(model, calls, npu(INT8_INT4))
    assert accuracy_of(run.program).decibels < closeness(run, model, calls[12:]) + 1


@slow
def test_it_is_the_same_every_time_and_with_no_answer_remembered(monkeypatch):
    model, calls = with_a_fragile_layer()
    first, state = quantized(model, calls, npus.with_tables(), goal=40), torch.get_rng_state()
    monkeypatch.setattr(judge, "_REMEMBERED", 0)
    with torch.inference_mode():
        second = quantized(model, calls, npus.with_tables(), goal=40)
    assert accuracy_of(first) == accuracy_of(second) and torch.equal(state, torch.get_rng_state())
    assert torch.equal(first.module()(*calls[0]), second.module()(*calls[0]))


@slow
def test_state_is_judged_from_call_to_call():
    def forward(m, x):
        m.total.copy_(m.total * 0.9 + m.layer(x))
        return m.total * 2

    model, calls = Model(forward, layer=nn.Linear(8, 8)), draw((2, 8))
    model.register_buffer("total", torch.zeros(2, 8))
    program = quantized(model, calls, npu())
    assert not model.total.any()
    got, want = (torch.stack([f(*c).clone() for c in calls]) for f in (program.module(), model))
    assert accuracy_of(program).decibels == pytest.approx(decibels(got, want), abs=1.5)


COMPARISONS = {
    "a minimum": lambda m, x, y: torch.minimum(x, y) == x,
    "a peak": lambda m, x, y: nn.functional.max_pool2d(x[None], 3, 1, 1) == x,
    "a row's largest": lambda m, x, y: x >= x.amax(-1, True),
    "after a layer": lambda m, x, y: torch.maximum(z := m.layer(x), y) != z,
    "a bound": lambda m, x, y: (m.layer(x) * 9).clamp(-3, 1.7) == 1.7,
    "a sum": lambda m, x, y: x.round() + y.round() == 1,
}


@pytest.mark.parametrize(
    "name", [n if n == "a minimum" else pytest.param(n, marks=slow) for n in COMPARISONS]
)
def test_a_comparison_is_not_rounded_on_one_side(name):
    def forward(m, x, y):
        return COMPARISONS[name](m, x, y), m.other(x)

    model, calls = (
        Model(forward, layer=nn.Linear(8, 8), other=nn.Linear(8, 8)),
        draw((16, 8), (16, 8)),
    )
    backend = npu(
        INT8, op("minimum", "maximum", quantized=INT8), op("amax", quantized=INT8.shared())
    )
    program = quantized(model, calls, backend).module()
    agrees = [program(*call)[0] == model(*call)[0] for call in calls]
    assert torch.stack(agrees).float().mean() > 0.99


class Block(nn.Sequential):
    pass


@pytest.mark.parametrize(
    ("selector", "on_host"),
    [
        (Block, ["addmm", "sigmoid"]),
        ("*.1", ["sigmoid"]),
        (torch.ops.aten.sigmoid, ["sigmoid"]),
        pytest.param("aten.linear", ["addmm", "addmm"], marks=slow),
        pytest.param(["Sigmoid", "hardswish"], ["sigmoid", "mul"], marks=slow),
    ],
)
def test_in_float_takes_classes_patterns_and_operators(selector, on_host):
    model = nn.Sequential(Block(nn.Linear(4, 4), nn.Sigmoid()), nn.Linear(4, 4), nn.Hardswish())
    run = deployed(model, draw((2, 4), count=2), npu(), in_float=selector)
    assert [each for each in run.host if each in ("addmm", "sigmoid", "mul")] == on_host


@slow
def test_the_closest_preference_counts():
    model = nn.Sequential(Block(nn.Linear(4, 4), nn.Linear(4, 4)), nn.Linear(4, 4), nn.Tanh())
    prefer = {"0.1": INT8, nn.Linear: INT16, "": INT8, "tanh": INT16}
    run = deployed(model, draw((2, 4), count=2), npus.with_tables(), prefer=prefer)
    assert widths(run) == [16, 8, 16] and run.nodes[-1].output.quantization.bits == 16
    with pytest.raises(EtBackendError, match="names 'Conv2d', and the model runs no"):
        quantized(model, draw((2, 4)), npu(), in_float=nn.Conv2d)


def test_signal_to_noise_takes_a_program_with_integers_at_its_edges():
    model, calls = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid()), draw((4, 8), count=2)
    floats, integers = (quantized(model, calls, npu(), integer_io=x) for x in (False, True))
    assert signal_to_noise(model, integers, calls) == signal_to_noise(model, floats, calls)
    x = edges_of(integers).inputs[0].quantize(calls[0][0])
    assert signal_to_noise(model, integers, (x,)).worst.alone > 35


def test_a_rare_class_is_no_noise_where_it_is_absent():
    model, calls = nn.Sequential(nn.Linear(8, 1), nn.Sigmoid()), draw((1, 8), count=32)
    model[0].weight.data *= 12
    model[0].bias.data -= 7
    found = accuracy_of(quantized(model, calls, npu()))
    assert found.decibels > 25 and not found.odd_samples


@slow
def test_what_scores_have_in_common_does_not_hide_their_order():
    model, calls = Model(lambda m, x: m.head(x).argmax(-1), head=nn.Linear(8, 8)), draw((32, 8))
    model.head.bias.data += 100
    program = quantized(model, calls, npus.with_tables())
    agrees = [program.module()(*call) == model(*call) for call in calls]
    assert torch.stack(agrees).float().mean() > 0.95 and "A choice" in str(accuracy_of(program))


@short
def test_a_repeated_sample_is_not_taken_for_an_unseen_one():
    model, calls = nn.Sequential(nn.Linear(64, 8)), draw((1, 64), count=1) * 16
    found = accuracy_of(quantized(model, calls, npu(INT8_INT4)))
    assert not found.held_out and not found.methods


def test_one_number_for_each_sample_gets_room_beyond_those_that_were_seen():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
    calls, unseen = draw((1, 8)), draw((1, 8), count=200)
    plain, roomy = (deployed(model, calls, npu(), goal=goal) for goal in (None, 20))
    assert closeness(roomy, model, unseen) > closeness(plain, model, unseen) + 6


@slow
def test_an_index_that_is_state_stays_so():
    def forward(m, x):
        y = m.layer(x) + m.table[m.step]
        m.step.add_(1)
        return y

    model, calls = Model(forward, layer=nn.Linear(4, 4)), draw((1, 4), count=8)
    model.register_buffer("table", torch.randn(16, 4))
    model.register_buffer("step", torch.zeros(1, dtype=torch.long))
    lowered = etbackend.lower(
        quantized(model, calls, npu()), partitioner=etbackend.AutoTagPartitioner(npu())
    )
    run = load(lowered, npu())
    assert min(decibels(run(*call), model(*call)) for call in calls) > 25


@slow
def test_the_report_outlasts_a_file_and_a_recurrent_layer_has_its_noise(tmp_path):
    model, calls = Model(lambda m, x: m.cell(x)[0], cell=nn.GRU(4, 4)), draw((2, 1, 4))
    program = quantized(model, calls, npus.with_tables())
    assert signal_to_noise(model, program, calls[:2]).layers[-1].so_far > 20
    torch.export.save(program, tmp_path / "model.pt2")
    partitioner = etbackend.AutoTagPartitioner(npus.with_tables())
    lowered = etbackend.lower(torch.export.load(tmp_path / "model.pt2"), partitioner=partitioner)
    assert accuracy_of(lowered) == accuracy_of(program)
