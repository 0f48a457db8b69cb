"""Compiles one partition. It changes nothing, so a result can be kept and a call repeated."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, meta, programs
from etbackend.backend.base import Backend, rules
from etbackend.backend.declarations import Unsupported
from etbackend.backend.graph import Graph, Node
from etbackend.backend.views import Views
from etbackend.backend.weights import Spool, WeightStore
from etbackend.errors import EtBackendError
from etbackend.passes import runner
from etbackend.passes.author_passes import author_passes


@dataclass(frozen=True)
class Compiled:
    blob: bytes
    input_count: int
    named_data: Any
    debug_handles: dict[Any, tuple[int, ...]]
    """For each node's `label`, the name to profile it under, its handles in the edge graph."""


def compile_partition(
    backend: Backend, program: ExportedProgram, compile_specs: Mapping[str, bytes], spool: Spool
) -> Compiled | Unsupported:
    """Return what `backend` makes of the program that ExecuTorch cut out for one partition."""
    if backend.passes:
        program = runner.run_on(programs.copy_program(program), [author_passes(backend.passes)])
        _mark_units_again(backend, program)
    weights = WeightStore(spool)
    graph = replace(read_graph(program, compile_specs), weights=weights)
    if graph.state and not backend.owns_state:
        raise EtBackendError(
            f"{next(iter(graph.state)).name!r} is state, and was tagged for {backend.id}, which "
            "would never update it. Leave it untagged, or set owns_state on the backend."
        )
    blob: object = backend.compile(graph)
    if isinstance(blob, Unsupported):
        return blob
    if not isinstance(blob, bytes | bytearray):
        raise EtBackendError(
            f"{type(backend).__name__}.compile() returned a {type(blob).__name__}. Return bytes."
        )
    handles = {}
    for node in graph.nodes:
        found = (part.fx.meta.get("debug_handle") for part in node.operators)
        handles[node.label] = tuple(handle for handle in found if handle is not None)
    return Compiled(bytes(blob), len(graph.inputs), weights.output(), handles)


def read_graph(program: ExportedProgram, compile_specs: Mapping[str, bytes]) -> Graph:
    """Return a partition with its weights, and with the plan's units in the plan's order."""
    stored, updates = programs.stored(program), programs.updates(program)
    views = Views(stored, with_data=True)
    operators = graphs.operators(program.graph_module)
    operators.sort(key=lambda node: node.meta[meta.POSITION])
    chains: dict[meta.Unit, list[fx.Node]] = defaultdict(list)
    for node in operators:
        chains[node.meta[meta.UNIT]].append(node)
    units = []
    for node in operators:
        unit = node.meta[meta.UNIT]
        if len(chains[unit]) != len(unit.parts):  # One operator, or a pattern that lost a tag.
            units.append(views.unit([node], unit.emitter))
        elif node is chains[unit][-1]:  # Only there have all its inputs been computed.
            units.append(views.unit(chains[unit], unit.emitter))
    state = {node: updates[entry.name] for node, entry in stored.items() if entry.mutated}
    inputs, outputs = programs.user_inputs(program), programs.user_outputs(program)
    return views.graph(units, inputs, outputs, state, compile_specs)


def _mark_units_again(backend: Backend, program: ExportedProgram) -> None:
    """The backend's own passes have made another graph than the one that was planned."""
    operators = graphs.operators(program.graph_module)
    for position, node in enumerate(operators):
        node.meta.update({meta.UNIT: meta.Unit(backend.id), meta.POSITION: position})
    for unit, refused in rules(backend).matches(
        backend, operators, Views(programs.stored(program))
    ):
        if not refused:
            mark_unit(unit, backend.id)


def mark_unit(unit: Node, partitioner: str) -> None:
    """Record a unit on its nodes, for `read_graph` to find once ExecuTorch has copied them."""
    mark = meta.Unit(partitioner, unit.emitter, tuple(part.name for part in unit.parts))
    for part in unit.operators:
        part.fx.meta[meta.UNIT] = mark
