"""`register(backend, native=True)`: building, caching and switching, for any backend."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import Model

import etbackend
from etbackend import Backend, EtBackendError, op
from etbackend._compat import exir
from etbackend.runtime import build, register
from etbackend.sample import SampleBackend

pytestmark = pytest.mark.slow

X = torch.arange(4.0)
SOURCE = """
#include "etbackend/backend.h"
#include "factor.h"

struct Scale : etbackend::Delegate {
  void execute(etbackend::et::BackendExecutionContext&,
               etbackend::et::Span<etbackend::et::EValue*> values) override {
    const auto &in = values[0]->toTensor(), &out = values[1]->toTensor();
    for (int i = 0; i < in.numel(); ++i) {
      out.mutable_data_ptr<float>()[i] = kFactor * in.const_data_ptr<float>()[i];
    }
  }
};

static std::unique_ptr<etbackend::Delegate> load(std::string_view, const etbackend::Weights&) {
  return std::make_unique<Scale>();
}

ETBACKEND_RUNTIME("Negator", load)
"""


class Negator(Backend):
    @op("aten.neg")
    def negate(self, node):
        pass

    def compile(self, graph):
        return b"negate"


def with_sources(*sources):
    backend = Negator()
    backend.native_sources = sources
    return backend


def pte_for(backend):
    lowered = etbackend.lower(Model(lambda m, x: -x), (X,), etbackend.AutoTagPartitioner(backend))
    return lowered.to_executorch().buffer


def test_a_backend_is_built_once_and_again_when_a_header_changes(tmp_path, monkeypatch):
    folder = tmp_path / "it's $(a) -folder"
    folder.mkdir()
    (folder / "runtime.cpp").write_text(SOURCE)
    monkeypatch.setenv("ETBACKEND_CACHE", str(tmp_path / "cache"))
    backend = with_sources(folder / "runtime.cpp")
    pte, programs = pte_for(backend), {}
    for factor in (-1, 3):
        (folder / "factor.h").write_text(f"constexpr float kFactor = {factor};")
        register(backend, native=True)
        programs[factor] = etbackend.runtime.load(pte)
    for factor, program in programs.items():
        torch.testing.assert_close(program(X), X * factor)
    monkeypatch.setenv("CXX", "no-such-compiler")
    register(backend, native=True)
    assert len(list((tmp_path / "cache").iterdir())) == 2


@pytest.mark.skipif(exir.REDIRECTS_STREAMS, reason="ExecuTorch 1.5 needs the GIL throughout.")
def test_separate_programs_run_side_by_side(tmp_path, monkeypatch):
    # Each call waits for the other to start, and the factor is how many have.
    (tmp_path / "factor.h").write_text("""
        #include <unistd.h>
        #include <atomic>
        inline float meet() {
          static std::atomic<int> arrived;
          thread_local int mine = ++arrived;
          for (int tries = 0; mine == 1 && arrived < 2 && tries < 5000; ++tries) usleep(1000);
          return arrived;
        }
        #define kFactor meet()
    """)
    (tmp_path / "runtime.cpp").write_text(SOURCE)
    monkeypatch.setenv("ETBACKEND_CACHE", str(tmp_path / "cache"))
    register(backend := with_sources(tmp_path / "runtime.cpp"), native=True)
    programs = [etbackend.runtime.load(pte_for(backend)) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(lambda run: run(X), programs)), [X * 2] * 2)


def test_a_subclass_of_the_sample_runs_under_its_own_id_and_can_switch():
    class NativeChild(SampleBackend):
        id = "Negator"

        def load(self, blob, weights):
            return lambda x: x + 100

    pte = pte_for(NativeChild())
    for native, expected in [(True, -X), (False, X + 100), (True, -X)]:
        register(NativeChild(), native=native)
        torch.testing.assert_close(etbackend.runtime.load(pte)(X), expected)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("int broken(", r"(?s)Compiling runtime.cpp failed.*error"),
        ("int unrelated;", r'ETBACKEND_RUNTIME\("Negator", load\)'),
        ("extern int absent; int* use = &absent;", "does not load: .*absent"),
        (None, "runtime.cpp', which is not a file"),
    ],
)
def test_bad_sources_are_explained(tmp_path, monkeypatch, source, message):
    monkeypatch.setenv("ETBACKEND_CACHE", str(tmp_path / "cache"))
    if source:
        (tmp_path / "runtime.cpp").write_text(source)
    with pytest.raises(EtBackendError, match=message):
        register(with_sources(tmp_path / "runtime.cpp"), native=True)


def test_a_backend_with_no_sources_says_so():
    with pytest.raises(EtBackendError, match="Negator has no C"):
        register(Negator(), native=True)


def test_a_missing_flatbuffers_is_named_with_how_to_get_it(tmp_path, monkeypatch):
    shutil.copy(build.flatbuffers()[0], tmp_path)  # Like the wheel's, this one has no headers.
    monkeypatch.setenv("CXX", shutil.which(build.compiler()[0]))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sys.prefix", str(tmp_path))
    monkeypatch.setenv("ETBACKEND_CACHE", str(tmp_path / "cache"))
    with pytest.raises(EtBackendError, match="apt install flatbuffers-compiler libflatbuffers-dev"):
        register(SampleBackend(), native=True)


@pytest.mark.parametrize("before", [None, False, True])
def test_compare_leaves_the_registered_runtime_as_it_was(before):
    class Compared(SampleBackend):
        id = "Negator"

        def load(self, blob, weights):
            return lambda x: x + 100

    model, backend = Model(lambda m, x: -x), Compared()
    lowered = etbackend.lower(model, (X,), etbackend.AutoTagPartitioner(backend))
    if before is not None:
        register(backend, native=before)
    for native in (False, True, False, True):
        assert (
            etbackend.compare(model, lowered, (X,), native=native, narrow=False).matches == native
        )
        got = etbackend.runtime.load(lowered.to_executorch().buffer)(X)
        torch.testing.assert_close(got, -X if before else X + 100)
