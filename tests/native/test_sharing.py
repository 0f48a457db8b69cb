"""A prefill and a decode share the sample's cache in an application with no Python."""

import copy
import math
from pathlib import Path

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from native_support import merged, run
from support import ROOT

import etbackend
from etbackend._loading import import_file
from etbackend.runtime import build, native
from etbackend.sample import SampleBackend

pytestmark = pytest.mark.slow
example = import_file(ROOT / "examples/kv_cache_decoder.py")
PROMPT = torch.tensor([[5, 80, 7]])


@pytest.fixture(scope="module")
def model_and_file(tmp_path_factory):
    torch.manual_seed(0)
    model, path = example.Decoder().eval(), tmp_path_factory.mktemp("sharing") / "decoder.pte"
    examples = {"prefill": (PROMPT,), "decode": (PROMPT[:, :1],)}
    etbackend.save(etbackend.lower(model, examples, SamplePartitioner()), path)
    return model, path


def test_in_a_default_module(model_and_file, tmp_path):
    model, path = model_and_file
    sources = [
        *merged(SampleBackend.native_sources, tmp_path),
        Path(__file__).with_name("run_methods.cpp"),
    ]
    includes = [native.SDK, SampleBackend.native_sources[-1].parent]
    objects = build.compile_objects(sources, tmp_path, ["-O0"], includes)
    search = f"-Wl,-rpath,{build.executorch_root() / 'lib'}"
    libraries = "-Wl,--no-as-needed", "-lexecutorch_threadpool", "-lexecutorch_kernels_optimized"
    build.link(objects, tmp_path / "program", [*libraries, search, "-ldl", "-pthread"])

    steps = ["0 prefill 5 80 7", "1 prefill 9 9 1", "1 decode 3", "0 decode 3", "0 decode 4"]
    steps += ["1 fork", "1 prefill 2 4 6", "1 decode 3", "0 decode 8"]
    models, want = [copy.deepcopy(model) for _ in range(2)], []
    for which, method, *tokens in map(str.split, steps):
        if method != "fork":
            given = torch.tensor([list(map(int, tokens))])
            want.append(float(getattr(models[int(which)], method)(given).detach()[0, -1]))
    got = list(map(float, run(tmp_path / "program", path, *steps).split()))
    assert got == pytest.approx(want, abs=1e-3) and abs(want[2] - want[3]) > 0.01

    # With two prefills of one Program, a decode could be either's.
    unclear = ["0 prefill 5 80 7", "1 fork", "1 prefill 2 4 6", "1 decode 3"]
    assert math.isnan(float(run(tmp_path / "program", path, *unclear).split()[-1]))


def test_a_call_that_fails_leaves_the_cache_as_it_was(model_and_file):
    model, program = copy.deepcopy(model_and_file[0]), etbackend.runtime.load(model_and_file[1])
    program["prefill"](PROMPT), model.prefill(PROMPT)
    with pytest.raises(etbackend.EtBackendError, match="out of range"):
        program["decode"](torch.tensor([[example.VOCABULARY]]))
    for token in PROMPT.split(1, 1):
        torch.testing.assert_close(
            program["decode"](token), model.decode(token), atol=1e-4, rtol=1e-4
        )
