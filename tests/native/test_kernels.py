"""The C++ runtime against PyTorch, on each instruction set that this processor runs."""

import platform
from pathlib import Path

import pytest
from executorch.extension.pybindings import portable_lib
from native_models import MODELS
from native_support import assert_matches
from support import host_ops

import etbackend
from etbackend.sample import SampleBackend

pytestmark = [pytest.mark.slow, pytest.mark.once]

CPU = Path("/proc/cpuinfo")
FLAGS = CPU.read_text().split() if CPU.exists() else []
WIDER = {"avx2": "avx2", "avx512": "avx512f"}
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
    "name", ["linear_layers", "attention", "convolutions", "rows_and_elements"]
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
