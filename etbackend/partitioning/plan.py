"""The plan: what goes where and why, as a value. Computing it changes nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING

from executorch.exir.backend.partitioner import DelegationSpec, PartitionResult
from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import ahead, graphs, meta, programs
from etbackend._ir.meta import Kind, Owner, Refusal
from etbackend.backend.base import Backend
from etbackend.backend.declarations import reason_in
from etbackend.backend.graph import Graph, Node
from etbackend.backend.operators import changes_nothing
from etbackend.backend.units import Assume
from etbackend.backend.views import Views, in_order
from etbackend.partitioning import grouping
from etbackend.partitioning.ownership import assign_owners
from etbackend.partitioning.support import Policy, SupportChecker

if TYPE_CHECKING:
    from etbackend.partitioning.partitioner import AutoTagPartitioner

_FEW_WEIGHTS = 0.03  # Of a program's, as in a table of biases by position.


@dataclass(frozen=True)
class Partition:
    tag: str
    spec: DelegationSpec
    nodes: tuple[fx.Node, ...]
    """Its operators, and the `getitem` nodes that unpack their results."""
    units: tuple[Node, ...] = ()
    """Each with the declaration that took it. Empty if another partitioner chose the nodes."""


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


def make_plan(program: ExportedProgram, policy: Policy, options: "AutoTagPartitioner") -> Plan:
    stored, updates = programs.stored(program), programs.updates(program)
    # A check may count on a constant that the grouping then leaves with the host. Such a tensor
    # becomes an ordinary input, and everything is decided again.
    passed_in: dict[fx.Node, Owner] = {}
    while True:
        views = Views({node: entry for node, entry in stored.items() if node not in passed_in})
        candidates, refusals = _candidates(program, policy, options, views)
        owners = _owners(program, options, candidates) | passed_in
        kept_back = {n: o for n, o in owners.items() if o.reason and not stored[n].is_state}
        if kept_back.keys() == passed_in.keys():
            break
        passed_in = kept_back

    state = {n: updates[e.name] for n, e in stored.items() if e.mutated and owners[n].tag}
    preludes = _preludes(program, candidates) if policy.legalize else {}
    partitions = []
    for candidate in candidates:
        graph = _graph(candidate, views, state)
        if reason := preludes.get(candidate.tag) or _objection(graph, policy, options):
            operators = filter(graphs.is_operator, candidate.nodes)
            refusals |= {node: policy.refuse(node, Kind.COMPANY, reason) for node in operators}
        else:
            partitions.append(candidate)
    owners = _owners(program, options, partitions) | passed_in
    frozen = MappingProxyType(owners), MappingProxyType(refusals)
    return Plan(program, policy.name, policy.backend, tuple(partitions), *frozen)


def plan_from_tags(
    result: PartitionResult, partitioner: str, *, keep_shared_on_host: bool = False
) -> Plan:
    """Return a plan with the operators that another partitioner tagged, and etbackend's owners."""
    program, specs = result.tagged_exported_program, result.partition_tags
    members: dict[str, list[fx.Node]] = {tag: [] for tag in specs}
    tags, claimed, refusals = {}, set(), {}
    for node in graphs.host_nodes(program.graph_module):
        tag = node.meta.get(meta.TAG, "")
        if tag in specs and node.op == "call_function":
            members[tag].append(node)
            tags[node] = tag
        elif tag in specs:
            claimed.add(node)  # Only where it tags state do we know that its backend keeps it.
        elif graphs.is_operator(node) and not meta.refusals(node):
            reason, op = f"{partitioner} did not take it", graphs.op_name(node)
            refusals[node] = Refusal(partitioner, Kind.UNTAGGED, reason, op, node.name)
    partitions = tuple(Partition(tag, specs[tag], tuple(nodes)) for tag, nodes in members.items())
    owners = assign_owners(
        program, tags, keep_shared_on_host=keep_shared_on_host, ownable_state=claimed
    )
    frozen = MappingProxyType(owners), MappingProxyType(refusals)
    return Plan(program, partitioner, None, partitions, *frozen)


def _candidates(
    program: ExportedProgram, policy: Policy, options: "AutoTagPartitioner", views: Views
) -> tuple[list[Partition], dict[fx.Node, Refusal]]:
    """Return the partitions that the acceptable operators form, and the other operators."""
    checker = SupportChecker(policy, options.supports, views)
    partitions: list[Partition] = []
    refusals: dict[fx.Node, Refusal] = {}
    for body in graphs.bodies(program.graph_module):
        verdicts = checker.check(body.graph)
        units = {node: unit for node, unit in verdicts.items() if isinstance(unit, Node)}
        refusals |= {node: no for node, no in verdicts.items() if isinstance(no, Refusal)}
        for node, reason in grouping.stranded(units).items():
            refusals[node] = policy.refuse(node, Kind.COMPANY, reason)
        taken = {node: unit for node, unit in units.items() if node not in refusals}
        for nodes in grouping.group_graph(body.graph, taken):
            tag = f"etbackend_{len(partitions)}"
            spec = DelegationSpec(options.backend_id, list(options.compile_specs))
            partitions.append(Partition(tag, spec, tuple(nodes), tuple(in_order(nodes, units))))
    return partitions, refusals


def _preludes(program: ExportedProgram, partitions: Sequence[Partition]) -> dict[str, str]:
    """Return the partitions that only make masks and tables, unless all of them do."""
    early, stored = ahead.nodes(program), programs.stored(program)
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
    program: ExportedProgram, options: "AutoTagPartitioner", partitions: Sequence[Partition]
) -> dict[fx.Node, Owner]:
    return assign_owners(
        program,
        {node: partition.tag for partition in partitions for node in partition.nodes},
        keep_shared_on_host=options.keep_shared_on_host,
        ownable_state=programs.inputs(program) if options.own_state else (),
    )


def _graph(partition: Partition, views: Views, owned_state: Mapping[fx.Node, fx.Node]) -> Graph:
    members = set(partition.nodes)
    state = {old: new for old, new in owned_state.items() if new in members}
    read = dict.fromkeys(arg for node in partition.nodes for arg in node.all_input_nodes)
    outside = [node for node in read if node not in members and node not in state]
    inputs = [node for node in outside if not views.value(node).is_constant]
    leaving = [node for node in partition.nodes if not members.issuperset(node.users)]
    outputs = [node for node in leaving if node not in state.values()]
    specs = {spec.key: spec.value for spec in partition.spec.compile_specs}
    return views.graph(partition.units, inputs, outputs, state, specs)


def _objection(partition: Graph, policy: Policy, options: "AutoTagPartitioner") -> str | None:
    if not partition.outputs or all(map(changes_nothing, partition.nodes)):
        return "its partition would change nothing"
    if sum(len(node.operators) for node in partition.nodes) < options.min_nodes:
        return f"its partition would have fewer than min_nodes={options.min_nodes} operators"
    is_to_be_moved = policy.layout and policy.assume is not Assume.NOTHING
    if is_to_be_moved or any(meta.is_to_be_quantized(node.fx) for node in partition.nodes):
        return None  # Its nodes are shown as they will be, and do not yet fit together as a graph.
    reason = reason_in(options.keep(partition), f"{policy.name}.keep()")
    return reason and f"its partition was not kept: {reason}"
