"""Reads the program that ExecuTorch cut out for one partition as the graph that `compile` gets."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, meta, programs
from etbackend.backend.base import Backend, rules
from etbackend.backend.graph import Graph, Node, members
from etbackend.backend.views import Views, in_order
from etbackend.errors import EtBackendError
from etbackend.forms import forms_of
from etbackend.forms.units import Units
from etbackend.matching import Matcher
from etbackend.passes import runner
from etbackend.passes.author_passes import author_passes


def for_compiling(
    backend: Backend, program: ExportedProgram, compile_specs: Mapping[str, bytes]
) -> Graph:
    """Return the partition after the backend's own passes. The program is not changed."""
    if backend.passes:
        program = runner.run_on(programs.copy_program(program), [author_passes(backend.passes)])
    graph = read_graph(backend, program, compile_specs, planned=not backend.passes)
    if graph.state and not backend.owns_state:
        raise EtBackendError(
            f"{next(iter(graph.state)).name!r} is state, and was tagged for {backend.id}, which "
            "would never update it. Leave it untagged, or set owns_state on the backend."
        )
    return graph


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
    units = Units(views, forms_of(backend))
    if planned and all(len(chain) == unit.size for unit, chain in chains.items()):
        in_place = sorted(chains, key=lambda unit: (unit.partitioner, unit.position))
        nodes = [_as_planned(unit, chains[unit], units) for unit in in_place]
    else:
        nodes = _matched_again(backend, operators, units)
    state = {node: updates[entry.name] for node, entry in stored.items() if entry.mutated}
    inputs, outputs = programs.user_inputs(program), programs.user_outputs(program)
    return views.graph(nodes, inputs, outputs, state, specs)


def _as_planned(unit: meta.Unit, nodes: Sequence[fx.Node], units: Units) -> Node:
    chain = [node for node in nodes if not node.meta.get(meta.ABSORBED)]
    return units.offers(chain, unit.emitter, unit.scheme)[0]


def _matched_again(backend: Backend, operators: Sequence[fx.Node], units: Units) -> list[Node]:
    declared, matcher, found = rules(backend), Matcher(backend, units), dict[fx.Node, Node]()
    for _, answer in matcher.patterns(operators):
        if isinstance(answer, Node):
            found |= dict.fromkeys(members(answer), answer)
    for node in matcher.absorbers_first(operators):
        if node in found:
            continue
        op, unit = graphs.op_name(node), units.views.node(node)
        needs_a_form = op in declared.singles and any(form.requires(op) for form in units.forms)
        if needs_a_form or declared.takes_integers(op):
            answer = matcher.single(node)
            if not isinstance(answer, Node):
                raise EtBackendError(
                    f"{backend.id} no longer takes {op} at {graphs.source_line(node)}: {answer}. "
                    "Passes and changes of tags must keep an operator together with the "
                    "quantizes, dequantizes and permutes around it."
                )
            unit = answer
        found |= dict.fromkeys(members(unit), unit)
    return in_order(operators, found)
