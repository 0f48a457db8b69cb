"""`channels_last`, for floats and for integers."""

import pytest
import torch
from executorch.exir import to_edge
from quantization.any_chip import Deployed, chip, line, npu, only_2d
from support import Model, lower_by, weight
from torch import nn
from torch.nn import functional as F

import etbackend
from etbackend import AutoTagPartitioner, EtBackendError, Unsupported, op, pattern
from etbackend.errors import EtBackendWarning
from etbackend.quantization import DYNAMIC_INT4, DYNAMIC_INT8, INT8, WEIGHT_INT4, WEIGHT_INT8

pytestmark = [pytest.mark.slow, pytest.mark.once]

X = torch.randn(2, 3, 6, 8, generator=torch.Generator().manual_seed(0))
MORE = "_softmax amax sum.dim_IntList flip expand split_with_sizes where.self gt.Scalar"


def between(function, channels=4, **attributes):
    torch.manual_seed(0)
    first, last = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(channels, 5, (1, 2))
    return Model(lambda m, x: m.last(function(m, m.first(x))), first=first, last=last, **attributes)


def in_float(model, x=X, *more, **options):
    return Deployed(npu(None, *more, **options), model.eval(), (x,), least=100)


def test_transposes_are_pushed_through_everything_else():
    def middle(m, x):
        y = torch.cat([x * m.gain + m.row, F.pad(x, (1, -1, 0, 0, 1, 0))[:, 1:]], 1)
        first, second = y.softmax(1).flip(1, 3).split([3, 5], 1)
        gate = first.amax(1, True) + x.mean((2, 3), True).sum(1, True)
        return torch.where(second > 0.1, second, gate.expand(-1, 5, -1, -1))[..., 1:, :]

    model = between(middle, 5, gain=weight(4, 1, 1), row=weight(8))
    assert in_float(model, X, op(*MORE.split())).whole.count("permute") == 2


@pytest.mark.parametrize(
    ("tail", "transposes"),
    [
        (lambda m, x: m.few(x.mean((2, 3))), 1),
        (lambda m, x: m.few(F.adaptive_avg_pool2d(x, 1).flatten(1)), 1),
        (lambda m, x: m.many(x.flatten(1)), 1),
        (lambda m, x: m.few(x.flatten(2).transpose(1, 2)), 1),
        (lambda m, x: m.few(x.permute(0, 2, 3, 1)), 1),
        (lambda m, x: x.mean((0, 2)), 2),
    ],
    ids=["mean", "pool", "flatten", "patches", "permute", "batch"],
)
def test_what_a_head_leaves_of_the_last_transpose(tail, transposes):
    layers = {"conv": nn.Conv2d(3, 4, 1), "few": nn.Linear(4, 2), "many": nn.Linear(192, 2)}
    model = Model(lambda m, x: tail(m, m.conv(x)), **layers)
    assert in_float(model).whole.count("permute") == transposes


def test_a_model_that_is_given_nhwc_needs_no_transpose():
    model = Model(lambda m, x: m.c(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1), c=nn.Conv2d(8, 2, 1))
    assert in_float(model, without="permute").whole == ["convolution"]
    run = Deployed.quantized(npu(without="permute"), model, X)
    assert run.whole == ["convolution"]


def test_a_pattern_that_drops_an_axis_keeps_its_order():
    model = between(lambda m, x: x + x.mean(2).softmax(1)[:, :, None])
    assert "mean+_softmax" in in_float(model, X, pattern("mean.dim", "_softmax")).ops
    model = Model(lambda m, x: m.conv(x).mean(1).softmax(1), conv=nn.Conv2d(3, 4, 1))
    assert "mean+_softmax" in in_float(model, X, pattern("mean.dim", "_softmax")).ops


def test_a_channel_shuffle_is_one_permute():
    model = between(lambda m, x: x.unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2))
    assert in_float(model).whole.count("permute") == 3


def test_other_convolutions():
    model = nn.Sequential(nn.Conv1d(3, 4, 2), nn.ConvTranspose1d(4, 6, 3, 2))
    run = in_float(model, X[:, :, 0].contiguous())
    assert [n.args["weight"].shape for n in run.nodes if n.channels_last] == [(4, 2, 3), (6, 3, 4)]
    assert run.whole.count("permute") == 2


@pytest.mark.parametrize("scheme", [None, INT8], ids=["float", "int8"])
@pytest.mark.parametrize(("backend", "transposes"), [(npu, 1), (only_2d, 2)])
def test_a_net_in_one_dimension_keeps_few_transposes(backend, transposes, scheme):
    x, given = torch.randn(2, 3, 20), backend(scheme)
    run = Deployed.quantized(given, line(), x) if scheme else Deployed(given, line(), (x,))
    assert run.whole.count("permute") == transposes


