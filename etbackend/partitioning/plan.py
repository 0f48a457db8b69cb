"""The plan: what goes where and why, as a value. Computing it changes nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Protocol

from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec, PartitionResult
from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, meta, prelude, programs, traits
from etbackend._ir.meta import Kind, Owner, Refusal
from etbackend.backend.base import Backend
from etbackend.backend.declarations import Unsupported, reason_in
from etbackend.backend.graph import Graph, Node, members
from etbackend.backend.views import Views, in_order
from etbackend.forms.units import Units
from etbackend.partitioning import conversions, grouping, ownership, splitting
from etbackend.partitioning.support import Policy, SupportChecker

_FEW_WEIGHTS = 0.03  # Of a program's, as in a table of biases by position.


class Options(Protocol):
    """What a plan asks of an `AutoTagPartitioner`, beside its policy."""

    backend_id: str
    compile_specs: tuple[CompileSpec, ...]
    min_nodes: int
    keep_shared_on_host: bool
    own_state: bool

    def supports(self, node: Node) -> bool | Unsupported: ...

    def keep(self, partition: Graph) -> bool | Unsupported: ...


@dataclass(frozen=True)
class Partition:
    tag: str
    spec: DelegationSpec
    nodes: tuple[fx.Node, ...]
    """Its operators, and the `getitem` nodes that unpack their results."""
    units: tuple[Node, ...] = ()
    """Each with the declaration that took it. Empty if another partitioner chose the nodes."""
    whole: str = ""
    """For a piece of a partition that was split, the tag which that would have had."""
    split: str = ""
    """Why it was split."""


@dataclass(frozen=True)
class Plan:
    """One partitioner's decisions about one program."""

    program: ExportedProgram
    partitioner: str
    """The name under which reports give its reasons."""
    backend: Backend | None
    partitions: tuple[Partition, ...]
    owners: Mapping[fx.Node, Owner]
    """For each stored tensor, a partition's tag or the reason why it stays with the host."""
    refusals: Mapping[fx.Node, Refusal]
    """For each operator that stays on the host, the kind of refusal and its reason."""


def make_plan(
    program: ExportedProgram, policy: Policy, options: Options, is_final: bool = True
) -> Plan:
    stored = programs.stored(program)
    # A check may count on a constant that the grouping then leaves with the host. Such a tensor
    # becomes an ordinary input, and everything is decided again.
    passed_in: dict[fx.Node, Owner] = {}
    while True:
        views = Views({node: entry for node, entry in stored.items() if node not in passed_in})
        units = Units(views, policy.forms, is_final)
        candidates, refusals = _fitted(program, policy, options, units)
        owners = _owners(program, options, candidates) | passed_in
        kept_back = {n: o for n, o in owners.items() if o.reason and not stored[n].is_state}
        if kept_back.keys() == passed_in.keys():
            break
        passed_in = kept_back

    state = _owned_state(program, owners)
    preludes = _preludes(program, candidates) if policy.rewriting.is_enabled else {}
    partitions = []
    for candidate in candidates:
        graph = _graph(candidate, views, state)
        if reason := preludes.get(candidate.tag) or _objection(graph, policy, options):
            operators = filter(graphs.is_operator, candidate.nodes)
            refusals |= {node: policy.refuse(node, Kind.NEIGHBOURS, reason) for node in operators}
        else:
            partitions.append(candidate)
    owners = _owners(program, options, partitions) | passed_in
    frozen = MappingProxyType(owners), MappingProxyType(refusals)
    return Plan(program, policy.name, policy.backend, tuple(partitions), *frozen)


def plan_from_tags(
    result: PartitionResult,
    partitioner: str,
    *,
    keep_shared_on_host: bool = False,
    reasons: Mapping[fx.Node, str] | None = None,
) -> Plan:
    """Return a plan with the operators that another partitioner tagged, and etbackend's owners.

    Args:
        reasons: Why it left some of the others, as `logged_reasons` collects them.
    """
    program, specs = result.tagged_exported_program, result.partition_tags
    tagged: dict[str, list[fx.Node]] = {tag: [] for tag in specs}
    tags, claimed, refusals = {}, set(), {}
    for node in graphs.host_nodes(program.graph_module):
        tag = node.meta.get(meta.TAG, "")
        if tag in specs and node.op == "call_function":
            tagged[tag].append(node)
            tags[node] = tag
        elif tag in specs:
            claimed.add(node)  # Only where it tags state do we know that its backend keeps it.
        elif graphs.is_operator(node) and (node in (reasons or ()) or not meta.refusals(node)):
            refusals[node] = untagged(node, partitioner, (reasons or {}).get(node))
    partitions = tuple(Partition(tag, specs[tag], tuple(nodes)) for tag, nodes in tagged.items())
    owners = ownership.assign_owners(
        program, tags, keep_shared_on_host=keep_shared_on_host, ownable_state=claimed
    )
    frozen = MappingProxyType(owners), MappingProxyType(refusals)
    return Plan(program, partitioner, None, partitions, *frozen)


def untagged(node: fx.Node, partitioner: str, reason: str | None) -> Refusal:
    """Return the refusal of a partitioner that is not ours, with its reason if it gave one."""
    kind = Kind.AUTHOR if reason else Kind.UNTAGGED
    text = f"{partitioner} did not take it" + (f": {reason}" if reason else "")
    return Refusal(partitioner, kind, text, graphs.op_name(node), node.name)


