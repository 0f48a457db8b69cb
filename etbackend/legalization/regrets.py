"""Finds the rewrites that have made a plan worse, so that the next attempt can leave them out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import ahead, graphs, programs
from etbackend.legalization import conversions, costs
from etbackend.legalization.target import Partitions, Refusals
from etbackend.legalization.writing import Written

Regrets = Iterator[tuple[Written, str]]


class Outcome:
    """A rewritten program and its plan."""

    def __init__(
        self,
        program: ExportedProgram,
        rewrites: Sequence[Written],
        partitions: Partitions,
        refusals: Refusals,
    ) -> None:
        self._stored, self._ahead = programs.stored(program), ahead.nodes(program)
        self._partitions, self._refusals = partitions, refusals
        self._delegated = {node for partition in partitions for node in partition}
        self._rewrites = rewrites
        self._owner = {part: rewrite for rewrite in rewrites for part in rewrite.parts}

    def regrets(self) -> Mapping[Written, str]:
        """Return the rewrites to give up, each with the reason. The plainest faults come first."""
        for find in (self._left_on_host, self._not_worth_it, self._needless_delegates):
            if found := dict(find()):
                return found
        return {}

    def _left_on_host(self) -> Regrets:
        """`keep`, `min_nodes` and checks that go by the place see only the real graph."""
        for part, rewrite in self._owner.items():
            if part in self._refusals and part not in rewrite.on_host:
                yield rewrite, f"a rewrite is refused, since {self._refusals[part].reason}"

    def _not_worth_it(self) -> Regrets:
        """At a delegate's edge, a rewrite can cost the host more than it takes from it."""
        for rewrites in self._in_one_form():
            if reason := self._loss_at_the_edge(rewrites):
                yield from ((rewrite, reason) for rewrite in rewrites)

    def _loss_at_the_edge(self, rewrites: Sequence[Written]) -> str | None:
        parts = {part for rewrite in rewrites for part in rewrite.parts}
        inside = parts & self._delegated
        operands = {arg for part in inside for arg in part.all_input_nodes}
        read = {a for a in operands if a not in self._stored and graphs.producer(a) not in inside}
        readers = {user for part in inside for user in _readers(part)} - parts
        from_chip = (read & self._delegated) - self._ahead
        if not inside or (from_chip and readers & self._delegated):
            return None  # It is on no delegate's edge.
        chores = [part for part in parts - inside if not conversions.is_view(part)]
        if len(chores) > len(rewrites) and not any(map(self._holds_weights, inside)):
            return "a rewrite would add more to the host than it took"
        made = sum(costs.nbytes(part) for part in inside if not parts.issuperset(_readers(part)))
        taken = sum(map(costs.nbytes, read))
        is_last = from_chip and all(map(self._is_on_host, readers))
        is_first = all(
            self._is_on_host(a) and set(a.users) & self._delegated <= parts for a in read
        )
        if ((is_last and made > taken) or (is_first and taken > made)) and not self._is_heavy(
            inside
        ):
            return "a rewrite would send more bytes across a cut"
        return None

    def _in_one_form(self) -> list[list[Written]]:
        """Group the rewrites that pass int32 to each other, since they share their conversions."""
        group = {rewrite: [rewrite] for rewrite in self._rewrites}
        for part, rewrite in self._owner.items():
            for arg in part.all_input_nodes:
                other = self._owner.get(arg)
                is_narrow = getattr(arg.meta.get("val"), "dtype", None) == torch.int32
                if other and is_narrow and group[other] is not group[rewrite]:
                    small, large = sorted((group[other], group[rewrite]), key=len)
                    large += small
                    group |= dict.fromkeys(small, large)
        return list({id(members): members for members in group.values()}.values())

    def _needless_delegates(self) -> Regrets:
        """A delegate that only light rewrites call for costs more than it saves."""
        by_graph = defaultdict(list)
        for partition in self._partitions:
            by_graph[partition[0].graph].append(partition)
        for graph, partitions in by_graph.items():
            earliest: dict[fx.Node, int] = {}
            for node in graph.nodes:
                leaves = node not in self._delegated
                steps = (
                    earliest[a] + (leaves and a in self._delegated) for a in node.all_input_nodes
                )
                earliest[node] = max(steps, default=0)
            # A partition has each node as late as it can run. The others could join an earlier one.
            bound = [
                [node for node in partition if graphs.is_operator(node) and earliest[node] == place]
                for place, partition in enumerate(partitions)
            ]
            light = [b for b in bound if self._owner.keys() >= set(b) and not self._is_heavy(b)]
            if len(light) == len(bound) and (len(light) > 1 or not self._is_enclosed(light[0])):
                light.remove(max(light, key=lambda nodes: sum(map(costs.price, nodes))))
            for node in (node for nodes in light for node in nodes):
                yield self._owner[node], "a rewrite would add a delegate for too little work"

    def _is_enclosed(self, nodes: Sequence[fx.Node]) -> bool:
        """Whether the host works both before and after these."""
        read = (arg for node in nodes for arg in node.all_input_nodes if arg not in self._ahead)
        readers = (user for node in nodes for user in _readers(node))
        return any(map(self._is_on_host, read)) and any(map(self._is_on_host, readers))

    def _is_on_host(self, node: fx.Node) -> bool:
        """Whether it is an operator of the model's that the host runs. A view is free."""
        node = graphs.producer(node)
        return node in self._refusals and node not in self._owner and not conversions.is_view(node)

    def _holds_weights(self, node: fx.Node) -> bool:
        return any(a in self._stored and a not in self._ahead for a in node.all_input_nodes)

    def _is_heavy(self, nodes: Sequence[fx.Node] | set[fx.Node]) -> bool:
        return any(costs.is_heavy(node, self._stored) for node in nodes)


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for result in graphs.tensor_results(node) for user in result.users]
