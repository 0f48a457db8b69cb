import ast

import api
import numpy as np
import pytest
import torch
from quantization.any_chip import Deployed, line
from speed import script
from support import ROOT, Model, delegates
from torch import nn
from torch.nn import functional as F

import etbackend
from etbackend._loading import import_file
from etbackend.numerics import decibels
from etbackend.quantization import INT8, INT16
from etbackend.testing import conformance_test

pytestmark = [pytest.mark.slow, pytest.mark.once]
tflite = pytest.importorskip("ai_edge_litert.schema_py_generated")

EXAMPLE = ROOT / "examples" / "litert_backend.py"
LiteRtBackend = import_file(EXAMPLE).LiteRtBackend

QUICK = ["batch_norm", "counter_nonzero_start", "tied_two_partitions", "conv1d_dtype"]
QUICK += ["shared_with_host_cat"]
test_some_cases = conformance_test(LiteRtBackend, "all", QUICK, must_delegate=QUICK)
# A tensor with no axis, a sample with an infinity, and a sum that would overflow.
HARD = ["permute_copy/float32", "_softmax/float32", "linear/float32-long"]
test_hard_cases = pytest.mark.exhaustive(
    conformance_test(LiteRtBackend, "opinfo", HARD, must_delegate=HARD[:2])
)


@pytest.mark.parametrize("part", ["backend", "checks", "writer"])
def test_it_is_short_and_uses_public_names_only(part):
    source = EXAMPLE.with_name(f"litert_{part}.py").read_text()
    public = {path for path, _ in api.names()}
    assert len(source.splitlines()) <= 200
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("etbackend"):
            assert {f"{node.module}.{alias.name}" for alias in node.names} <= public
        assert not (isinstance(node, ast.Attribute) and node.attr.startswith("_"))


def unit(inputs, outputs, size, activation, **options):
    convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False, **options)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation)


def squeeze_and_excite():
    def forward(m, x):
        x = m.stem(x)
        y = m.depthwise(x)
        x = x + m.project(y * m.gate(y))
        x = torch.cat(
            [F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(F.pad(x, (0, 1, 0, 1)), 3, 2).tanh()], 1
        )
        return m.head(x.clamp(0.1, 0.5).mean((2, 3)))

    gate = nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 4, 1), nn.SiLU(), nn.Conv2d(4, 8, 1)
    return Model(
        forward,
        stem=unit(3, 8, 3, nn.ReLU6(), stride=2),
        depthwise=unit(8, 8, 5, nn.Hardswish(), groups=8),
        gate=nn.Sequential(*gate, nn.Hardsigmoid()),
        project=unit(8, 8, 1, nn.LeakyReLU()),
        head=nn.Linear(16, 10),
    )


def test_a_net_in_one_dimension_keeps_one_transpose():
    model, backend, calls = line(), LiteRtBackend(), [(torch.randn(1, 3, 20),) for _ in range(4)]
    program = etbackend.quantize(model, calls[0], backend, calibration=calls)
    assert Deployed(backend, program, calls[0], least=28).whole.count("permute") == 1


def test_a_net_with_squeeze_and_excite_is_one_delegate():
    model, backend = squeeze_and_excite(), LiteRtBackend()
    calls = [(torch.randn(1, 3, 24, 32),) for _ in range(4)]
    program = etbackend.quantize(model, calls[0], backend, calibration=calls)
    run = Deployed(backend, program, calls[0], least=28)
    assert run.whole.count("permute") == 1 and decibels(run.output, model(*calls[0])) > 24
    assert etbackend.compare(program, run.lowered, calls[0])
    blob = delegates(run.lowered)[0].processed_bytes
    file = tflite.ModelT.InitFromPackedBuf(blob)
    types = {tensor.type for tensor in file.subgraphs[0].tensors}
    assert types == {tflite.TensorType.INT8, tflite.TensorType.INT32}
    versions, codes = {c.builtinCode: c.version for c in file.operatorCodes}, tflite.BuiltinOperator
    wanted = {codes.CONV_2D: 3, codes.FULLY_CONNECTED: 5, codes.ADD: 2, codes.HARD_SWISH: 1}
    assert wanted.items() <= versions.items()
    start = np.frombuffer(blob, np.uint8).ctypes.data
    assert {(each.data.ctypes.data - start) % 16 for each in file.buffers[1:]} == {0}


@pytest.mark.parametrize("prefer", [INT16, {"": INT8, "depthwise": INT16}])
def test_the_same_net_in_16_bits(prefer):
    model, backend, x = squeeze_and_excite(), LiteRtBackend(), torch.randn(1, 3, 24, 32)
    program = etbackend.quantize(model, (x,), backend, calibration=[(x,)], prefer=prefer)
    run = Deployed(backend, program, (x,), least=60 if prefer == INT16 else 28)
    assert run.whole and decibels(run.output, model(x)) > (38 if prefer == INT16 else 24)


