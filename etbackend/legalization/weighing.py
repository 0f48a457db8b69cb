"""Weighs rewrites against the host's own kernels, for a target that has to gain by them.

A cut is dear for an accelerator. For a delegate on the host's own cores it is almost free with one
thread, while with several it stops all but one. So there a result has to gain at both prices.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import costs, graphs, grouping, meta, prelude, programs
from etbackend.legalization.answers import Choice
from etbackend.target import Target

_OPERATOR_BYTES, _DELEGATE_BYTES = 110, 500  # In a file. An operator on the host takes twice that.
# What the correction of its kernel adds to that.
_CORRECTION_BYTES = {"native_group_norm": 2000, "_native_batch_norm_legit": 1000}
_SLACK, _SLACK_BYTES = 0.005, 2048  # By which a file may still be larger, whichever is more.
_CUTS_SAVED = 3  # Times its own tensors. Others cross an operator's cut too, such as a residual.


class Cut(NamedTuple):
    """The price of a delegate, where to launch an operator is 1."""

    call: float
    copies: float
    """Of each tensor that it is given or returns."""
    goal: float
    """The share of its former cost that a method has to get below, to be worth an edit."""

    def of(self, calls: int, crossing: Collection[fx.Node]) -> float:
        return self.call * calls + self.copies * math.fsum(map(costs.copying, crossing))

    def of_all(self, partitions: Sequence[Sequence[fx.Node]], stored: Collection[fx.Node]) -> float:
        crossing: list[fx.Node] = []
        for inside in map(set, partitions):
            read = {arg for node in inside for arg in node.all_input_nodes if arg not in stored}
            crossing += read - inside
            crossing += [node for node in inside if not inside.issuperset(node.users)]
        return self.of(len(partitions), crossing)


DEAR = Cut(call=50, copies=2, goal=1)
CHEAP = Cut(call=3, copies=0, goal=0.97)  # The estimates are no finer than that.


def prices(target: Target) -> tuple[Cut, ...]:
    """The dear one is tried first, since it gives fewer delegates."""
    return (DEAR, CHEAP) if target.shares_the_hosts_cores() else (DEAR,)


class Account(NamedTuple):
    """What a program would cost, as its target partitions it."""

    times: Mapping[Cut, float]
    size: int
    """An estimate of its bytes in a file, where each delegate has its own copy of a tensor."""
    host_operators: int

    @classmethod
    def of(cls, program: ExportedProgram, target: Target) -> "Account":
        (partitions, refusals, _), stored = target.plan(program), programs.stored(program)
        operators = graphs.operators(program.graph_module)
        size = _DELEGATE_BYTES * len(partitions) + _OPERATOR_BYTES * (
            len(operators) + len(refusals)
        )
        size += sum(_CORRECTION_BYTES.get(graphs.family(node), 0) for node in refusals)
        for nodes in (*partitions, refusals):
            read = {arg for node in nodes for arg in node.all_input_nodes if arg in stored}
            size += sum(stored[arg].tensor.nbytes for arg in read)
        work = _work(operators, target, refusals)
        times = {cut: work + cut.of_all(partitions, stored) for cut in prices(target)}
        return cls(times, size, len(refusals))


def is_a_gain(before: Sequence[Account], after: Sequence[Account]) -> bool:
    """Whether some method of a file is faster, none is slower, and the file is no larger."""
    faster, slower = [], []
    for old, new in zip(before, after, strict=True):
        faster.append(all(new.times[cut] < cut.goal * old.times[cut] for cut in old.times))
        slower.append(any(new.times[cut] > old.times[cut] for cut in old.times))
    was, now = (sum(account.size for account in each) for each in (before, after))
    return any(faster) and not any(slower) and now <= was + max(_SLACK_BYTES, _SLACK * was)


def room_for_tables(accounts: Sequence[Account]) -> int:
    """New tables may take the place that the host's operators have in the file."""
    return max(prelude.SMALL, _OPERATOR_BYTES * sum(each.host_operators for each in accounts))


class Scales:
    """Weighs the rewrites of one program, at one price for a cut."""

    def __init__(
        self, program: ExportedProgram, target: Target, refusals: meta.Refusals, cut: Cut
    ) -> None:
        self._module, self._stored = program.graph_module, programs.stored(program)
        self._target, self._refusals, self._cut = target, refusals, cut
        self._accepted = set(graphs.operators(self._module)) - refusals.keys()
        self._in_or_after_a_delegate = self._accepted - prelude.nodes(program)
        for node in graphs.host_nodes(self._module):
            if not self._in_or_after_a_delegate.isdisjoint(node.all_input_nodes):
                self._in_or_after_a_delegate.add(node)

    def worth(self, nodes: Collection[fx.Node]) -> float:
        """Return the most that could be saved if these were free. The search stops there."""
        cutting = [n for n in nodes if n in self._refusals and n in self._in_or_after_a_delegate]
        crossing = {each for node in cutting for each in (node, *node.all_input_nodes)}
        cut = self._cut.of(1, crossing) if cutting else 0
        return _work(nodes, self._target, self._refusals) + _CUTS_SAVED * cut

    def unprofitable(self, chosen: Mapping[fx.Node, Choice]) -> list[fx.Node]:
        """Return the nodes whose rewrites cost more than the work and the cuts that they save.

        Equal calls stand or fall together. Several kinds may close a gap between delegates only
        together, so it starts from all, and drops one kind at a time while that gains.
        """
        covered, extra = (
            defaultdict[Hashable, set[fx.Node]](set),
            defaultdict[Hashable, float](float),
        )
        for node, choice in chosen.items():
            nodes = {node, *choice.covered}
            covered[choice.call.key] |= nodes
            extra[choice.call.key] += choice.solution.cost - _work(
                nodes, self._target, self._refusals
            )

        def cost(kinds: Collection[Hashable]) -> float:
            partitions = self._grouped(self._accepted.union(*(covered[kind] for kind in kinds)))
            return sum(extra[kind] for kind in kinds) + self._cut.of_all(partitions, self._stored)

        def pruned(kinds: list[Hashable]) -> tuple[float, list[Hashable]]:
            least = cost(kinds)
            for kind in sorted(kinds, key=extra.__getitem__, reverse=True):
                fewer = [each for each in kinds if each != kind]
                if (without := cost(fewer)) <= least:
                    least, kinds = without, fewer
            return least, kinds

        starts = list(extra), [kind for kind in extra if extra[kind] < 0]
        _, best = min(map(pruned, starts), key=lambda found: found[0])
        return [node for node, choice in chosen.items() if choice.call.key not in best]

    def _grouped(self, operators: Collection[fx.Node]) -> list[list[fx.Node]]:
        partitions = []
        for body in graphs.bodies(self._module):
            order = list(body.graph.nodes)
            taken = {node for node in order if graphs.producer(node) in operators}
            partitions += grouping.group(order, lambda node: node.users, taken, {})
        return partitions


def _work(operators: Collection[fx.Node], target: Target, refusals: meta.Refusals) -> float:
    """The sum is exact, so that the order of a set does not matter."""
    return math.fsum(target.host_cost(n) if n in refusals else target.cost(n) for n in operators)