def _fitted(
    program: ExportedProgram, policy: Policy, options: Options, units: Units
) -> tuple[list[Partition], dict[fx.Node, Refusal]]:
    """Return the candidates, split until they fit. What cannot fit alone is left out of them."""
    too_large: dict[fx.Node, Refusal] = {}
    while True:
        candidates, refusals = _candidates(program, policy, options, units, too_large)
        state = _owned_state(program, _owners(program, options, candidates))
        fitted, found = [], {}
        for candidate in candidates:
            graph = _graph(candidate, units.views, state)
            if not policy.backend or not _is_real(graph):
                fitted.append(candidate)
                continue
            for number, piece in enumerate(splitting.split(graph, policy.backend)):
                if piece.fits:
                    fitted.append(_piece(candidate, number, piece))
                    continue
                reason = f"it does not fit even alone: {piece.reason}"
                for part in (part for unit in piece.nodes for part in unit.operators):
                    found[part.fx] = policy.refuse(part.fx, Kind.TOO_LARGE, reason)
        if not found:
            return fitted, refusals
        too_large |= found


def _piece(whole: Partition, number: int, piece: splitting.Piece) -> Partition:
    if not piece.reason:
        return whole
    inside = {node for unit in piece.nodes for node in members(unit)}
    nodes = tuple(node for node in whole.nodes if graphs.producer(node) in inside)
    spec = DelegationSpec(whole.spec.backend_id, list(whole.spec.compile_specs))
    tag = f"{whole.tag}_{number}"
    return Partition(tag, spec, nodes, tuple(piece.nodes), whole.tag, piece.reason)


def _candidates(
    program: ExportedProgram, policy: Policy, options: Options, builder: Units, out: meta.Refusals
) -> tuple[list[Partition], dict[fx.Node, Refusal]]:
    """Return the partitions that the acceptable operators form, and the other operators."""
    checker = SupportChecker(policy, options.supports, builder, out)
    partitions: list[Partition] = []
    refusals: dict[fx.Node, Refusal] = {}
    for body in graphs.bodies(program.graph_module):
        verdicts = checker.check(body.graph)
        units = {node: unit for node, unit in verdicts.items() if isinstance(unit, Node)}
        refusals |= {node: each for node, each in verdicts.items() if isinstance(each, Refusal)}
        for node, reason in conversions.stranded(units).items():
            refusals[node] = policy.refuse(node, Kind.NEIGHBOURS, reason)
        taken = {node: unit for node, unit in units.items() if node not in refusals}
        for nodes in grouping.group_graph(body.graph, taken):
            tag = f"etbackend_{len(partitions)}"
            spec = DelegationSpec(options.backend_id, list(options.compile_specs))
            partitions.append(Partition(tag, spec, tuple(nodes), tuple(in_order(nodes, units))))
    return partitions, refusals


def _preludes(program: ExportedProgram, partitions: Sequence[Partition]) -> dict[str, str]:
    """Return the partitions that only make masks and tables, unless all of them do."""
    early, stored = prelude.nodes(program), programs.stored(program)
    total = sum(entry.tensor.nbytes for entry in stored.values())

    def is_prelude(nodes: Sequence[fx.Node]) -> bool:
        read = {arg for node in nodes for arg in node.all_input_nodes}.difference(nodes)
        is_constant = all(arg in stored and not stored[arg].is_state for arg in read)
        if is_constant and sum(stored[arg].tensor.nbytes for arg in read) <= _FEW_WEIGHTS * total:
            return True
        return early.issuperset(nodes)

    tags = [partition.tag for partition in partitions if is_prelude(partition.nodes)]
    reason = "it only prepares a mask or a table, which the host does ahead of the first delegate"
    return dict.fromkeys(tags, reason) if len(tags) < len(partitions) else {}


def _owners(
    program: ExportedProgram, options: Options, partitions: Sequence[Partition]
) -> dict[fx.Node, Owner]:
    return ownership.assign_owners(
        program,
        {node: partition.tag for partition in partitions for node in partition.nodes},
        keep_shared_on_host=options.keep_shared_on_host,
        ownable_state=programs.inputs(program) if options.own_state else (),
    )


def _owned_state(
    program: ExportedProgram, owners: Mapping[fx.Node, Owner]
) -> dict[fx.Node, fx.Node]:
    stored, updates = programs.stored(program), programs.updates(program)
    return {n: updates[e.name] for n, e in stored.items() if e.mutated and owners[n].tag}


def _graph(partition: Partition, views: Views, owned_state: Mapping[fx.Node, fx.Node]) -> Graph:
    inside = set(partition.nodes)
    state = {old: new for old, new in owned_state.items() if new in inside}
    read = dict.fromkeys(arg for node in partition.nodes for arg in node.all_input_nodes)
    outside = [node for node in read if node not in inside and node not in state]
    inputs = [node for node in outside if not views.value(node).is_constant]
    leaving = [node for node in partition.nodes if not inside.issuperset(node.users)]
    outputs = [node for node in leaving if node not in state.values()]
    specs = {spec.key: spec.value for spec in partition.spec.compile_specs}
    return views.graph(partition.units, inputs, outputs, state, specs)


def _objection(partition: Graph, policy: Policy, options: Options) -> str | None:
    is_idle = all(not node.parts and traits.is_idle(node.fx) for node in partition.nodes)
    if not partition.outputs or is_idle:
        return "its partition would change nothing"
    if sum(len(node.operators) for node in partition.nodes) < options.min_nodes:
        return f"its partition would have fewer than min_nodes={options.min_nodes} operators"
    if not _is_real(partition):
        return None
    reason = reason_in(options.keep(partition), f"{policy.name}.keep()")
    return reason and f"its partition was not kept: {reason}"


def _is_real(partition: Graph) -> bool:
    """Nodes that are shown in forms that they have yet to get do not fit together as a graph."""
    return not any(node.assumed or meta.TO_QUANTIZE.is_on(node.fx) for node in partition.nodes)
