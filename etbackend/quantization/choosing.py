"""Chooses what to quantize, of a program that has been prepared for an integer backend."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import networkx
import torch
from executorch.exir.backend.partitioner import Partitioner
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import exir
from etbackend._ir import graphs, meta, mutation, programs, quantization, tensors, traits
from etbackend._ir.sources import source_of, standing_for
from etbackend._ir.traits import Trait
from etbackend.backend.base import Backend, instance
from etbackend.backend.graph import Node
from etbackend.backend.rules import Rules
from etbackend.backend.schemes import Scheme, plain
from etbackend.backend.views import Views
from etbackend.errors import EtBackendError, warn
from etbackend.forms.integers import encodings
from etbackend.legalization.driver import until_accepted
from etbackend.lowering import prepare
from etbackend.partitioning import AutoTagPartitioner
from etbackend.passes import stages
from etbackend.passes.runner import Method, run
from etbackend.quantization import comparisons, control_flow, epsilons, selecting
from etbackend.quantization.places import Chosen, mark, plan_in
from etbackend.quantization.selecting import Selector
from etbackend.target import Outline, Target, integer_rules, target_of

Preference = Scheme | Mapping[Selector, Scheme] | None

ONLY_MOVES = "it only moves the results of operators that are in float"
_GUARDS = "it is part of a quotient in float, whose divisor must not be rounded to 0"


@dataclass(frozen=True)
class Request:
    """What to quantize for."""

    partitioner: Partitioner
    target: Target
    declared: Rules
    in_float: tuple[Selector, ...]
    prefer: Mapping[Selector, Scheme]
    """The whole model's name is empty."""
    needs_data: bool

    @classmethod
    def of(
        cls,
        backend: Backend | Partitioner,
        in_float: Selector | Iterable[Selector],
        prefer: Preference,
    ) -> "Request":
        is_given = isinstance(backend, Partitioner)
        partitioner = backend if is_given else AutoTagPartitioner(instance(backend))
        target = target_of(partitioner)
        declared = integer_rules(target)
        if target is None or declared is None:
            raise EtBackendError(
                f"{type(backend).__name__} declares no integer operator to quantize for. Declare "
                "some on a Backend with @op(..., quantized=INT8). For a scheme that is `as_given`, "
                "as the sample's are, quantize the model with torchao's quantize_ instead."
            )
        is_one = selecting.is_selector(in_float) or not isinstance(in_float, Iterable)
        names = selecting.checked("in_float", [in_float] if is_one else in_float)
        preferred = _preferred(prefer, target.name, declared.schemes)
        schemes = preferred.values() if "" in preferred else declared.schemes
        needs_data = any(each.is_static for each in schemes)
        return cls(partitioner, target, declared, names, preferred, needs_data)


def choose(edge: ExportedProgram, target: Target, reasons: Mapping[str, str]) -> ExportedProgram:
    """Return a copy in which each operator is `Chosen`, or has the reason why it is not.

    Args:
        reasons: The operators to leave in float, by name.
    """

    def attempt(vetoes: Mapping[str, str]) -> tuple[tuple[Any, Outline], dict[str, str]]:
        program = programs.copy_program(edge)
        for node in program.graph.nodes:
            if reason := reasons.get(node.name) or vetoes.get(node.name):
                meta.leave_in_float(node, reason)
        outline = target.plan(program)
        parts = (part for unit in _in_integers(outline) for part in unit.operators)
        taken = {part.fx: part.scheme for part in parts if part.scheme}
        guards = {node.name: _GUARDS for node in epsilons.guards_of_the_host(taken, program.graph)}
        guards |= {n.name: comparisons.REASON for n in comparisons.spoiling(taken, program.graph)}
        return (program, outline), {n.name: ONLY_MOVES for n in _only_moving(outline)} | guards

    program, outline = until_accepted(attempt)
    for node, refusal in outline.refusals.items():
        if meta.TO_QUANTIZE.is_on(node):
            meta.leave_in_float(node, refusal.reason)
    for node in graphs.host_nodes(program.graph_module):
        meta.TO_QUANTIZE.remove(node)
    views = Views(programs.stored(program))
    for unit in _in_integers(outline):
        for part in unit.operators:
            assert part.scheme is not None
            is_last = part is unit.operators[-1]
            mark(part.fx, Chosen(part.scheme, is_last, encodings(part, views)))
            meta.QUANTIZED.put(part.fx, part.fx.name)
    return program


def plan_by_name(
    edge: ExportedProgram, target: Target, reasons: Mapping[str, str], scheme: Scheme, pins: bool
) -> dict[str, Chosen]:
    """Return what `choose` would, if this scheme were preferred.

    Args:
        pins: Whether an operator keeps the scheme that the caller preferred for it.
    """
    program = programs.copy_program(edge)
    for node in filter(meta.TO_QUANTIZE.is_on, program.graph.nodes):
        if not (pins and meta.TO_QUANTIZE.of(node)):
            meta.TO_QUANTIZE.put(node, scheme)
    chosen = choose(program, target, reasons).graph_module
    return {node.name: each for node, each in plan_in(chosen).items()}


