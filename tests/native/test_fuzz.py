"""A short, seeded run of each fuzzer. fuzz.py runs them for longer."""

from pathlib import Path

import pytest
from native_support import need_tool
from speed import script

pytestmark = [pytest.mark.slow, pytest.mark.once]


def fuzz(runtime, runs, *models, **options):
    arguments = runtime, "--runs", runs, "--models", *models
    done = script(Path(__file__).with_name("fuzz.py"), *arguments, **options)
    assert done.returncode == 0, done.stderr[-6000:]
    tried, loaded, ran = map(int, done.stdout.split()[-3:])
    # Some are refused, some fail later and some run: the damage gets past the checksum.
    assert tried > loaded > ran > runs / 100


def test_the_python_reader_and_interpreter():
    fuzz("python", 2000, "movement", "state", "packed_weights")


def test_the_loader_and_kernels_under_sanitizers(tmp_path):
    need_tool("clang++", "clang and libclang-rt-dev")
    models = "attention", "convolutions", "pooling", "movement", "quantization", "dynamic_shapes"
    fuzz("cpp", 10000, *models, "state", "packed_weights", "grouped_cache", cwd=tmp_path)
