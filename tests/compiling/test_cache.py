"""`cache=` and `jobs=`: less time, and the same bytes."""

import importlib
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from compiling.compilers import Picky, budget, chain, saved, silent
from quantization.any_chip import npu
from support import Model, NegToMul, assert_runs_like, delegates, graphs_of, python
from torch import nn

import etbackend
from etbackend import AutoTagPartitioner, Backend, EtBackendError, op
from etbackend.backend import Compiled
from etbackend.compiling import keys
from etbackend.errors import EtBackendWarning
from etbackend.sample import SampleBackend

pytestmark = pytest.mark.once

X, W = torch.randn(2, 4), torch.randn(4)


def compiles(cache, model=None, args=(X, X + 1), backend=None, specs=(), **options):
    """Return how often the compiler ran."""
    backend = backend or Picky()
    before = len(backend.compiled)
    partitioner = AutoTagPartitioner(backend, compile_specs=dict(specs))
    etbackend.lower(model or usual(), args, partitioner, cache=cache, **options)
    return len(backend.compiled) - before


def usual(forward=lambda m, x, y: (x * m.w - y).softmax(1), w=W):
    return Model(forward, w=nn.Parameter(w.clone()))


def one_bit(tensor):
    changed = tensor.clone()
    changed.view(torch.int32)[-1] ^= 1
    return changed


CHANGES = {
    "an operator": lambda: {"model": usual(lambda m, x, y: (x * m.w + y).softmax(1))},
    "an argument": lambda: {"model": usual(lambda m, x, y: (x * m.w - y).softmax(0))},
    "an edge": lambda: {"model": usual(lambda m, x, y: (y - x * m.w).softmax(1))},
    "a shape": lambda: {"args": (X[:1], X[1:])},
    "a dynamic size": lambda: {"dynamic_shapes": (({0: torch.export.Dim("n", max=4)},) * 2,)},
    "a dtype": lambda: {"args": (X.double(), X.double())},
    "a weight": lambda: {"model": usual(w=one_bit(W))},
    "a compile spec": lambda: {"specs": {"level": b"2"}},
    "the version": lambda: {"backend": Picky(version="2")},
    "an option": lambda: {"backend": Picky(options={"level": 2})},
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_change_misses(change, tmp_path):
    assert compiles(tmp_path) == 1
    assert compiles(tmp_path, **CHANGES[change]()) == 1
    assert compiles(tmp_path) == compiles(tmp_path, **CHANGES[change]()) == 0


def test_each_field_of_a_graph_is_in_its_key():
    model, x = nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU()).eval(), torch.randn(1, 2, 3, 3)
    program = etbackend.quantize(model, (x,), npu(), calibration=[(x,)])
    (graph,) = graphs_of(etbackend.lower(program, partitioner=AutoTagPartitioner(npu())))
    value, form = graph.inputs[0], graph.inputs[0].quantization
    others = [replace(form, scale=form.scale * 2), replace(form, zero_point=form.zero_point + 1)]
    values = [replace(value, quantization=other) for other in (form, *others)]
    values += [replace(value, dim_order=(0, 2, 3, 1))]
    found = [replace(graph, inputs=(each,)) for each in values]
    changes = {"module": "m", "emitter": "e", "scheme": None, "parts": ()}
    (node,) = (node for node in graph.nodes if node.parts)
    nodes = [node, *(replace(node, **{field: new}) for field, new in changes.items())]
    found += [replace(graph, nodes=(each,)) for each in nodes]
    found += [
        replace(graph, nodes=(replace(node, args={"a": n}),)) for n in (1, 1.0, True, 0.0, -0.0)
    ]
    found += [
        graph,
        replace(graph, state={value: value}),
        replace(graph, outputs=graph.outputs * 2),
    ]
    assert len(set(map(keys.of_graph, found))) == len(found)


def test_an_operator_more_does_not_rename_later_partitions_out_of_the_cache(tmp_path):
    def model(first):
        return Model(lambda m, x, y: (first(x).sin() * y).relu())

    def compiled(first):
        partitioner = AutoTagPartitioner(backend := Picky(), exclude=["sin"])
        lowered = etbackend.lower(model(first), (X, X + 1), partitioner, cache=tmp_path)
        assert_runs_like(model(first), lowered, (X, X + 1))
        return len(backend.compiled)

    assert [compiled(lambda x: x + x), compiled(lambda x: (x * x).relu())] == [2, 1]


