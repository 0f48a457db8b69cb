"""What `compile` returns beside its bytes."""

import pytest
from compiling.compilers import Picky, budget, chain, run, saved
from support import ROUTES

import etbackend
from etbackend import EtBackendError, serialization
from etbackend.backend import Compiled


def with_files(graph):
    files = {"listing.txt": f"LISTING of {graph.nodes[0].module} é", "a b.bin": b"\0RAW"}
    return Compiled(serialization.write(graph), artifacts=files)


@pytest.mark.parametrize("route", ROUTES)
def test_artifacts_are_saved_and_stay_out_of_the_file(route, tmp_path):
    lowered = run(Picky(fits=budget(64), verdict=with_files), *chain(4, 4, 4), route, preserve=[])
    pte = saved(lowered, artifacts=tmp_path / "out")
    assert b"LISTING" not in pte and b"RAW" not in pte
    assert (tmp_path / "out/forward/1/listing.txt").read_text("utf-8") == "LISTING of 1 é"
    assert (tmp_path / "out/forward/0/a b.bin").read_bytes() == b"\0RAW"


def test_a_methods_name_stays_a_name(tmp_path):
    model, args = chain(4, 4)
    partitioner = etbackend.AutoTagPartitioner(Picky(verdict=with_files))
    saved(
        etbackend.lower({"../up": model}, {"../up": args}, partitioner), artifacts=tmp_path / "out"
    )
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert len(list(tmp_path.glob("out/*/0/listing.txt"))) == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"blob": "text"}, "returned a str"),
        ({"artifacts": {"../listing": b""}}, "no folder in it"),
        ({"artifacts": {"a\\b": b""}}, "no folder in it"),
        ({"artifacts": {"..": b""}}, "no folder in it"),
        ({"artifacts": {"listing": 3}}, "bytes or text"),
        ({"artifacts": ["listing"]}, "not a dict"),
        ({"source_map": {1: [], "one": []}}, "all names, or all whole numbers"),
        ({"source_map": {"one": [3]}}, "no node of its graph"),
    ],
)
def test_bad_results(fields, message):
    with pytest.raises(EtBackendError, match=message):
        run(Picky(verdict=lambda graph: Compiled(**{"blob": b"", **fields})), *chain(2, 2))
