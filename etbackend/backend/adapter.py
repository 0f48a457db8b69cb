"""Presents a `Backend` to ExecuTorch, which wants a `BackendDetails` class with a static method."""

import functools
from collections.abc import Mapping
from typing import Any

from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from etbackend import _graphs, _programs, _progress
from etbackend._compat import exir
from etbackend.backend.base import Backend, rules
from etbackend.backend.graph import Graph
from etbackend.backend.views import Views
from etbackend.backend.weights import Spool, WeightStore
from etbackend.errors import EtBackendError

TICKET = "etbackend_ticket"  # In the metadata of a tagged node, until it has been compiled.
INPUT_COUNT = "etbackend.inputs"  # A compile spec: the runtime does not say where outputs start.


class Ticket:
    """Carries a partitioner's own backend instance to `preprocess`, with no registry between."""

    def __init__(self, backend: Backend, mutated: frozenset[str]) -> None:
        self.backend = backend
        self.mutated = mutated  # The buffers that the partition's method changes.
        self.spool = Spool()

    def __deepcopy__(self, memo: object) -> "Ticket":
        return self


@functools.cache  # ExecuTorch finds subclasses through weak references.
def adapter(backend_id: str) -> type:
    """Return the one `BackendDetails` subclass that stands for every backend with this id."""
    if backend_id in (cls.__name__ for cls in BackendDetails.__subclasses__()):
        raise EtBackendError(
            f"ExecuTorch already has a backend named {backend_id!r}. Rename the class, "
            "or give it another `id`."
        )
    members = {
        "preprocess": staticmethod(_preprocess),
        "preprocess_multimethod": staticmethod(_preprocess_methods),
        "copy_exported_program_for_preprocess": staticmethod(lambda program, specs: program),
        "is_etbackend_adapter": True,
    }
    return type(backend_id, (BackendDetails,), members)


def _preprocess_methods(
    programs: Mapping[str, list[ExportedProgram]], specs: Mapping[str, list[list[CompileSpec]]]
) -> dict[str, list[PreprocessResult]]:
    _refuse_split_state(programs)
    spool, total = Spool(), sum(map(len, programs.values()))
    done: dict[str, list[PreprocessResult]] = {method: [] for method in programs}
    for method, partitions in programs.items():
        for program, own_specs in zip(partitions, specs[method], strict=True):
            _progress.report(f"compiling delegate {sum(map(len, done.values())) + 1} of {total}")
            done[method].append(_preprocess(program, own_specs, spool))
    return done


def _refuse_split_state(programs: Mapping[str, list[ExportedProgram]]) -> None:
    """A partitioner sees one method at a time. This is the first place that sees them all."""
    mutated = {method: _ticket(partitions[0]).mutated for method, partitions in programs.items()}
    for method, partitions in programs.items() if len(programs) > 1 else ():
        owned = {entry.name for p in partitions for entry in _programs.stored(p).values()}
        for writer, names in mutated.items():
            if writer != method and (split := sorted(owned & names)):
                raise EtBackendError(
                    f"{writer!r} changes {split[0]!r}, and a delegate of {method!r} would keep "
                    "its own copy and never see that. Lower the methods together with "
                    "etbackend.lower(), which leaves shared state with the host."
                )


def _ticket(program: ExportedProgram) -> Ticket:
    for node in filter(_graphs.is_operator, program.graph.nodes):
        if TICKET in node.meta:
            return node.meta[TICKET]
    raise EtBackendError(
        "An etbackend.Backend was reached by its id alone, so there is no instance to compile "
        "with. Lower through AutoTagPartitioner(MyBackend())."
    )


def _preprocess(
    program: ExportedProgram, specs: list[CompileSpec], spool: Spool | None = None
) -> PreprocessResult:
    ticket = _ticket(program)
    backend, weights = ticket.backend, WeightStore(spool or ticket.spool)
    for node in program.graph.nodes:
        node.meta.pop(TICKET, None)
    _programs.lift_attributes(program)
    if backend.passes:
        program = exir.transform(_programs.copy_program(program), *backend.passes)
        _programs.lift_attributes(program)
    graph = read_graph(backend, program, {spec.key: spec.value for spec in specs}, weights)
    if graph.state and not backend.owns_state:
        raise EtBackendError(
            f"{next(iter(graph.state)).name!r} is state, and was tagged for {backend.id}, which "
            "would never update it. Leave it untagged, or set owns_state on the backend."
        )
    blob = backend.compile(graph)
    if not isinstance(blob, bytes | bytearray):
        raise EtBackendError(
            f"{type(backend).__name__}.compile() returned a {type(blob).__name__}. Return bytes."
        )
    if INPUT_COUNT in graph.compile_specs:
        raise EtBackendError("Two partitions share one list of compile specs. Give each its own.")
    specs.append(CompileSpec(INPUT_COUNT, str(len(graph.inputs)).encode()))
    return exir.preprocess_result(bytes(blob), weights.output(), _debug_handles(graph), backend)


def read_graph(
    backend: Backend,
    program: ExportedProgram,
    compile_specs: Mapping[str, bytes],
    weights: WeightStore | None = None,
) -> Graph:
    """Return a partition's program as `backend` sees it, with its patterns joined."""
    stored = _programs.stored(program)
    views = Views(stored, with_data=True)
    operators = [node for node in program.graph.nodes if _graphs.is_operator(node)]
    nodes = {node: views.node(node) for node in operators}
    for unit, refused in rules(backend).matches(backend, operators, views):
        if not refused:
            for part in unit.parts[:-1]:
                del nodes[part.fx]
            nodes[unit.parts[-1].fx] = unit  # Only there have all its inputs been computed.
    signature, updates = program.graph_signature, _programs.updates(program)
    results = zip(signature.output_specs, _programs.results(program.graph), strict=True)
    inputs = [n for n, s in _programs.inputs(program).items() if s.kind == InputKind.USER_INPUT]
    read = [views.value(node) for node, entry in stored.items() if node.users and not entry.mutated]
    state = {node: updates[entry.name] for node, entry in stored.items() if entry.mutated}
    return Graph(
        nodes=tuple(nodes.values()),
        inputs=tuple(map(views.value, inputs)),
        outputs=tuple(views.value(n) for s, n in results if s.kind == OutputKind.USER_OUTPUT),
        constants=tuple(dict.fromkeys(read)),
        state={views.value(old): views.value(new) for old, new in state.items()},
        compile_specs=compile_specs,
        weights=weights,
    )


def _debug_handles(graph: Graph) -> dict[Any, tuple[int, ...]]:
    """Map each node's `label`, the name to profile it under, back to the edge graph."""
    handles = {}
    for node in graph.nodes:
        found = (part.fx.meta.get("debug_handle") for part in node.parts or (node,))
        handles[node.label] = tuple(handle for handle in found if handle is not None)
    return handles
