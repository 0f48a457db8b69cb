"""Finds the rewrites that have made a plan worse, so that the next attempt can leave them out."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import networkx
import torch
from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import costs, graphs, meta, prelude, programs
from etbackend.legalization.writing import Written
from etbackend.target import Outline, Target

Reasons = dict[Written, str]
_BURDEN = "a rewrite would add more to the host than it took"
_WIDER_CUT = "a rewrite would send more bytes across a cut"


def parts_left_on_the_host(rewrites: Iterable[Written], refusals: meta.Refusals) -> Reasons:
    """`keep`, `min_nodes` and checks that go by the place see only the real graph."""
    return {
        rewrite: f"a rewrite is refused, since {refusal.reason}"
        for rewrite in rewrites
        for part in rewrite.parts
        if (refusal := refusals.get(part)) and part not in rewrite.on_host
    }


class _Region(NamedTuple):
    """The nodes of some rewrites, and what is around the delegated ones."""

    parts: set[fx.Node]
    delegated: set[fx.Node]
    inputs: set[fx.Node]
    readers: set[fx.Node]


class Regrets:
    """Judges the rewrites of a program by its plan."""

    def __init__(
        self, program: ExportedProgram, target: Target, rewrites: Sequence[Written], plan: Outline
    ) -> None:
        self._stored, self._prelude = programs.stored(program), prelude.nodes(program)
        self._target, self._rewrites, self._plan = target, rewrites, plan
        self._delegated = {node for partition in plan.partitions for node in partition}
        self._rewrite_of = {part: rewrite for rewrite in rewrites for part in rewrite.parts}

    def find(self) -> Reasons:
        """Return the rewrites to give up, each with the reason. The plainest faults come first."""
        refused = parts_left_on_the_host(self._rewrites, self._plan.refusals)
        if self._target.rewriting.is_weighed:  # `weighing` has seen to the rest.
            return refused
        return refused or self._losses_at_edges() or self._light_delegates()

    def _losses_at_edges(self) -> Reasons:
        """At a delegate's edge, a rewrite can cost the host more than it takes from it."""
        found: Reasons = {}
        for rewrites in self._sharing_casts():
            region = self._region(rewrites)
            if not region.delegated or self._is_inside_a_delegate(region):
                continue
            if self._burdens_the_host(region, len(rewrites)):
                found |= dict.fromkeys(rewrites, _BURDEN)
            elif self._widens_a_cut(region) and not self._is_heavy(region.delegated):
                found |= dict.fromkeys(rewrites, _WIDER_CUT)
        return found

    def _sharing_casts(self) -> Iterable[set[Written]]:
        """Group the rewrites that pass int32 to each other, since they stand or fall together."""
        groups = networkx.utils.UnionFind(self._rewrites)
        for part, rewrite in self._rewrite_of.items():
            for arg in part.all_input_nodes:
                is_int32 = getattr(arg.meta.get("val"), "dtype", None) == torch.int32
                if is_int32 and arg in self._rewrite_of:
                    groups.union(rewrite, self._rewrite_of[arg])
        return groups.to_sets()

    def _region(self, rewrites: Iterable[Written]) -> _Region:
        parts = {part for rewrite in rewrites for part in rewrite.parts}
        delegated = parts & self._delegated
        operands = {arg for part in delegated for arg in part.all_input_nodes} - self._stored.keys()
        inputs = {arg for arg in operands if graphs.producer(arg) not in delegated}
        readers = {user for part in delegated for user in _readers(part)} - parts
        return _Region(parts, delegated, inputs, readers)

    def _reads_from_the_chip(self, region: _Region) -> bool:
        return bool((region.inputs & self._delegated) - self._prelude)

    def _is_inside_a_delegate(self, region: _Region) -> bool:
        return self._reads_from_the_chip(region) and bool(region.readers & self._delegated)

    def _burdens_the_host(self, region: _Region, replaced: int) -> bool:
        """Whether the host has more operators than before, and no fewer weights."""
        on_host = [n for n in region.parts - region.delegated if n.target is not graphs.VIEW]
        operands = {arg for part in region.delegated for arg in part.all_input_nodes}
        weights = (operands & self._stored.keys()) - self._prelude
        return len(on_host) > replaced and not weights

    def _widens_a_cut(self, region: _Region) -> bool:
        """Whether it ends a delegate and makes its tensors larger, or begins one and smaller."""
        results = [n for n in region.delegated if not region.parts.issuperset(_readers(n))]
        growth = sum(map(costs.nbytes, results)) - sum(map(costs.nbytes, region.inputs))
        if growth > 0:
            return self._reads_from_the_chip(region) and all(map(self._is_on_host, region.readers))
        others = {user for node in region.inputs for user in node.users} - region.parts
        is_first = all(map(self._is_on_host, region.inputs)) and not others & self._delegated
        return growth < 0 and is_first

    def _light_delegates(self) -> Reasons:
        """A delegate that only light rewrites call for costs more than it saves."""
        by_graph = defaultdict(list)
        for partition in self._plan.partitions:
            by_graph[partition[0].graph].append(partition)
        needless: list[list[fx.Node]] = []
        for graph, partitions in by_graph.items():
            cores = self._cores(graph, partitions)
            light = [core for core in cores if self._is_light_and_rewritten(core)]
            if len(light) == len(cores) and (len(light) > 1 or not self._cuts_the_host(light[0])):
                light.remove(max(light, key=lambda core: sum(map(self._target.cost, core))))
            needless += light
        reason = "a rewrite would add a delegate for too little work"
        return {self._rewrite_of[node]: reason for core in needless for node in core}

    def _cores(
        self, graph: fx.Graph, partitions: Sequence[Sequence[fx.Node]]
    ) -> list[list[fx.Node]]:
        """Return the operators of each partition that no earlier one could have run."""
        earliest: dict[fx.Node, int] = {}  # The number of a partition.
        for node in graph.nodes:
            earliest[node] = 0
            for arg in node.all_input_nodes:
                leaves_the_chip = arg in self._delegated and node not in self._delegated
                earliest[node] = max(earliest[node], earliest[arg] + (1 if leaves_the_chip else 0))
        return [
            [node for node in partition if graphs.is_operator(node) and earliest[node] == number]
            for number, partition in enumerate(partitions)
        ]

    def _is_light_and_rewritten(self, nodes: Collection[fx.Node]) -> bool:
        return all(node in self._rewrite_of for node in nodes) and not self._is_heavy(nodes)

    def _cuts_the_host(self, nodes: Sequence[fx.Node]) -> bool:
        """Whether the host works both before and after these."""
        read = (arg for node in nodes for arg in node.all_input_nodes if arg not in self._prelude)
        readers = (user for node in nodes for user in _readers(node))
        return any(map(self._is_on_host, read)) and any(map(self._is_on_host, readers))

    def _is_on_host(self, node: fx.Node) -> bool:
        """Whether it is an operator of the model's that the host runs. A view is free."""
        node = graphs.producer(node)
        is_the_models = node not in self._rewrite_of
        return node in self._plan.refusals and is_the_models and node.target is not graphs.VIEW

    def _is_heavy(self, nodes: Iterable[fx.Node]) -> bool:
        return any(costs.is_heavy(node, self._stored) for node in nodes)


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for result in graphs.tensor_results(node) for user in result.users]
