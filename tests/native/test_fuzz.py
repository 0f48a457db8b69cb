"""A short, seeded run of each fuzzer. fuzz.py runs them for longer."""

import sys
from pathlib import Path

import pytest
from native_support import need_tool, run


def fuzz(runtime, runs, *models, **options):
    script = Path(__file__).with_name("fuzz.py")
    output = run(sys.executable, script, runtime, "--runs", runs, "--models", *models, **options)
    tried, loaded, ran = map(int, output.split()[-3:])
    # Some are refused, some fail later and some run: the damage gets past the checksum.
    assert tried > loaded > ran > runs / 100


def test_the_python_reader_and_interpreter():
    fuzz("python", 2000, "movement", "state")


@pytest.mark.slow
def test_the_loader_and_kernels_under_sanitizers(tmp_path):
    need_tool("clang++", "clang and libclang-rt-dev")
    models = "attention", "convolutions", "pooling", "movement", "quantization", "dynamic_shapes"
    fuzz("cpp", 10000, *models, "state", cwd=tmp_path)