@pytest.mark.parametrize("scheme", [None, INT8], ids=["float", "int8"])
def test_an_image_keeps_its_layout_as_it_loses_and_gains_an_axis(scheme):
    def forward(m, x):
        return m.last(m.line(m.first(x).squeeze(2).relu()).unsqueeze(-1))

    layers = {"first": nn.Conv2d(3, 4, (6, 1)), "line": nn.Conv1d(4, 4, 3)}
    model = Model(forward, **layers, last=nn.Conv2d(4, 2, (3, 1)))
    backend = npu(scheme, op("squeeze.dims", "unsqueeze", quantized=scheme and scheme.shared()))
    run = Deployed.quantized(backend, model, X) if scheme else Deployed(backend, model, (X,))
    assert run.whole.count("permute") == 2


def test_an_operand_that_is_quantized_on_each_call_is_transposed_first():
    declared = op("convolution", quantized=DYNAMIC_INT8), op("permute", "add.Tensor")
    layers = {"a": nn.Conv2d(3, 4, 3), "b": nn.Conv2d(3, 4, 3)}
    model = Model(lambda m, x: m.a(x) + m.b(x), **layers)
    run = Deployed.quantized(chip(*declared, channels_last=True), model, X)
    assert run.whole == ["permute", "convolution", "convolution", "add", "permute"]


@pytest.mark.parametrize(
    ("scheme", "transposes"), [(WEIGHT_INT8, 1), (WEIGHT_INT4, 2), (DYNAMIC_INT4, 2)]
)
def test_a_weight_takes_in_the_last_transpose_unless_it_has_blocks(scheme, transposes):
    declared = op("addmm", quantized=scheme), op("convolution", "permute", "view.default")
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Flatten(), nn.Linear(192, 5))
    run = Deployed.quantized(chip(*declared, channels_last=True, legalize=True), model, X)
    assert run.whole.count("permute") == transposes


def test_a_pools_unread_indices_have_its_layout_too():
    backend = chip(op("max_pool2d_with_indices", "permute"), channels_last=True)
    _, pool, _ = Deployed(backend, nn.MaxPool2d(2), (X,), least=100).nodes
    assert [value.shape for value in pool.outputs] == [(2, 3, 4, 3)] * 2


def test_a_chip_that_reduces_only_over_height_and_width_is_asked_in_nhwc():
    def check(node):
        return "mean" not in node.op or node.args["dim"] == [1, 2] or Unsupported("other axes")

    model = Model(lambda m, x: m.conv(x).mean((2, 3)), conv=nn.Conv2d(3, 4, 1))
    run = Deployed.quantized(npu(check=check, legalize=False), model, X)
    assert run.whole == ["permute", "convolution", "mean"]


def test_what_is_refused_with_its_channels_last_stays_as_it_was():
    def check(node):
        return "cat" not in node.op or node.args["dim"] == 1 or Unsupported("only along 1")

    run = in_float(between(lambda m, x: torch.cat([x, x], 1), 8), check=check)
    assert run.whole.count("permute") == 4


def test_a_partition_that_is_not_kept_leaves_no_transposes_on_the_host():
    class Picky(AutoTagPartitioner):
        def keep(self, partition):
            assert {v for node in partition.nodes for v in node.inputs} >= set(partition.inputs)
            return partition.outputs[0].max_shape[1] != 5 or Unsupported("too small")

    model, backend = between(lambda m, x: x.sin()), npu(None)
    run = Deployed(backend, model, (X,), lowered=etbackend.lower(model, (X,), Picky(backend)))
    assert run.host == ["sin", "convolution"] and "too small" in run.reasons


def test_a_rewrite_is_taken_back_if_its_partition_is_not_kept():
    class Picky(AutoTagPartitioner):
        def keep(self, partition):
            return any(node.channels_last for node in partition.nodes) or Unsupported("no layer")

    model = Model(lambda m, x: -m.conv(x).tan().square(), conv=nn.Conv2d(3, 4, 1))
    backend = npu(None)
    run = Deployed(backend, model, (X,), lowered=etbackend.lower(model, (X,), Picky(backend)))
    assert "convolution" in run.ops and run.host[-2:] == ["pow", "neg"]


def test_a_refused_convolution_has_its_own_reason():
    def check(node):
        return node.output.shape[-1] != 5 or Unsupported("five channels")

    run = in_float(between(lambda m, x: x), check=check, legalize=False)
    assert run.host == ["convolution"] and run.reasons == "five channels"


