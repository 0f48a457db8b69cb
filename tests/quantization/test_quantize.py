"""`quantize`, the `Quantizer` and integers at a model's edges."""

import io

import pytest
import torch
from quantization.any_chip import Deployed, chip, net, npu, only_2d
from support import Model, load, weight
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import etbackend
from etbackend import AutoTagPartitioner, EtBackendError, Unsupported, op
from etbackend import quantization as schemes
from etbackend.errors import EtBackendWarning
from etbackend.numerics import decibels
from etbackend.quantization import INT8, INT16, RESCALE, Quantizer, edges_of
from etbackend.sample import SampleBackend
from etbackend.testing.cases import CASES

pytestmark = [pytest.mark.slow, pytest.mark.once]

X = torch.randn(2, 3, 6, 8, generator=torch.Generator().manual_seed(0))
ROWS = torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(0))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8)).eval()


def dequantizes(program):
    return sum("dequantize" in node.name for node in program.graph.nodes)


@pytest.mark.parametrize(
    ("name", "dtype", "bits", "least"),
    [
        ("INT8_PER_TENSOR", torch.int8, 8, 30),
        ("INT8_SYMMETRIC", torch.int8, 8, 30),
        ("UINT8", torch.uint8, 8, 30),
        ("INT8_INT4", torch.int8, 4, 17),
        ("INT16", torch.int16, 8, 40),
        ("WEIGHT_INT8", torch.float32, 8, 40),
        ("WEIGHT_INT4", torch.float32, 4, 17),
        ("DYNAMIC_INT8", torch.float32, 8, 35),
        ("DYNAMIC_INT4", torch.float32, 4, 17),
    ],
)
def test_each_named_scheme(name, dtype, bits, least):
    scheme, model = getattr(schemes, name), mlp()
    backend = chip(
        op("linear", quantized=scheme), op("relu", quantized=scheme if scheme.is_static else None)
    )
    data = {"calibration": [(ROWS,)]} if scheme.is_static else {}
    run = Deployed(backend, etbackend.quantize(model, (ROWS,), backend, **data), (ROWS,))
    assert run.whole == ["linear", "relu", "linear"] and decibels(run.output, model(ROWS)) > least
    assert {(n.scheme, n.output.dtype, n.inputs[1].quantization.bits) for n in run.nodes[::2]} == {
        (scheme, dtype, bits)
    }


def test_what_the_backend_refuses_stays_in_float():
    def check(node):
        return node.inputs[-1].shape != (4,) or node.inputs[1].shape[1] == 3 or Unsupported("1x1")

    model = net()
    run = Deployed.quantized(npu(check=check, legalize=False), model, X)
    assert run.host == ["convolution"] and "1x1" in run.reasons
    assert torch.equal(run.program.state_dict["middle.weight"], model.middle.weight)


def test_so_does_what_it_refuses_only_for_its_scales():
    def check(node):
        return "mul" not in node.op or node.output.quantization.scale < 2 or Unsupported("coarse")

    model = Model(lambda m, x: (y := x + x) * m.gain + y * m.small, gain=weight(8), small=weight(8))
    model.gain.data *= 1000
    run = Deployed.quantized(npu(check=check), model, X)
    assert run.host == ["mul"] and "coarse" in run.reasons and "mul" in run.ops
    assert run.program.state_dict["gain"].dtype == torch.float32


def test_a_submodule_is_left_in_float():
    model = net()
    run = Deployed.quantized(npu(), model, X, in_float="middle")
    assert run.host == ["convolution"] and "'middle' was left in float" in run.reasons
    both = npu(INT8, op("convolution"))
    run = Deployed.quantized(both, model, X, in_float=["middle"])
    assert [node.scheme for node in run.nodes if node.channels_last] == [INT8, None]
    assert "_native_batch_norm" in Deployed.quantized(npu(), model, X, in_float="stem.1").host[0]
    with pytest.raises(EtBackendError, match="Did you mean 'middle'"):
        Deployed.quantized(both, model, X, in_float=["midle"])


def test_a_view_among_float_operators_is_not_rounded():
    model = Model(lambda m, x: (x.sin().flatten(1).cos(), x + x))
    run = Deployed.quantized(npu(), model, X)
    assert run.ops == ["add"] and dequantizes(run.program) == 2


