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
from etbackend.backend.graph import Graph
from etbackend.backend.views import Views, in_order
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
    weights = WeightStore(spool)
    graph = read_graph(backend, program, compile_specs, planned=not backend.passes)
    graph = replace(graph, weights=weights)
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


def read_graph(
    backend: Backend, program: ExportedProgram, specs: Mapping[str, bytes], *, planned: bool = True
) -> Graph:
    """Return a partition with its weights, and with the plan's units in the plan's order.

    If the backend's passes or somebody's tags have outdated those, match its patterns again.
    """
    stored, updates = programs.stored(program), programs.updates(program)
    views, operators = Views(stored, with_data=True), graphs.operators(program.graph_module)
    chains: dict[meta.Unit, list[fx.Node]] = defaultdict(list)
    for node in operators:
        chains[node.meta.get(meta.UNIT, meta.Unit(""))].append(node)
    if planned and all(len(chain) == unit.size for unit, chain in chains.items()):
        units = [views.unit(chains[unit], unit.emitter) for unit in sorted(chains)]
    else:
        matches = rules(backend).matches(backend, operators, views)
        joined = {part.fx: unit for unit, refused in matches if not refused for part in unit.parts}
        units = in_order(operators, {node: views.node(node) for node in operators} | joined)
    state = {node: updates[entry.name] for node, entry in stored.items() if entry.mutated}
    inputs, outputs = programs.user_inputs(program), programs.user_outputs(program)
    return views.graph(units, inputs, outputs, state, specs)
