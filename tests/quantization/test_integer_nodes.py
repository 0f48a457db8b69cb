"""What checks and emitters see of a PT2E graph, whoever quantized it."""

import copy
from dataclasses import replace

import pytest
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from executorch.exir import to_edge
from quantization.any_chip import Deployed, Simulator, chip, npu, only_2d
from support import Model, lower_by
from torch import nn
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    PerGroup,
    quantize_,
)
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import etbackend
from etbackend import AutoTagPartitioner, EtBackendError, op
from etbackend import quantization as schemes
from etbackend.errors import EtBackendWarning
from etbackend.quantization import INT8, INT16, Integers, Scheme

pytestmark = [pytest.mark.slow, pytest.mark.once]

X = torch.randn(2, 3, 6, 8, generator=torch.Generator().manual_seed(0))
QD = torch.ops.quantized_decomposed


def by_xnnpack(model, x=X, **options):
    config = xnnpack.get_symmetric_quantization_config(**{"is_per_channel": True} | options)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    prepared = prepare_pt2e(torch.export.export(model.eval(), (x,)).module(), quantizer)
    prepared(x)
    return torch.export.export(convert_pt2e(prepared), (x,))


def snap(x, scale=0.03, zero_point=0, low=-128, high=127, dtype=torch.int8):
    form = scale, zero_point, low, high, dtype
    return QD.dequantize_per_tensor(QD.quantize_per_tensor(x, *form), *form)


def net():
    torch.manual_seed(0)
    tail = nn.Flatten(2), nn.Dropout(), nn.Linear(6, 4), nn.ReLU()
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), *tail)


@pytest.fixture(scope="module")
def foreign():
    return by_xnnpack(net())


def test_checks_and_emitters_see_integers_on_somebody_elses_graph(foreign):
    seen = []
    backend = npu(check=lambda node: seen.append(node) or True, channels_last=False)
    run = Deployed(backend, foreign, (X,))
    assert run.whole == ["convolution+relu", "max_pool2d", "view", "linear+relu"]
    (graph,), emitted = run.graphs, run.nodes[0]
    assert {value.dtype for value in (*graph.inputs, *graph.outputs)} == {torch.int8}
    checked = [node for node in seen if node.op == emitted.op][-1]
    for x, weight, bias in (emitted.inputs, checked.inputs):
        assert (x.dtype, weight.dtype, bias.dtype) == (torch.int8, torch.int8, torch.int32)
        assert (weight.nbytes, weight.quantization.axis, weight.quantization.bits) == (108, 0, 8)
        assert torch.equal(
            bias.quantization.scale, x.quantization.scale * weight.quantization.scale
        )
    assert [v.quantization for v in checked.inputs] == [v.quantization for v in emitted.inputs]
    assert checked.inputs[1].data is None and emitted.inputs[2].data.dtype == torch.int32
    assert emitted.scheme == INT8 and emitted.parts[-1].output is run.nodes[1].inputs[0]


def test_an_activation_that_the_chip_cannot_fuse_gets_integers_of_its_own(foreign):
    run = Deployed(npu(fuses=False), foreign, (X,))
    assert [name for name in run.whole if name != "permute"][:2] == ["convolution", "relu"]


def test_what_stock_to_edge_takes_apart_is_put_together_again(foreign):
    backend = npu()
    partitioner = AutoTagPartitioner(backend)
    lowered = etbackend.prepare(to_edge(copy.deepcopy(foreign)), partitioner).to_backend(
        partitioner
    )
    ops = Deployed(backend, foreign, (X,), lowered=lowered).whole
    assert "max_pool2d" in ops and any(name.startswith("linear") for name in ops)


def test_plain_to_backend_needs_no_edit_and_gives_checks_the_scales():
    program, scales = by_xnnpack(net()[:3]), []

    def check(node):
        scales.append(node.args["weight"].quantization.scale)
        return True

    backend = npu(check=check, channels_last=False, legalize=False)
    lowered = lower_by("to_backend", copy.deepcopy(program), (X,), AutoTagPartitioner(backend))
    (node,) = Deployed(backend, program, (X,), lowered=lowered).nodes
    assert torch.equal(scales[0], node.args["weight"].quantization.scale)


def test_a_quantized_convolution_is_rewritten_for_the_chips_rank():
    x = X[:, :, 0].contiguous()
    run = Deployed(only_2d(), by_xnnpack(nn.Sequential(nn.Conv1d(3, 4, 3), nn.ReLU()), x), (x,))
    assert "convolution+relu" in run.whole


def test_one_scale_for_a_weight_is_repeated_for_each_channel():
    run = Deployed(npu(), by_xnnpack(nn.Linear(8, 5), is_per_channel=False), (X,))
    assert run.nodes[0].args["weight"].quantization.scale.shape == (5,)


@pytest.mark.parametrize(
    ("scheme", "function", "reason"),
    [
        (INT8, lambda x: snap(snap(x) + x), "`other` is not quantized"),
        (INT8, lambda x: snap(x) + snap(x), "its result is not quantized"),
        (INT8, lambda x: snap(y := snap(x) + snap(x)) * y, "also read in float"),
        (INT8, lambda x: snap(snap(x) + snap(x), high=63), "runs from -128 to 63"),
        (INT8, lambda x: snap(snap(x) + snap(x), 0.1, 9, 0, 255, torch.uint8), "is uint8"),
        (INT8.shared(), lambda x: snap(snap(x) + snap(x), 0.06), "at one scale"),
        (INT8.fixed(0.5, 0), lambda x: snap(snap(x) + snap(x)), "fixed at 0.5 and 0"),
        (schemes.INT8_SYMMETRIC, lambda x: snap(snap(x, 0.03, 5) + snap(x)), "symmetric"),
    ],
)
def test_why_a_graph_does_not_fit(scheme, function, reason):
    backend = chip(op("add.Tensor", quantized=scheme))
    with pytest.warns(EtBackendWarning, match="takes nothing of this model"):
        run = Deployed(backend, Model(lambda m, x: function(x)), (X,))
    assert not run.graphs and reason in run.reasons