def blob(backend, cache):
    partitioner = AutoTagPartitioner(backend)
    lowered = etbackend.lower(Model(lambda m, x: -x), (X,), partitioner, cache=cache)
    return delegates(lowered)[0].processed_bytes


class Unkeyed(Backend):
    def __init__(self, config=None):
        self.config, self.address = config, 0

    @op("neg")
    def neg(self, node): ...

    def compile(self, graph):
        self.address += 64
        return self.config.read_bytes() if self.config else b"%d" % self.address


class Keyed(Unkeyed):
    def cache_key(self):
        return [self.config, self.address]


@pytest.mark.parametrize("backend", [Unkeyed, type("Derived", (SampleBackend,), {})])
def test_a_backend_must_say_what_decides_its_bytes(backend, tmp_path):
    with pytest.raises(EtBackendError, match=r"def cache_key\(self\): return \["):
        blob(backend(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_key_that_cannot_be_read(tmp_path):
    with pytest.raises(EtBackendError, match=r"cache_key\(\) returns.*generator"):
        compiles(tmp_path, backend=Picky(options=(n for n in ())))


def test_a_path_in_the_key_stands_for_its_contents(tmp_path):
    for text in (b"u55", b"u85", b"u55"):
        (config := tmp_path / "chip.ini").write_bytes(text)
        assert blob(Keyed(config), tmp_path / "cache") == text


def test_a_hit_never_skips_a_change_that_compile_makes_to_the_key(tmp_path):
    for backend in (Keyed(), Keyed()):
        assert [blob(backend, tmp_path) for _ in range(2)] == [b"64", b"128"]


def test_the_code_of_a_class_that_is_in_no_file(tmp_path):
    for text in (b"one", b"two"):
        compile = eval(f"lambda self, graph: {text}")
        assert blob(type("Chip", (Keyed,), {"compile": compile})(), tmp_path) == text


PACKAGE = """
import etbackend
from .emitting import codegen

class Chip(etbackend.Backend):
    @etbackend.op("neg")
    def neg(self, node): ...
    def cache_key(self): return "u55"
    def compile(self, graph): return codegen.emit()
"""


def test_the_whole_package_counts_as_it_was_imported(tmp_path, monkeypatch):
    def imported():
        for name in [name for name in sys.modules if name.startswith("edited_chip")]:
            monkeypatch.delitem(sys.modules, name)
        return importlib.import_module("edited_chip").Chip()

    monkeypatch.syspath_prepend(tmp_path)
    (codegen := tmp_path / "edited_chip/emitting/codegen.py").parent.mkdir(parents=True)
    (tmp_path / "edited_chip/__init__.py").write_text(PACKAGE)
    codegen.write_text("def emit(): return b'buggy'")
    old = imported()
    codegen.write_text("def emit(): return b'repaired'")
    assert blob(old, tmp_path / "cache") == b"buggy"
    assert blob(imported(), tmp_path / "cache") == b"repaired"


def test_what_a_pass_adds_is_in_the_key(tmp_path):
    model, other = Model(lambda m, x, y: -x + y), NegToMul()
    other.minus = -2 * torch.ones(4)
    passes = [NegToMul(), NegToMul(), other]
    assert [compiles(tmp_path, model, backend=Picky(passes=[each])) for each in passes] == [1, 0, 1]


def test_a_damaged_entry_is_a_miss(tmp_path):
    def lower(backend):
        return saved(
            etbackend.lower(usual(), (X, X + 1), AutoTagPartitioner(backend), cache=tmp_path)
        )

    def largest():
        return max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)

    compiles(tmp_path, **CHANGES["a weight"]())
    another = largest().read_bytes()
    for path in tmp_path.iterdir():
        path.unlink()
    wanted, entry = lower(Picky()), largest()
    good = entry.read_bytes()
    weight = good.index(W.numpy().tobytes())
    flipped = [
        good[:n] + bytes([good[n] ^ 1]) + good[n + 1 :] for n in (60, weight, len(good) // 2)
    ]
    for damaged in (b"", good[:-30], another, *flipped):
        entry.write_bytes(damaged)
        assert lower(backend := Picky()) == wanted and len(backend.compiled) == 1
    assert lower(backend := Picky()) == wanted and not backend.compiled


def with_listing(graph):
    if (refusal := silent(graph)) is not None:
        return refusal
    keys = [graph.store(value.data.flip(0), alignment=256) for value in graph.constants]
    blob = etbackend.serialization.write(graph)
    return Compiled(blob, {7: graph.nodes}, {"keys.txt": " ".join(keys)})


def test_the_bytes_depend_on_neither_and_a_warm_cache_compiles_nothing(tmp_path):
    model, args = chain(*[512] * 8, poison=[4])  # Enough for the weights to be spooled.
    results, counts = [], []
    cached = {"cache": tmp_path / "new" / "cache"}
    for number, options in enumerate([{}, {"jobs": 3}, cached | {"jobs": 2}, cached]):
        backend = Picky(fits=budget(3 << 20), verdict=with_listing)
        lowered = etbackend.lower(model, args, AutoTagPartitioner(backend), **options)
        folder = tmp_path / str(number)
        pte = saved(lowered, artifacts=folder)
        files = {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*/*")}
        events = lowered.to_executorch().delegate_map
        results.append((pte, files, events, str(etbackend.explain(lowered))))
        counts.append(len(backend.compiled))
    assert all(result == results[0] for result in results) and len(files) >= 3
    assert counts[0] == counts[1] == counts[2] > 3 and counts[3] == 0
    assert_runs_like(model, pte, args)


def test_jobs_compile_side_by_side():
    both = threading.Barrier(2, timeout=60)

    def verdict(graph):
        both.wait()

    backend = Picky(fits=budget(64), verdict=verdict)
    model, args = chain(*[4] * 5)
    assert_runs_like(model, etbackend.lower(model, args, AutoTagPartitioner(backend), jobs=2), args)


def test_the_first_failure_is_raised_and_what_was_compiled_is_kept(tmp_path):
    def verdict(graph):
        if os.environ.get("BROKEN") and graph.nodes[0].module != "0":
            raise OSError(f"crash in {graph.nodes[0].module}")

    def lower():
        backend = Picky(fits=budget(64), verdict=verdict)
        etbackend.lower(model, args, AutoTagPartitioner(backend), cache=tmp_path, jobs=2)
        return backend.compiled

    model, args = chain(*[4] * 4)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="crash in 1"):
        patch.setenv("BROKEN", "1")
        lower()
    assert sorted(lower()) == [["1"], ["2"]]


def test_a_cache_that_cannot_be_written_loses_nothing(tmp_path):
    def verdict(graph):
        (tmp_path / "cache").rmdir()

    with pytest.warns(EtBackendWarning, match="The cache is not filled"):
        assert compiles(tmp_path / "cache", backend=Picky(verdict=verdict)) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"jobs": 0}, "from 1 up"),
        ({"cache": True}, "path of a folder"),
        ({"cache": __file__}, "Cannot create"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(EtBackendError, match=message):
        etbackend.lower(usual(), (X, X), **options)


SHARING = """
import hashlib, sys, torch, etbackend
from etbackend.sample import SampleBackend

class Chip(SampleBackend):
    def cache_key(self):
        return {"a set", "whose order", "follows the", "hash seed"}

    def partition_fits(self, partition):
        return len(partition.nodes) < 2

    def compile(self, graph):
        print("compiled")
        return super().compile(graph)

torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(12)))
partitioner = etbackend.AutoTagPartitioner(Chip())
shapes = ({0: torch.export.Dim("n", max=8)},)
options = {"cache": sys.argv[1], "jobs": 2, "dynamic_shapes": shapes}
lowered = etbackend.lower(model, (torch.ones(2, 64),), partitioner, **options)
print(hashlib.sha256(lowered.to_executorch().buffer).hexdigest())
"""


@pytest.mark.slow
def test_processes_share_the_folder(tmp_path):
    def lower(seed):
        done = python("-c", SHARING, tmp_path, env=os.environ | {"PYTHONHASHSEED": str(seed)})
        assert done.returncode == 0, done.stderr
        return done.stdout.count("compiled"), done.stdout.split()[-1]

    with ThreadPoolExecutor(2) as pool:
        (one, first), (other, second) = pool.map(lower, [1, 2])
    assert one + other >= 12 and lower(3) == (0, first) and first == second
    assert len(list(tmp_path.iterdir())) == 12
