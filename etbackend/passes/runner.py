"""Runs passes, and does around each one what they would all have to do."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from executorch.exir.backend.partitioner import Partitioner
from torch import fx
from torch.export import ExportedProgram

from etbackend import _progress
from etbackend._compat import OpOverload
from etbackend._ir import graphs, programs
from etbackend.errors import EtBackendError, summary
from etbackend.passes import origins, watching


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
    aten: ExportedProgram | None = None
    """What `to_edge` was given."""


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Sequence[Method]], object]
    calls_author: bool = False
    """Whether it calls a backend's or a partitioner's code, whose exceptions keep their type."""


def each_program(function: Callable[[ExportedProgram], object]) -> Pass:
    """Return a pass that edits one program at a time, in place."""
    return Pass(function.__name__, lambda methods: [function(m.program) for m in methods])


def each_method(function: Callable[[Method], object], *, calls_author: bool = False) -> Pass:
    """Return a pass that needs a method's partitioners, or replaces its program."""
    return Pass(function.__name__, lambda methods: [function(m) for m in methods], calls_author)


def all_methods(
    function: Callable[[Sequence[Method]], None], *, calls_author: bool = False
) -> Pass:
    """Return a pass that edits the programs together, and needs their partitioners."""
    return Pass(function.__name__, function, calls_author)


def all_programs(function: Callable[[dict[str, ExportedProgram]], None]) -> Pass:
    """Return a pass that edits the programs together, since they will share one file."""
    return Pass(function.__name__, lambda methods: function({m.name: m.program for m in methods}))


Stage = Sequence[Pass | tuple[Pass, ...]]
"""Passes in order. A tuple of them is repeated until its last one changes no graph."""


def run(stage: Stage, methods: Sequence[Method]) -> None:
    for entry in stage:
        if isinstance(entry, Pass):
            _run_one(entry, methods)
        else:
            changed = True
            while changed:
                for step in entry:
                    changed = _run_one(step, methods)


def run_on(program: ExportedProgram, stage: Stage) -> ExportedProgram:
    run(stage, [method := Method(program)])
    return method.program


def _run_one(step: Pass, methods: Sequence[Method]) -> bool:
    """Return whether the pass changed a graph."""
    _progress.report(step.name)
    modules = [method.program.graph_module for method in methods]
    before, changed = list(map(_structure, modules)), False
    with _naming(step):
        with origins.replacements(modules) as replaced:
            step.run(methods)
        for method, old in zip(methods, before, strict=True):
            new = _structure(method.program.graph_module)
            if new != old:
                origins.inherit([node for node in new if node not in old], new, replaced)
                programs.restore_invariants(method.program)
                changed = True
    watching.show(step.name, {method.name: method.program.graph_module for method in methods})
    return changed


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