@pytest.mark.filterwarnings("ignore:.*takes nothing of this model")
def test_why_a_weight_or_a_bias_does_not_fit():
    model = nn.Linear(8, 4)
    program = by_xnnpack(model)
    for scheme, reason in [
        (schemes.INT8_PER_TENSOR, "has scales along axis 0, and the chip's one scale"),
        (schemes.INT8_INT4, "the chip's from -8 to 7"),
    ]:
        assert reason in Deployed(chip(op("linear", quantized=scheme)), program, (X,)).reasons
    nn.init.constant_(model.bias, 1e9)
    assert "does not fit in int32" in Deployed(npu(), by_xnnpack(model), (X,)).reasons


def test_each_form_of_an_operator_has_its_own_method():
    class Three(Simulator):
        id, taken = Simulator.id, ()

        @op("mul.Tensor")
        def in_float(self, node):
            self.taken += (("float", node.output.dtype),)

        @op("mul.Tensor", quantized=INT8)
        def narrow(self, node):
            self.taken += (("narrow", node.output.dtype),)

        @op("mul.Tensor", quantized=INT16)
        def wide(self, node):
            self.taken += (("wide", node.output.dtype),)

    def forward(m, x):
        wide = 1e-3, 0, -32768, 32767, torch.int16
        return x * x, snap(snap(x) * snap(x)), snap(snap(x, *wide) * snap(x, *wide), *wide)

    run = Deployed(Three(), Model(forward), (X,))
    wanted = ("float", torch.float32), ("narrow", torch.int8), ("wide", torch.int16)
    assert run.backend.taken == wanted
    with pytest.raises(EtBackendError, match="declare the same operator"):
        chip(op("add", quantized=INT8), op("add", quantized=INT8))


def test_only_integers_cross_a_cut_and_results_leave_together():
    def forward(m, x):
        first, second = (snap(part) for part in snap(x).split([1, 2], 1))
        return snap(snap(first.sin()) + second)

    backend = npu(INT8, op("split_with_sizes", quantized=INT8.shared()))
    run = Deployed(backend, Model(forward), (X,))
    ends = [value for graph in run.graphs for value in (*graph.inputs, *graph.outputs)]
    assert len(run.graphs) == 2 and {value.dtype for value in ends} == {torch.int8}


def test_a_backends_own_passes_keep_the_units(foreign):
    backend = npu(passes=[lambda module: None])
    assert "convolution+relu" in Deployed(backend, foreign, (X,)).whole


@pytest.mark.parametrize(
    ("config", "scheme"),
    [
        (IntxWeightOnlyConfig(torch.int4, PerGroup(32)), schemes.WEIGHT_INT4),
        (Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)), schemes.DYNAMIC_INT4),
    ],
    ids=["weights", "dynamic"],
)
def test_torchaos_four_bit_weights(config, scheme):
    model = Model(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(64, 4), b=nn.Linear(64, 6))
    quantize_(model, config)
    x = torch.randn(1, 3, 64)
    run = Deployed(chip(op("linear", quantized=scheme)), torch.export.export(model, (x,)), (x,))
    assert run.whole == ["linear", "linear"]
    x, weight, bias = run.nodes[0].inputs
    assert (x.dtype, bias.dtype, weight.dtype) == (torch.float32, torch.float32, torch.int8)
    assert (weight.quantization.bits, weight.quantization.block_size) == (4, (1, 32))


def test_xnnpacks_dynamic_quantization():
    model = Model(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(8, 4), b=nn.Linear(8, 6))
    program = by_xnnpack(model, is_dynamic=True)
    run = Deployed(chip(op("linear", quantized=schemes.DYNAMIC_INT8)), program, (X,))
    assert run.whole == ["linear", "linear"] and run.report.conversions == 0


def test_a_float_model_on_an_integer_chip_is_told_what_to_do():
    with pytest.warns(EtBackendWarning, match=r"etbackend.quantize\(\)"):
        run = Deployed(npu(), nn.Linear(8, 2), (X,))
    assert "takes it only in integers" in run.reasons


@pytest.mark.parametrize(
    "make",
    [
        lambda: Integers(1),
        lambda: Integers(per="row"),
        lambda: Integers(block_size=0),
        lambda: Scheme(8),
        lambda: Scheme(None),
        lambda: Scheme(Integers(per="channel")),
        lambda: replace(INT16, dynamic=True),
        lambda: schemes.WEIGHT_INT8.shared(),
        lambda: replace(INT8, as_given=True),
        lambda: INT8.shared().fixed(1, 0),
        lambda: INT8.fixed(0, 0),
        lambda: INT8.fixed(1, 128),
        lambda: op("add", quantized=True),
    ],
)
def test_a_scheme_that_makes_no_sense(make):
    with pytest.raises(EtBackendError):
        make()