def test_shared_and_fixed_scales_meet_in_a_concatenation():
    fixed = op("tanh", quantized=INT8.fixed(1 / 128, 0))
    backend = npu(INT8, fixed, op(RESCALE, quantized=INT8))
    model = Model(
        lambda m, x: torch.cat([x.tanh().flatten(2), (x + x).flatten(2), x.flatten(2)], 1)
    )
    run = Deployed.quantized(backend, model, X)
    assert run.whole.count("quantize_per_tensor") == 1 and decibels(run.output, model(X)) > 30
    assert run.nodes[0].output.quantization.scale == 1 / 128
    assert len({value.quantization for value in run.nodes[-1].inputs}) == 1


def test_a_preferred_scheme():
    backend = npu(INT8, op("linear", "relu", quantized=INT16), fuses=False)
    assert Deployed.quantized(backend, mlp(), ROWS).nodes[0].scheme == INT16
    assert Deployed.quantized(backend, mlp(), ROWS, prefer=INT8).nodes[0].scheme == INT8


def test_one_submodule_gets_wider_integers():
    both = [op("linear", "relu", quantized=scheme) for scheme in (INT8, INT16)]
    ways = [op(RESCALE, quantized=a.reading(b)) for a, b in ((INT8, INT16), (INT16, INT8))]
    model = nn.Sequential(mlp(), nn.Linear(8, 8), nn.Linear(8, 4))
    prefer = {"": INT16, "0": INT8, "0.0": INT16, "2": INT8}
    run = Deployed.quantized(chip(*both, *ways), model, ROWS, prefer=prefer)
    assert run.whole.count("quantize_per_tensor") == 3 and decibels(run.output, model(ROWS)) > 28
    assert [n.scheme for n in run.nodes if "linear" in n.op] == [INT16, INT8, INT16, INT8]
    run = Deployed.quantized(chip(*both, ways[0]), model, ROWS, prefer=prefer)
    assert len(run.graphs) == 2 and "is int8, and the chip's is int16" in run.reasons
    with pytest.raises(EtBackendError, match="Only RESCALE"):
        op(RESCALE, "relu", quantized=INT16.reading(INT8))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("backend", "first"),
    [
        (npu(legalize=False), "linear+relu"),
        (npu(INT8, op("addmm", quantized=INT8), without="linear"), "addmm"),
        (only_2d(), "convolution+relu"),
    ],
)
def test_a_batch_norm_is_folded_into_a_linear(backend, first, bias):
    model = nn.Sequential(nn.Linear(64, 6, bias), nn.BatchNorm1d(6, momentum=1), nn.ReLU())
    model(ROWS[0] + 1)
    run = Deployed.quantized(backend, model, ROWS[0] + 1)
    assert first in run.whole and not {"mul", "add"} & set(run.ops)
    assert decibels(run.output, model(ROWS[0] + 1)) > 25


def test_a_fold_does_not_cost_the_chip_its_layer():
    backend = chip(op("mm", "add.Tensor", quantized=INT8))  # With no bias, and no `legalize`.
    model = nn.Sequential(nn.Linear(64, 6, bias=False), nn.BatchNorm1d(6))
    assert Deployed.quantized(backend, model, ROWS[0]).ops == ["mm"]


def test_a_batch_norm_along_another_axis_is_not_folded():
    model = nn.Sequential(nn.Linear(64, 5), nn.BatchNorm1d(5, momentum=1))
    model(ROWS * 3 + 1)
    run = Deployed.quantized(npu(), model, ROWS)
    assert "mul" in run.whole and decibels(run.output, model(ROWS)) > 25


def test_a_constant_mask_and_the_padding_of_a_maximum_are_taken():
    mask = torch.zeros(8).index_fill(0, torch.tensor([1, 5]), torch.finfo(torch.float32).min)
    model = Model(lambda m, x: (x * x + m.mask).softmax(-1) * x, mask=mask)
    run = Deployed.quantized(
        npu(INT8, op("_softmax", quantized=INT8)), model, X, observer="histogram"
    )
    assert "_softmax" in run.whole and not run.output[..., [1, 5]].any()
    assert decibels(run.output, model(X)) > 25

    backend = npu(check=lambda node: "pool" not in node.op or not any(node.args["padding"]))
    run = Deployed.quantized(backend, pool := nn.MaxPool2d(3, 1, 1), X - 2)
    assert "constant_pad_nd" in run.whole and decibels(run.output, pool(X - 2)) > 35


