"""Anybody's partitioner as a target."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, Self

from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch import fx
from torch.export import ExportedProgram

from etbackend._compat import OpOverload, exir
from etbackend._ir import graphs, meta, programs, quantization, traits
from etbackend._ir.meta import Kind, Refusal
from etbackend.backend.operators import can_stay_whole, overload
from etbackend.backend.views import Views
from etbackend.forms.form import Form
from etbackend.host import speed
from etbackend.probing.black_box import BlackBox
from etbackend.probing.oracle import Oracle
from etbackend.probing.probes import Question
from etbackend.target import KeptTarget, Outline, Rewriting

_ON_THE_HOSTS_CORES = {"XnnpackBackend"}  # Any other backend is taken to be an accelerator.
_ACCELERATION = 4  # How much faster such a one is than XNNPACK would be, at the least.


class ProbedTarget(KeptTarget):
    """It knows only which nodes the partitioner tags, in a whole program and in probes.

    Args:
        whole: The operators that the partitioner wants undecomposed.
        is_on: Whether to rewrite for it.
        compiles: Whether a probe also has to compile.
    """

    def __init__(
        self, partitioner: Partitioner, whole: Collection[OpOverload], is_on: bool, compiles: bool
    ) -> None:
        self.name, self._box = type(partitioner).__name__, BlackBox(partitioner)
        self.rewriting = Rewriting(is_on, whole=frozenset(map(str, whole)), is_weighed=True)
        self._oracle = Oracle(self._box, compiles)
        self._tags: dict[str, list[str | None]] = {}
        self._turn = 0

    def note(self, result: PartitionResult) -> None:
        """Hear what the partitioner did in the end, and leave itself on the graph for `explain`."""
        self._tags.clear()
        module = result.tagged_exported_program.graph_module
        module.meta[meta.PROBED] = (*module.meta.get(meta.PROBED, ()), self)
        self._turn = len(module.meta[meta.PROBED])
        for node in graphs.operators(module):
            if node.meta.get(meta.TAG) in result.partition_tags:
                node.meta[meta.TURN] = self._turn

    def has_made(self, delegate: Any) -> bool:
        nodes = delegate.original_module.graph.nodes
        return any(node.meta.get(meta.TURN) == self._turn for node in nodes)

    def with_rewriting(self) -> Self:
        result = object.__new__(type(self))
        vars(result).update(vars(self))
        result.rewriting = replace(self.rewriting, is_enabled=True)
        return result

    def foresee(self, graphs_with_views: Iterable[tuple[fx.Graph, Views]]) -> None:
        self._oracle.taken(q for each in graphs_with_views for q in self._questions(*each))

    def judge(
        self, graph: fx.Graph, views: Views, preferred: Form | None = None
    ) -> dict[fx.Node, Refusal]:
        taken = self._oracle.taken(self._questions(graph, views))
        refused = [node for node in graph.nodes if graphs.is_operator(node) and node not in taken]
        return {node: self._refusal(node, Kind.AUTHOR) for node in refused}

    def plan(self, program: ExportedProgram, is_final: bool = False) -> Outline:
        nodes = list(graphs.host_nodes(program.graph_module))
        key = repr([(node.name, node.target, node.args, node.kwargs) for node in nodes])
        if key not in self._tags:
            self._tags[key] = self._box.tags(programs.copy_program(program)) or [None] * len(nodes)
        if not self._box.backends:
            self._oracle.company(program.graph)  # Its probes show which backend this is.
        partitions, refusals = defaultdict(list), {}
        for node, tag in zip(nodes, self._tags[key], strict=True):
            if tag is not None and node.op == "call_function":
                partitions[tag].append(node)
            elif graphs.is_operator(node):
                refusals[node] = self._refusal(node, _kind(node))
        return Outline(list(partitions.values()), refusals)

    def refusals(self, program: ExportedProgram) -> dict[fx.Node, Refusal]:
        """Leave out what it would take in better company, as a lone view or a small partition."""
        refusals, stored = self.plan(program).refusals, programs.stored(program)
        calls = (node for node, refusal in refusals.items() if refusal.kind == Kind.AUTHOR)
        taken = self._oracle.taken(Question(node, stored.__contains__) for node in calls)
        return {node: refusal for node, refusal in refusals.items() if node not in taken}

    def cost(self, node: fx.Node) -> float:
        return speed.in_a_delegate(node)

    def host_cost(self, node: fx.Node) -> float:
        return speed.on_the_host(node) * (1 if self.shares_the_hosts_cores() else _ACCELERATION)

    def shares_the_hosts_cores(self) -> bool:
        return not self._box.backends.isdisjoint(_ON_THE_HOSTS_CORES)

    def declares(self, op: str) -> bool:
        return op.startswith(("aten.", "dim_order_ops.")) and self._may_be_shown(overload(op))

    def _questions(self, graph: fx.Graph, views: Views) -> list[Question]:
        operators = filter(graphs.is_operator, graph.nodes)
        shown = (node for node in operators if self._may_be_shown(exir.unwrap(node.target)))
        return [Question(node, lambda operand: views.value(operand).is_constant) for node in shown]

    def _may_be_shown(self, op: Any) -> bool:
        """What `to_edge` decomposes may get past a partitioner, and surprise its compiler."""
        is_left_by_to_edge = str(op) in self.rewriting.whole or str(op).endswith("_copy.default")
        return is_left_by_to_edge or not can_stay_whole(op)

    def _refusal(self, node: fx.Node, kind: Kind) -> Refusal:
        return Refusal(
            self.name, kind, f"{self.name} did not take it", graphs.op_name(node), node.name
        )


def _kind(node: fx.Node) -> Kind:
    if traits.obstacle(node):
        return Kind.HOST_ONLY
    return Kind.BOUNDARY if quantization.is_conversion(node) else Kind.AUTHOR