def warn_if_empty(chosen: Iterable[ExportedProgram]) -> None:
    operators = [node for each in chosen for node in graphs.operators(each.graph_module)]
    if not any(meta.CHOSEN in node.meta for node in operators):
        reasons = Counter(filter(None, map(meta.why_in_float, operators))).most_common(1)
        why = f" The commonest reason for an operator is that {reasons[0][0]}." if reasons else ""
        if any(map(quantization.is_dequantize, operators)):
            why = " The model is quantized already."
        warn(f"Nothing was quantized.{why}")


def as_module(
    edge: ExportedProgram, like: ExportedProgram, state: dict[str, Tensor]
) -> fx.GraphModule:
    """Return a module of ATen operators that is called as `like` is.

    Args:
        state: The copies of the model's buffers, by name. It gains those that are missing.
    """
    program = programs.copy_program(edge)
    for entry in programs.stored(program).values():
        if entry.is_state:
            copy = standing_for(source_of(entry.tensor), tensors.copy(entry.tensor))
            programs.replace_tensor(program, entry, state.setdefault(entry.name, copy))
    exir.relabel(program, like)
    module = program.module(check_guards=False)
    first: dict[object, fx.Node] = {}
    for node in module.graph.find_nodes(op="get_attr"):
        # torchao deletes a tensor when it has folded one read of it, whatever others there are.
        if first.setdefault(node.target, node) is not node:
            node.replace_all_uses_with(first[node.target])
            module.graph.erase_node(node)
    _show_state(module, state.values())
    control_flow.hide(module)
    return module


def _show_state(module: fx.GraphModule, buffers: Iterable[Tensor]) -> None:
    """torchao takes state for a constant if it is in a list, as the index of `table[step]` is."""
    held = set(map(tensors.identity, buffers))
    for state, tensor in graphs.tensor_attributes(module).items():
        for reader in list(state.users) if tensors.identity(tensor) in held else ():
            is_rounded = meta.CHOSEN in reader.meta and graphs.is_float(state)
            if not is_rounded and not any(arg is state for arg in reader.args):
                reader.replace_input_with(
                    state, graphs.add_call(reader, torch.ops.aten.alias.default, state)
                )


def not_taken(result: ExportedProgram, edge: ExportedProgram, request: Request) -> dict[str, str]:
    """Return the operators that `lower` would find refused, now that `result` has their scales."""
    if mutation.written(result.graph):
        program = on_edge({"forward": result}, request)[0].program
    else:  # It was made of `edge`, so `to_edge` would take long to change nothing.
        exir.relabel(program := programs.copy_program(result), like=edge)
    outline = request.target.plan(prepare(program, request.partitioner), is_final=True)
    reasons = {node: refusal.reason for node, refusal in outline.refusals.items()}
    in_float = (part.fx for unit in outline.units if not unit.scheme for part in unit.operators)
    reasons |= dict.fromkeys(in_float, "the backend takes it only in float at these scales")
    found = {}
    for node, reason in reasons.items():
        if (name := meta.QUANTIZED.of(node)) and not quantization.is_conversion(node):
            # If it is a part of an operator that was refused whole, that refusal is the reason.
            found[name] = next((refusal.reason for refusal in meta.refusals(node)), reason)
    return found


def on_edge(given: Mapping[str, ExportedProgram], request: Request) -> list[Method]:
    copies = {name: programs.copy_program(program) for name, program in given.items()}
    methods = [Method(program, name, [request.partitioner]) for name, program in copies.items()]
    run(stages.AFTER_EXPORT + stages.BEFORE_DECOMPOSITION + stages.TO_EDGE, methods)
    return methods


def _in_integers(outline: Outline) -> list[Node]:
    return [unit for unit in outline.units if meta.INTEGERS in unit.assumed]


def _only_moving(outline: Outline) -> list[fx.Node]:
    """Return the views and the like that touch no other integer operator, and would only round."""
    units = _in_integers(outline)
    if len(units) == len(outline.units) and not outline.refusals:
        return []
    unit_of = {part.fx: unit for unit in units for part in unit.operators}
    network = networkx.Graph()
    network.add_nodes_from(units)
    for node, unit in unit_of.items():
        sources = (unit_of.get(graphs.producer(arg)) for arg in node.all_input_nodes)
        network.add_edges_from((source, unit) for source in sources if source)
    groups = networkx.connected_components(network)
    moves = {unit for unit in units if traits.has(unit.fx, Trait.MOVEMENT) and not unit.parts}
    idle = filter(moves.issuperset, groups)
    return [unit.fx for group in idle for unit in group]


def _preferred(prefer: Preference, who: str, schemes: Sequence[Scheme]) -> dict[Selector, Scheme]:
    if prefer is None:
        return {}
    preferred = dict(prefer) if isinstance(prefer, Mapping) else {"": prefer}
    declared = list(map(plain, schemes))
    selecting.checked("prefer", preferred)
    for selector, scheme in preferred.items():
        if not isinstance(scheme, Scheme):
            raise EtBackendError(
                "`prefer` takes a Scheme, such as etbackend.quantization.INT16, or a dict from the "
                "dotted names of submodules, or from classes or operators, to schemes."
            )
        if scheme not in declared:
            raise EtBackendError(
                f"{who} declares no operator in the scheme that `prefer` gives"
                f"{f' to {selecting.name_of(selector)!r}' if selector else ''}. "
                "Give one that its @op declarations have as `quantized`."
            )
    return preferred