def test_a_mask_that_calibration_never_uses_still_works():
    def forward(m, x, keep):
        return F.scaled_dot_product_attention(x, x, x, keep)

    backend = npu(INT8, op("_softmax", "bmm", quantized=INT8))
    x, keep = ROWS[None, ..., :16], torch.ones(5, 5, dtype=torch.bool)
    program = etbackend.quantize(Model(forward), (x, keep), backend, calibration=[(x, keep)])
    padded = keep.tril(-1)  # Its first row is wholly masked.
    assert decibels(Deployed(backend, program, (x, padded)).output, forward(None, x, padded)) > 25
    run = Deployed.quantized(backend, Model(lambda m, x: forward(m, x, None)), x)
    assert "_softmax" in run.whole


def test_a_weight_with_one_channel():
    run = Deployed.quantized(npu(), nn.Linear(64, 1), ROWS)
    assert run.nodes[0].args["weight"].quantization.zero_point.shape == (1,)


def test_dead_channels_and_dead_layers_keep_their_bias():
    model = nn.Sequential(nn.Linear(64, 4), nn.ReLU(), nn.Linear(4, 4), nn.Linear(4, 4))
    model[0].bias.data.fill_(-100)
    model[3].weight.data *= torch.tensor([1e-9, 0, 1e-12, 1e-10])[:, None]
    run = Deployed.quantized(npu(), model, ROWS)
    assert len(run.whole) == 3 and decibels(run.output, model(ROWS)) > 35


def test_a_layer_that_is_used_twice_has_one_weight_and_two_biases():
    model = Model(lambda m, x: m.a(m.a(x * 9)), a=nn.Linear(64, 64))
    run = Deployed.quantized(npu(), model, ROWS)
    first, second = run.nodes[1:]
    assert first.inputs[1] is second.inputs[1] and first.inputs[2].name != second.inputs[2].name


def test_a_bias_that_is_also_returned_is_still_a_constant():
    model = Model(lambda m, x: (m.layer(x), m.layer.bias), layer=nn.Linear(8, 4))
    backend = npu(check=lambda node: node.inputs[-1].is_constant)
    assert Deployed.quantized(backend, model, X).ops == ["linear"]


def test_a_constant_that_is_quantized_is_also_returned():
    model = Model(lambda m, x: (x * m.y, m.y), y=weight(8))
    run = Deployed.quantized(npu(), model, X)
    assert run.ops == ["mul"] and torch.equal(run.output, model.y)


def test_memory_that_was_never_written_is_not_calibrated_on():
    model = nn.Conv2d(3, 4, 3, padding=1, padding_mode="circular")
    torch.use_deterministic_algorithms(True)  # This fills `empty` with NaN.
    try:
        run = Deployed.quantized(npu(), model, X)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "convolution" in run.whole and decibels(run.output, model(X)) > 30


def test_a_tied_table_is_stored_in_integers_only():
    table, head = nn.Embedding(50, 8), nn.Linear(8, 50, bias=False)
    head.weight = table.weight
    model, ids = Model(lambda m, x: m.head(m.table(x)), table=table, head=head), torch.arange(6)
    program = etbackend.quantize(model, (ids,), npu(), calibration=[(ids,)])
    assert {x.dtype for x in program.state_dict.values() if x.dim() == 2} == {torch.int8}
    assert Deployed(npu(), program, (ids,)).ops == ["linear"]


@pytest.mark.parametrize(
    ("name", "prepare"),
    [("cond_nested", None), ("scan_rows", prepare_pt2e), ("scan_rows", prepare_qat_pt2e)],
)
def test_control_flow_stays_in_float_among_integers(name, prepare):
    case, backend = CASES[f"control/{name}"](), npu()
    model = Model(lambda m, x: m.inner(x + x), inner=case.model).eval()
    if prepare:
        quantizer = Quantizer(backend, observer="minmax", qat=prepare is prepare_qat_pt2e)
        prepared = prepare(torch.export.export(model, case.calls[0]).module(), quantizer)
        for call in case.calls:
            prepared(*call)
        program = convert_pt2e(prepared)
    else:
        program = etbackend.quantize(model, case.calls[0], backend, calibration=case.calls)
    run = Deployed(backend, program, *case.calls)
    assert "add" in run.ops
    assert decibels(run.output, tree_leaves(model(*case.calls[-1]))[-1]) > 25


def test_state_starts_where_it_did():
    model = Model(lambda m, x: m.total.add_(x) * x, total=nn.Buffer(torch.ones(8)))
    program = etbackend.quantize(model, (X[0, 0, 0],), npu(), calibration=[(X[0, 0, 0],)] * 3)
    assert model.total.eq(1).all() and program.state_dict["total"].eq(1).all()


