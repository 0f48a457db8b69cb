"""Runs passes, holds each to its contract, and does around it what they would all have to do."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from typing import Any

from executorch.exir.backend.partitioner import Partitioner
from torch import fx
from torch.export import ExportedProgram

from etbackend import _progress
from etbackend._compat import OpOverload, pytree
from etbackend._ir import graphs, programs, watching
from etbackend.errors import EtBackendError, summary
from etbackend.passes import origins
from etbackend.target import Target, target_of


@dataclass
class Method:
    """One method on its way through the passes. A pass edits `program`, or replaces it."""

    program: ExportedProgram
    name: str = "forward"
    partitioners: Sequence[Partitioner] = ()
    """Those that have yet to run, in order."""
    preserved_ops: set[OpOverload] = field(default_factory=set)
    """The operators that were kept undecomposed for the partitioners."""
    fold_constants: bool = True
    is_traced_again: bool = False
    """Whether the result goes back to ATen, for `quantize` or `to_edge_transform_and_lower`."""
    is_to_be_quantized: bool = False
    aten: ExportedProgram | None = None
    """What `to_edge` was given."""
    probed: Target | None = None
    """Stands for the next partitioner, if that is no target and is to be legalized for."""

    @property
    def next_target(self) -> Target | None:
        return self.probed or next(iter(self.targets), None)

    @property
    def targets(self) -> list[Target | None]:
        return list(map(target_of, self.partitioners))

    @property
    def keeps_transposes(self) -> bool:
        """Whether a partitioner may count on finding a weight's transpose, as ExecuTorch's do."""
        return any(not target or target.rewriting.keeps_transposes for target in self.targets)


class Edits(IntEnum):
    """The most that a pass may change. Any pass may write metadata."""

    NOTHING = auto()
    TENSORS = auto()  # The stored ones, their names, and the signature.
    GRAPH = auto()


@dataclass(frozen=True)
class Pass:
    """One edit, and the contract that the runner holds it to."""

    name: str
    run: Callable[[Sequence[Method]], object]
    edits: Edits = Edits.GRAPH
    dialect: str | None = None
    """The one that it needs, "ATEN" or "EDGE"."""
    calls_author: bool = False
    """Whether it calls a backend's or a partitioner's code, whose exceptions keep their type."""


def each_program(function: Callable[[ExportedProgram], object], edits: Edits = Edits.GRAPH) -> Pass:
    """Return a pass that edits one program at a time, in place."""
    return Pass(function.__name__, lambda methods: [function(m.program) for m in methods], edits)


def each_method(function: Callable[[Method], object], calls_author: bool = False) -> Pass:
    """Return a pass that needs a method's partitioners, or replaces its program."""
    return Pass(function.__name__, lambda ms: list(map(function, ms)), calls_author=calls_author)


def all_methods(
    function: Callable[[Sequence[Method]], None], edits: Edits = Edits.GRAPH, **options: Any
) -> Pass:
    """Return a pass that edits the methods together, since they will share one file."""
    return Pass(function.__name__, function, edits, **options)


Entry = Pass | tuple[Pass, ...]
"""A pass, or a group that is repeated until its last one changes no graph."""


def stage(dialect: str, *entries: Entry) -> list[Entry]:
    """Return these passes in order, each for programs of this dialect."""
    return pytree.tree_map(lambda each: replace(each, dialect=dialect), list(entries))


def run(entries: Sequence[Entry], methods: Sequence[Method]) -> None:
    for entry in entries:
        if isinstance(entry, Pass):
            _run_one(entry, methods)
        else:
            changed = True
            while changed:
                for step in entry:
                    changed = _run_one(step, methods)


def run_on(program: ExportedProgram, entries: Sequence[Entry]) -> ExportedProgram:
    run(entries, [method := Method(program)])
    return method.program


def _run_one(step: Pass, methods: Sequence[Method]) -> bool:
    """Return whether the pass changed a graph."""
    _progress.report(step.name)
    for method in methods:
        dialect = "EDGE" if method.program.dialect == "EDGE" else "ATEN"
        _hold(step, step.dialect in (None, dialect), f"it was given an {dialect} program")
    modules = [method.program.graph_module for method in methods]
    before, changed = list(map(_structure, modules)), False
    tensors = _tensors(step, methods)
    with _naming(step), origins.replacements(modules) as replaced:
        step.run(methods)
    for method, old in zip(methods, before, strict=True):
        new = _structure(method.program.graph_module)
        if new != old:
            added, changed = [node for node in new if node not in old], True
            _hold(step, step.edits is Edits.GRAPH, "it changed a graph")
            is_described = step.calls_author or all(map(_is_described, added))
            _hold(step, is_described, 'it added a node without a "val"')
            with _naming(step):
                origins.inherit(added, new, replaced)
                programs.restore_invariants(method.program)
    _hold(step, tensors == _tensors(step, methods), "it changed the stored tensors")
    watching.show(step.name, {method.name: method.program.graph_module for method in methods})
    return changed


def _hold(step: Pass, is_kept: bool, breach: str) -> None:
    if not is_kept:
        raise AssertionError(f"The pass {step.name} broke its contract: {breach}.")


def _tensors(step: Pass, methods: Sequence[Method]) -> list[object]:
    """Return what a pass that edits nothing must leave as it is."""
    if step.edits is not Edits.NOTHING:
        return []
    entries = (entry for method in methods for entry in programs.stored(method.program).values())
    return [(entry.name, id(entry.tensor), entry.mutated) for entry in entries]


def _is_described(node: fx.Node) -> bool:
    return node.op != "call_function" or "val" in node.meta or not node.users


def _structure(module: fx.GraphModule) -> dict[fx.Node, Iterable[object]]:
    return {node: (node.target, node.args, node.kwargs) for node in graphs.host_nodes(module)}


@contextlib.contextmanager
def _naming(step: Pass) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error) is EtBackendError:
            error.args = (f"{error} (In the pass {step.name}.)",)
        elif isinstance(error, EtBackendError) or step.calls_author:
            error.add_note(f"In the pass {step.name}.")
        else:
            failure = f"The pass {step.name} failed ({summary(error)})"
            raise EtBackendError(f"{failure}. Rewrite that part of the model.") from error
        raise
