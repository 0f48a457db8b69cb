"""The C++ runtime against PyTorch, on each instruction set that this processor runs."""

import platform
from pathlib import Path

import pytest
import torch
from executorch.extension.pybindings import portable_lib
from native_models import MODELS
from native_support import assert_matches
from support import Model, host_ops

import etbackend
from etbackend.sample import SampleBackend

pytestmark = [pytest.mark.slow, pytest.mark.once]

CPU = Path("/proc/cpuinfo")
FLAGS = CPU.read_text().split() if CPU.exists() else []
WIDER = {"avx2": "avx2", "avx512": "avx512bw", "avx512vnni": "avx512_vnni"}
BASELINE = "neon" if platform.machine() in ("aarch64", "arm64") else "baseline"
INSTRUCTION_SETS = [BASELINE, *(name for name, flag in WIDER.items() if flag in FLAGS)]


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("name", MODELS)
def test_it_matches_pytorch(name, isa, monkeypatch):
    monkeypatch.setenv("ETBACKEND_SAMPLE_ISA", isa)
    example = MODELS[name]()
    assert_matches(etbackend.runtime.load(example.pte), example)


@pytest.mark.parametrize("name", MODELS)
def test_the_same_file_runs_in_python_and_leaves_the_host_no_arithmetic(name):
    example = MODELS[name]()
    assert all("sym_size" in op or "aten." not in op for op in host_ops(example.lowered))
    etbackend.runtime.register(SampleBackend())
    assert_matches(etbackend.runtime.load(example.pte), example)


@pytest.mark.parametrize(("at_load", "at_run"), [(1, 3), (3, 3), (5, 2)])
@pytest.mark.parametrize(
    "name",
    ["linear_layers", "attention", "convolutions", "convolutions_in_tiles", "rows_and_elements"],
)
def test_the_thread_pool_may_change_size_after_loading(name, at_load, at_run):
    example, before = MODELS[name](), portable_lib._threadpool_get_thread_count()
    try:
        portable_lib._unsafe_reset_threadpool(at_load)
        program = etbackend.runtime.load(example.pte)
        portable_lib._unsafe_reset_threadpool(at_run)
        assert_matches(program, example)
    finally:
        portable_lib._unsafe_reset_threadpool(before)


def test_an_instruction_set_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv("ETBACKEND_SAMPLE_ISA", "mmx")
    with pytest.raises(etbackend.EtBackendError, match=f"'mmx'.* runs:.* {BASELINE}"):
        etbackend.runtime.load(MODELS["attention"]().pte)


def run_natively(function, *inputs):
    partitioner = etbackend.AutoTagPartitioner(SampleBackend())
    lowered = etbackend.lower(Model(lambda m, *given: function(*given)), inputs, partitioner)
    assert not host_ops(lowered)
    return etbackend.runtime.load(lowered.to_executorch().buffer)(*inputs)


@pytest.mark.parametrize(
    ("dtype", "center", "tolerance"), [(torch.float32, 100, 1e-4), (torch.bfloat16, 0, 1e-2)]
)
def test_long_sums_do_not_drift(dtype, center, tolerance):
    def sums(x):
        norms = torch.nn.functional.group_norm(x, 2), torch.nn.functional.instance_norm(x)
        moments = x.mean(), x.mT.mean(1), x.var(), *torch.var_mean(x, 2)
        return *norms, *moments, x.sum((0, 2)), x.cumsum(2)

    x = (torch.rand(1, 2, 1 << 18) + center).to(dtype)
    for got, exact in zip(run_natively(sums, x), sums(x.double()), strict=True):
        torch.testing.assert_close(got.double(), exact, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_a_convolution_in_tiles_keeps_an_infinity(isa, monkeypatch):
    monkeypatch.setenv("ETBACKEND_SAMPLE_ISA", isa)
    layers = torch.nn.Conv2d(32, 32, 3, padding=1), torch.nn.BatchNorm2d(32), torch.nn.ReLU()
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(2, 32, 11, 12)
    layers[1].weight.data.normal_()
    x[0, 0, 5, 5], x[1, 3, 0, 11], x[1, 7, 10, 2] = torch.inf, -torch.inf, torch.nan
    lowered = etbackend.lower(model, (x,), etbackend.AutoTagPartitioner(SampleBackend()))
    got = etbackend.runtime.load(lowered.to_executorch().buffer)(x)
    torch.testing.assert_close(got, model(x), rtol=1e-4, atol=1e-4, equal_nan=True)


def test_random_operators_draw_what_they_should():
    def draw(x):
        return torch.randperm(500), *torch.native_dropout(x, 0.2, True)

    order, kept, mask = run_natively(draw, torch.ones(10_000))
    assert order.sort().values.tolist() == list(range(500)) != order.tolist()
    assert torch.equal(kept, mask * 1.25) and 7_700 < mask.sum() < 8_300