def test_dynamic_shapes_keywords_and_larger_batches():
    class Net(nn.Module):
        def forward(self, x, *, y):
            return x * y

    x, y = ROWS[:1], ROWS[1:]
    size = {1: torch.export.Dim("n", max=9)}
    options = {"kwargs": {"y": y, "x": x}, "dynamic_shapes": {"x": size, "y": size}}
    program = etbackend.quantize(
        Net(), (), npu(), calibration=[{"x": ROWS, "y": ROWS.flip(0)}], **options
    )
    run = load(etbackend.lower(program, partitioner=AutoTagPartitioner(npu())), npu())
    assert decibels(run(x=x[:, :3].clone(), y=y[:, :3].clone()), (x * y)[:, :3]) > 25


def test_integers_at_the_models_edges():
    model, backend = net(), npu()
    program = etbackend.quantize(model, (X,), backend, calibration=[(X,)], integer_io=True)
    torch.export.save(program, file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue()))
    (given,), (returned,) = vars(edges_of(program)).values()
    run = Deployed(backend, program, (given.quantize(X),))
    assert run.whole and not run.report.refusals and run.output.dtype == torch.int8
    assert decibels(returned.dequantize(run.output), model(X)) > 30
    with pytest.warns(EtBackendWarning, match="output 0 stays in float"):
        etbackend.quantize(
            model, (X,), backend, calibration=[(X,)], in_float="head", integer_io=True
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "is empty"),
        ({"calibration": "data.pt"}, "iterable of argument tuples"),
        ({"calibration": [(X * 0,)]}, "Input 0 is all zeros"),
        ({"calibration": [(X,), (X * torch.nan,)]}, "sample 1 has NaN"),
        ({"calibration": [(X, torch.ones(2))]}, "without any labels"),
        ({"calibration": [(X[..., :3],)]}, r"is a float32\[2, 3, 6, 3\]"),
        ({"backend": SampleBackend()}, "declares no integer operator"),
        ({"observer": "best"}, "Choose from"),
        ({"prefer": INT16}, "declares no operator in the scheme"),
        ({"prefer": "INT8"}, "takes a Scheme"),
        ({"prefer": {"head": INT8}}, "prefer names 'head'"),
        ({"model": nn.Dropout().train()}, r"model.eval\(\)"),
    ],
)
def test_a_mistake_gets_a_remedy(options, message):
    given = {"model": nn.ReLU(), "args": (X,), "backend": npu(), "calibration": [(X,)]} | options
    with pytest.raises(EtBackendError, match=message):
        etbackend.quantize(**given)


def test_a_useless_result_is_not_returned_in_silence():
    with pytest.warns(EtBackendWarning, match="Nothing was quantized.*does not declare"):
        etbackend.quantize(Model(lambda m, x: x.sin()), (X,), npu(), calibration=[(X,)])
    model = Model(lambda m, x: (x + m.far) + (-m.far), far=torch.full((8,), 3000.0))
    with pytest.raises(EtBackendError, match="mostly noise"):
        etbackend.quantize(model, (X,), npu(), calibration=[(X,)])


def test_a_model_in_training_mode_trains_as_it_is_deployed():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout(), nn.ReLU())
    with pytest.warns(EtBackendWarning, match="training mode"):
        prepared = prepare_qat_pt2e(torch.export.export(model, (X,)).module(), Quantizer(npu()))
    assert decibels(prepared(X), model.eval()(X)) > 30
    assert "convolution+relu" in Deployed(npu(), convert_pt2e(prepared), (X,)).whole


def test_a_rewritten_model_deploys_at_another_batch_size_or_says_that_it_cannot():
    def prepared(model):
        module = torch.export.export(model, (ROWS[0],)).module()
        return prepare_qat_pt2e(module, Quantizer(only_2d()))

    (model := prepared(mlp()))(ROWS[0])
    with pytest.raises(EtBackendError, match="convert_pt2e"):
        etbackend.lower(model, (ROWS[0],))
    assert "convolution+relu" in Deployed(only_2d(), convert_pt2e(model), (ROWS[0, :1],)).whole
    (model := prepared(Model(lambda m, x: (x + x).flatten().view(8, -1).mean(0))))(ROWS[0])
    with pytest.raises(EtBackendError, match=r"batch of \d+ built in"):
        model(ROWS[0, :2])
    converted = convert_pt2e(model)
    with pytest.raises(EtBackendError, match=r"batch of \d+ built in"):
        etbackend.lower(converted, (ROWS[0, :2],))
    assert Deployed(only_2d(), converted, (ROWS[0],)).ops