def test_a_transformer_in_16_bits_is_one_delegate_that_vela_takes(ethos):
    def forward(m, tokens, keep):
        return m.block(m.table(tokens), src_key_padding_mask=keep == 0)

    block = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
    model, backend = Model(forward, table=nn.Embedding(50, 32), block=block).eval(), ethos()
    calls = [(torch.randint(50, (1, 12)), torch.ones(1, 12)) for _ in range(8)]
    program = etbackend.quantize(model, calls[0], backend, calibration=calls, prefer=INT16)
    padded = calls[0][0], (torch.arange(12) < 5).float()[None]
    run = Deployed(backend, program, padded)
    assert len(run.graphs) == 1 and {"embedding", "bmm", "_softmax", "rsqrt"} <= set(run.ops)
    assert "Vela" not in run.reasons and decibels(run.output, model(*padded)) > 35


NARROW = {
    "alone": lambda x: x.clamp(0, 1e-7),
    "after a sum": lambda x: (x + x).clamp(0, 1e-3),
    "after a product": lambda x: (x * x).clamp(0, 1e-6),
}


@pytest.mark.parametrize("scheme", [INT8, INT16])
@pytest.mark.parametrize("name", NARROW)
def test_a_narrow_clamp_does_not_overflow(name, scheme):
    model, x = Model(lambda m, x: NARROW[name](x.tanh() * x)), torch.linspace(-20, 20, 256)
    run = Deployed.quantized(LiteRtBackend(), model, x, prefer=scheme, goal=15)
    assert decibels(run.output, model(x)) > 15


@pytest.mark.pretrained
@pytest.mark.exhaustive
def test_arms_compiler_takes_all_of_resnet_50(tmp_path):
    """It needs `pip install ethos-u-vela scikit-image`."""
    pytest.importorskip("ethosu.vela")
    pytest.importorskip("skimage")
    found = import_file(ROOT / "benchmarks/integers.py").measure("microsoft/resnet-50", tmp_path)
    assert (found["delegates"], found["transposes"], found["left by Vela"]) == (1, 1, 0)
    assert found["dB to quantized"] >= 28 and found["dB to float"] >= 24


@pytest.mark.parametrize("dims", [-1, None, (0, 2)])
def test_a_long_mean_is_right_and_never_along_the_last_axis(dims):
    """With only AVX2, LiteRT's sum of some 8,200 adjacent elements or more wraps around."""
    model, x = Model(lambda m, x: (x + x).mean(dims)), 100 + torch.rand(2, 2, 2**14)
    (mean,) = (n for n in Deployed.quantized(LiteRtBackend(), model, x).nodes if "mean" in n.op)
    rank = len(mean.inputs[0].shape)
    assert rank - 1 not in [dim % rank for dim in mean.args["dim"]]


def test_a_mean_over_a_large_image_is_taken():
    model = Model(lambda m, x: m.stem(x).mean((2, 3)), stem=unit(3, 4, 1, nn.ReLU()))
    run = Deployed.quantized(LiteRtBackend(), model, 1 + torch.rand(1, 3, 128, 128))
    assert "mean" in run.ops and not run.host


@pytest.fixture
def ethos():
    pytest.importorskip("ethosu.vela")
    return import_file(ROOT / "examples/litert_vela.py").EthosBackend


def test_what_vela_leaves_to_the_cpu_goes_to_the_host_with_its_reason(ethos, tmp_path):
    pools = nn.MaxPool2d((260, 1), 1), nn.MaxPool2d((258, 1), 1, padding=(129, 0))
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), pools[0], nn.Conv2d(4, 4, 1), pools[1], nn.Conv2d(4, 2, 1)
    )
    run = Deployed.quantized(ethos(), model, torch.randn(1, 3, 270, 5))
    assert [name for name in run.host if name != "permute"] == ["max_pool2d_with_indices"] * 2
    assert all(f"Vela: kernel height: {size} out of range" in run.reasons for size in (260, 258))
    assert run.ops.count("convolution") == 3
    etbackend.save(run.lowered, tmp_path / "net.pte", artifacts=tmp_path)
    reports = [path.read_text() for path in tmp_path.glob("forward/*/vela.txt")]
    assert len(reports) == 3 and all("CPU operators = 0 " in text for text in reports)


def test_the_vela_example_runs():
    pytest.importorskip("ethosu.vela")
    done = script(ROOT / "examples/litert_vela.py")
    assert "Split into delegates 1, 2" in done.stdout, done.stderr
    assert "Vela: kernel height" in done.stdout and "Matches PyTorch" in done.stdout


@pytest.mark.pretrained
@pytest.mark.exhaustive
def test_resnet_50_within_4_mib_of_weights(tmp_path):
    pytest.importorskip("ethosu.vela")
    pytest.importorskip("skimage")
    measure = import_file(ROOT / "benchmarks/integers.py").measure
    found = measure("microsoft/resnet-50", tmp_path, weight_budget=4 << 20)
    assert found["delegates"] > 5 and found["most weights"] <= 4 << 20
    assert found["crossing"] == ["int8"] and not found["left by Vela"]
    assert found["dB to quantized"] >= 28 and found["dB to float"] >= 24
