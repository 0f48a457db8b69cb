"""From a wrong output to the delegate, and then to the operators, that make it wrong."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from executorch.exir import EdgeProgramManager
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument

from etbackend import constraints, runtime
from etbackend._compat import exir
from etbackend._ir import graphs, meta, programs
from etbackend._ir.reference import Reference
from etbackend.backend.base import Backend
from etbackend.backend.graph import members
from etbackend.compiling import read_graph
from etbackend.diagnostics import repro
from etbackend.lowering.manager import copy_manager
from etbackend.numerics import difference
from etbackend.runtime import registry
from etbackend.saving import to_executorch


@dataclass(frozen=True)
class Suspect:
    op: str
    """For the part of a rewrite, the operator that the model called."""
    module: str
    source: str | None
    part: str | None = None
    """The operator that ran, if it is the part of a rewrite."""


@dataclass(frozen=True)
class Culprit:
    """The first part of the program that gives a wrong result for the inputs that it was given."""

    call: int
    problem: str
    delegate: int | None
    """Numbered as in `explain`. None for the host."""
    backend: str | None
    operators: tuple[Suspect, ...]
    """The shortest run of operators that goes wrong by itself. Empty if none does."""
    state: tuple[str, ...] = ()
    """The state that those operators keep."""
    program: repro.Repro | None = field(default=None, repr=False)
    is_dynamic: bool = False
    """Whether the delegate is given sizes that change from call to call."""


class _Found(Exception):
    pass


def load(manager: EdgeProgramManager, native: bool | None) -> runtime.Program:
    """Load a lowered program on the runtimes of the backends that compiled it."""
    modules = [program.graph_module for program in exir.methods(manager).values()]
    compilers = [exir.delegate_info(d) for m in modules for d in graphs.delegates(m).values()]
    backends = {backend.id: backend for backend in compilers if isinstance(backend, Backend)}
    with registry.using(backends.values(), native):
        return runtime.load(to_executorch(manager, shared_arenas=True).buffer)


def narrow(
    manager: EdgeProgramManager,
    method: str,
    calls: Sequence[Sequence[Any]],
    options: Mapping[str, Any],
) -> Culprit | None:
    """Check each step alone, on the values that the runtime gave it."""
    reference = Reference(manager.exported_program(method))
    for number, actual in enumerate(tapped(manager, method, calls, options["native"])):

        def check(node: fx.Node, expected: Any, actual: Mapping[str, Any] = actual) -> Any:
            if node.name not in actual:
                return expected
            if problem := difference(actual[node.name], expected, options["tolerance"]).problem:
                raise _Found(graphs.producer(node), problem)
            return actual[node.name]

        try:
            reference(calls[number], check)
        except _Found as found:
            node, problem = found.args
            return blame(reference, number, node, problem, options)
    return None


def tapped(
    manager: EdgeProgramManager, method: str, calls: Sequence[Sequence[Any]], native: bool | None
) -> Iterator[dict[str, Any]]:
    """Make each call in the runtime, and yield each tensor that it computes, by node name."""
    manager = copy_manager(manager)
    program = manager.exported_program(method)
    computed = [node for node in program.graph.nodes if node.op == "call_function"]
    nodes = {node.name: node for node in computed if isinstance(node.meta.get("val"), Tensor)}
    return_too(program, list(nodes.values()))
    running = load(manager, native)[method]
    for inputs in calls:
        yield dict(zip(nodes, running.execute(inputs)[-len(nodes) :], strict=False))


def return_too(program: ExportedProgram, nodes: Sequence[fx.Node]) -> None:
    more = [(OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(n.name), None), n) for n in nodes]
    programs.set_outputs(program, programs.outputs(program) + more)
    program.graph_module.recompile()


def blame(
    reference: Reference, call: int, node: fx.Node, problem: str, options: Mapping[str, Any]
) -> Culprit:
    delegates = graphs.delegates(reference.program.graph_module)
    bodies = graphs.called_bodies(node)
    candidates = [node] if node in delegates else [c for b in bodies for c in graphs.delegates(b)]
    for candidate in candidates:
        delegate = delegates[candidate]
        found = Culprit(call, problem, list(delegates).index(candidate), delegate.backend_id, ())
        found = replace(found, is_dynamic=constraints.of(delegate.original_module) is not None)
        given = reference.delegate_calls[delegate]
        if given and (smallest := _shrink(delegate, given, options)):
            nodes, program = smallest
            suspects = tuple(suspect(node) for node in nodes if not node.meta.get(meta.ABSORBED))
            return replace(found, operators=suspects, state=program.state, program=program)
        if candidate is node:
            return found
    return Culprit(call, problem, None, None, (suspect(node),))


def suspect(node: fx.Node) -> Suspect:
    op, place = graphs.op_name(node), (graphs.module_path(node), graphs.source_line(node))
    if meta.REWRITTEN.is_on(node):
        return Suspect(graphs.users_call(node)[0], *place, part=op)
    return Suspect(op, *place)


def _shrink(
    delegate: Any, given: Sequence[Sequence[Any]], options: Mapping[str, Any]
) -> tuple[list[fx.Node], repro.Repro] | None:
    """Compile ever shorter runs of a delegate's operators, fed with PyTorch's own values."""
    program, backend = delegate.original_module, exir.delegate_info(delegate)
    units = [[node] for node in graphs.operators(program.graph_module)]
    if isinstance(backend, Backend):
        units = list(map(members, read_graph(backend, program, {}).nodes))
    replay, calls = Reference(program), []
    for inputs in given:
        values: dict[fx.Node, Any] = {}
        replay(inputs, values.setdefault)
        if _sizes(inputs) == _sizes(given[-1]):  # The small program has static shapes.
            calls.append(values)

    def nodes_of(start: int, stop: int) -> list[fx.Node]:
        return sorted(node for unit in units[start:stop] for node in unit)

    def fails(start: int, stop: int) -> bool:
        piece = repro.build(delegate, nodes_of(start, stop), calls, options)
        return piece.fails(backend or delegate.backend_id)

    if not fails(0, len(units)):
        return None
    suspects = nodes_of(*_shortest(len(units), fails))
    return suspects, repro.build(delegate, suspects, calls, options)


def _sizes(inputs: Sequence[Any]) -> list[object]:
    return [value.shape if isinstance(value, Tensor) else value for value in inputs]


def _shortest(count: int, fails: Callable[[int, int], bool]) -> tuple[int, int]:
    """Trim the range from either end, in steps that halve when neither end can go."""
    start, stop, step = 0, count, (count + 1) // 2
    while stop - start > 1 and step:
        step = min(step, (stop - start + 1) // 2)
        if fails(start, stop - step):
            stop -= step
        elif fails(start + step, stop):
            start += step
        else:
            step //= 2
    return start, stop
