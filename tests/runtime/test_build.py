import ctypes

from etbackend.runtime import build


def test_the_cache_knows_c_sources_compilers_and_damaged_libraries(tmp_path, monkeypatch):
    monkeypatch.setenv("ETBACKEND_CACHE", str(tmp_path / "cache"))
    (source := tmp_path / "answer.c").write_text("int answer(void) { int new = N; return new; }")

    def built(number):
        monkeypatch.setenv("CXX", f"{compiler} -DN={number}")
        return build.shared_library("answer", [source], ["-Wl,--as-needed"])

    compiler = " ".join(build.compiler())
    built(1).write_bytes(b"")
    assert [ctypes.CDLL(built(number)).answer() for number in (1, 2)] == [1, 2]
