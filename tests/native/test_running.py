"""Ownership, profiling and allocation, in the C++ runtime."""

import sys
from pathlib import Path

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from executorch.devtools import Inspector
from executorch.runtime import Runtime
from native_models import MODELS
from native_support import run
from serialization.golden import assert_version_2_runs
from support import Model
from torch import nn

import etbackend
from etbackend.runtime import build, native
from etbackend.sample import SampleBackend
from etbackend.testing import Conformance
from etbackend.testing.cases import CASES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def conformance():
    with Conformance("etbackend.partitioners:SamplePartitioner", native=True) as running:
        yield running


@pytest.mark.once
@pytest.mark.parametrize("name", CASES)
def test_ownership_case(conformance, name):
    case, result = CASES[name](), conformance.run(name)
    excused = {"not delegated": case.may_stay_on_host, "cannot run": case.may_refuse}
    assert result.outcome == "matched" or excused.get(result.outcome), f"{result}\n{result.log}"


def test_each_program_has_its_own_state():
    example = MODELS["state"]()
    one, other = (etbackend.runtime.load(example.pte) for _ in range(2))
    first = one(*example.calls[0])
    assert not torch.equal(one(*example.calls[0]), first)
    assert torch.equal(other(*example.calls[0]), first)


def test_profiling_events_have_the_names_of_the_submodules(tmp_path):
    encoder = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.LayerNorm(4))
    model = Model(lambda m, x: m.head(m.encoder(x)), encoder=encoder, head=nn.LogSoftmax(1))
    x = torch.randn(2, 4)
    etbackend.save(etbackend.lower(model, (x,), SamplePartitioner()), tmp_path / "model.pte")
    program = Runtime.get().load_program(tmp_path / "model.pte", enable_etdump=True)
    program.load_method("forward").execute((x,))
    program.write_etdump_result_to_file(str(tmp_path / "dump"), str(tmp_path / "debug"))
    blocks = Inspector(etdump_path=str(tmp_path / "dump")).event_blocks
    events = [event for block in blocks for event in block.events if event.is_delegated_op]
    # The ReLU is part of the linear layer's event.
    assert [event.name.partition("/")[0] for event in events] == ["encoder.0", "encoder.2", "head"]
    assert all(event.perf_data.raw[0] > 0 for event in events)


@pytest.mark.skipif(sys.platform != "linux", reason="It counts through glibc's malloc.")
def test_running_allocates_nothing(tmp_path):
    names = ["linear_layers", "attention", "convolutions", "pooling", "rows_and_elements"]
    names += ["float16", "quantization", "dynamic_shapes", "registry_elements"]
    names += ["convolutions_in_tiles", "packed_weights", "grouped_cache"]
    for name in names:
        (tmp_path / name).write_bytes(MODELS[name]().pte)
    source = Path(__file__).with_name("count_allocations.cpp")
    objects = build.compile_objects([source], tmp_path, ["-O0"], [])
    kernels = "-Wl,--no-as-needed", "-lexecutorch_kernels_optimized", "-lexecutorch_threadpool"
    search = f"-Wl,-rpath,{build.executorch_root() / 'lib'}"
    build.link(objects, tmp_path / "count", [*kernels, search, "-ldl"])
    lines = run(tmp_path / "count", native.library(SampleBackend()), *names, cwd=tmp_path)
    loading, running = zip(*(map(int, line.split()) for line in lines.splitlines()), strict=True)
    assert min(loading) > 100
    assert dict(zip(names, running, strict=True)) == dict.fromkeys(names, 0)


def test_the_golden_file_of_version_2_runs():
    assert_version_2_runs()