@pytest.mark.parametrize("scheme", [None, INT8], ids=["float", "int8"])
def test_a_rewritten_layer_still_fuses_with_its_activation(scheme):
    model = nn.Sequential(nn.Conv1d(3, 4, 3), nn.ReLU(), nn.Conv1d(4, 4, 3), nn.ReLU6())
    model, x = nn.Sequential(*model, nn.Linear(4, 2), nn.ReLU()), X[:, :, 0].contiguous()
    backend = only_2d(scheme)
    run = Deployed.quantized(backend, model, x) if scheme else Deployed(backend, model, (x,))
    computing = [name for name in run.whole if name not in ("view", "permute")]
    assert computing == ["convolution+relu", "convolution+hardtanh", "convolution+relu"]


def test_without_a_transpose_of_its_own_the_host_moves_integers():
    run = Deployed.quantized(npu(without="permute"), between(lambda m, x: x.relu()), X)
    assert run.host == ["permute", "permute"] and run.report.transposes == 2
    graph = run.lowered.exported_program().graph
    assert {n.meta["val"].dtype for n in graph.nodes if "permute" in n.name} == {torch.int8}


def test_per_channel_axes_move_along():
    model = nn.Sequential(nn.Conv2d(3, 6, 3, groups=3), nn.ConvTranspose2d(6, 2, 2))
    run = Deployed.quantized(npu(), model, X)
    assert [n.args["weight"].quantization.axis for n in run.nodes[1:3]] == [0, 0]
    backend = npu(depthwise_layout="IHWO")
    program = etbackend.quantize(model[:1].eval(), (X,), backend, calibration=[(X,)])
    seen = []
    backend.compile = lambda graph: seen.extend(graph.constants) or b"-"
    etbackend.lower(program, partitioner=AutoTagPartitioner(backend))
    assert (seen[0].shape, seen[0].quantization.axis) == ((1, 3, 3, 6), 3)


def test_further_operators_and_a_declared_batch_norm():
    model = between(lambda m, x: F.interpolate(m.norm(x), scale_factor=2.0), norm=nn.BatchNorm2d(4))
    model.norm.running_mean.normal_()
    more = op("upsample_nearest2d.vec", "_native_batch_norm_legit_no_training")
    options = {"channels_last_operators": ["upsample_nearest2d.vec"], "legalize": False}
    assert in_float(model, X, more, **options).whole.count("permute") == 2


def test_dynamic_sizes_and_an_input_that_is_strided():
    model, backend = between(lambda m, x: x + x.mean((2, 3), True)), npu(None)
    x = X.contiguous(memory_format=torch.channels_last)
    shapes = (({0: torch.export.Dim("n", max=4), 3: torch.export.Dim("w", min=4, max=12)},),)
    lowered = etbackend.lower(model, (x,), AutoTagPartitioner(backend), dynamic_shapes=shapes)
    other = torch.randn(3, 3, 6, 5).contiguous(memory_format=torch.channels_last)
    assert Deployed(backend, model, (x,), (other,), lowered=lowered).ops.count("permute") == 2


def test_inside_control_flow():
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda x: m.c(x).relu(), lambda x: m.c(x) * 2, (x,))

    model = Model(forward, c=nn.Conv2d(3, 4, 1))
    run = Deployed(npu(None), model, (X.abs(),), (-X.abs(),))
    assert sum(node.channels_last for node in run.nodes) == 2


@pytest.mark.parametrize("scheme", [None, INT8], ids=["float", "int8"])
def test_executorchs_own_routes(scheme):
    backend, model = npu(scheme), between(lambda m, x: x.relu() + x)
    source = etbackend.quantize(model, (X,), backend, calibration=[(X,)]) if scheme else model
    program = source if scheme else torch.export.export(model, (X,))
    partitioner = AutoTagPartitioner(backend)
    twice = etbackend.prepare(etbackend.prepare(to_edge(program), partitioner), partitioner)
    for lowered in (
        lower_by("to_edge_transform_and_lower", program, (X,), partitioner),
        twice.to_backend(partitioner),
    ):
        assert Deployed(backend, source, (X,), lowered=lowered).whole.count("permute") == 2


def test_plain_to_backend_never_hands_over_nchw():
    model, backend = nn.Conv2d(3, 4, 1), chip(op("convolution"), channels_last=True)
    with pytest.warns(EtBackendWarning, match="etbackend.prepare"):
        lowered = lower_by("to_backend", model, (X,), AutoTagPartitioner(backend))
    assert Deployed(backend, model, (X,), lowered=lowered).host == ["convolution"]


def test_a_method_called_channels_last_changes_nothing():
    backend = chip(op("convolution"), channels_last=lambda self: True)
    run = Deployed(backend, nn.Conv2d(3, 4, 1), (X,))
    assert run.nodes[0].output.shape == (2, 4, 6, 8) and run.report.transposes is None
    with pytest.raises(EtBackendError, match="IHWO"):
        AutoTagPartitioner(npu(depthwise_layout="HWIO"))
