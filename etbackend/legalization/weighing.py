"""Weighs rewrites against the host's own kernels, for a target that has to gain by each."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import costs, graphs, grouping, meta, prelude, programs
from etbackend.legalization.answers import Solution
from etbackend.legalization.calls import Call
from etbackend.target import Target

_DELEGATE = 16  # What it costs to call one, where to launch an operator is 1.
_BYTES = 128  # The least that an operator of the host's takes up in a file, with its results.
_CUTS_SAVED = 3  # Of an operator's own tensors. Others, such as a residual, cross its cut too.


class Choice(Protocol):
    @property
    def call(self) -> Call: ...
    @property
    def solution(self) -> Solution: ...
    @property
    def covered(self) -> Sequence[fx.Node]: ...


class Account(NamedTuple):
    """What a program would cost, as its target partitions it."""

    time: float
    tensor_bytes: int
    """Of the stored tensors, each once for the host and once for each delegate that reads it."""
    host_bytes: int
    """About what the host's operators take up in the file. New tables may take their place."""

    @classmethod
    def of(cls, program: ExportedProgram, target: Target) -> "Account":
        (partitions, refusals, _), stored = target.plan(program), programs.stored(program)
        operators = graphs.operators(program.graph_module)
        work = sum(target.host_cost(n) if n in refusals else target.cost(n) for n in operators)
        size = 0
        for nodes in (*partitions, refusals):
            read = {arg for node in nodes for arg in node.all_input_nodes if arg in stored}
            size += sum(stored[arg].tensor.nbytes for arg in read)
        return cls(work + _cuts(partitions, stored), size, _BYTES * len(refusals))


def is_a_gain(before: Sequence[Account], after: Sequence[Account]) -> bool:
    """Whether some method of a file is faster, none is slower, and the file is no larger."""
    ratios = [new.time / old.time for old, new in zip(before, after, strict=True) if old.time]
    growth = sum(each.tensor_bytes for each in after) - sum(each.tensor_bytes for each in before)
    room = max(prelude.SMALL, sum(each.host_bytes for each in before))
    return max(ratios, default=1) <= 1 and min(ratios, default=1) < 0.999 and growth <= room


def worth(
    program: ExportedProgram, target: Target, refusals: meta.Refusals
) -> dict[fx.Node, float]:
    """Return the most that could be saved if each operator were free. The search stops there."""
    found, behind_a_delegate, early = {}, set(), prelude.nodes(program)
    for node in graphs.host_nodes(program.graph_module):
        is_behind = not behind_a_delegate.isdisjoint(node.all_input_nodes)
        is_taken = graphs.is_operator(node) and node not in refusals
        if is_behind or (is_taken and node not in early):
            behind_a_delegate.add(node)
        if is_taken:
            found[node] = target.cost(node)
        elif node in refusals:
            cut = _DELEGATE + sum(map(costs.copying, (node, *node.all_input_nodes)))
            found[node] = target.host_cost(node) + (_CUTS_SAVED * cut if is_behind else 0)
    return found


def unprofitable(
    program: ExportedProgram,
    target: Target,
    refusals: meta.Refusals,
    chosen: Mapping[fx.Node, Choice],
) -> list[fx.Node]:
    """Return the nodes whose rewrites cost more than the host's work and the cuts that they save.

    Equal calls stand or fall together. Several may close one gap between delegates only together,
    so it starts from all of them, and drops one kind at a time while that gains.
    """
    kinds, extra = defaultdict[Hashable, list[fx.Node]](list), defaultdict[Hashable, float](float)
    for node, choice in chosen.items():
        kinds[choice.call.key].append(node)
        now = (
            target.host_cost(n) if n in refusals else target.cost(n) for n in _covered(node, choice)
        )
        extra[choice.call.key] += choice.solution.cost - sum(now)
    stored, module = programs.stored(program), program.graph_module
    accepted = set(graphs.operators(module)) - refusals.keys()

    def cost(kept: Collection[Hashable]) -> float:
        taken = accepted.union(*(_covered(n, chosen[n]) for kind in kept for n in kinds[kind]))
        return sum(extra[kind] for kind in kept) + _cuts(_grouped(module, taken), stored)

    def pruned(kept: list[Hashable]) -> tuple[float, list[Hashable]]:
        least = cost(kept)
        for kind in sorted(kept, key=extra.__getitem__, reverse=True):
            if (without := cost(fewer := [each for each in kept if each != kind])) <= least:
                least, kept = without, fewer
        return least, kept

    starts = [list(kinds), [kind for kind in kinds if extra[kind] < 0]]
    _, best = min(map(pruned, starts), key=lambda found: found[0])
    return [node for kind, nodes in kinds.items() if kind not in best for node in nodes]


def _covered(node: fx.Node, choice: Choice) -> set[fx.Node]:
    return {node, *choice.covered}


def _grouped(module: fx.GraphModule, operators: Collection[fx.Node]) -> list[list[fx.Node]]:
    partitions = []
    for body in graphs.bodies(module):
        order = list(body.graph.nodes)
        taken = {node for node in order if graphs.producer(node) in operators}
        partitions += grouping.group(order, lambda node: node.users, taken, {})
    return partitions


def _cuts(partitions: Sequence[Sequence[fx.Node]], stored: Collection[fx.Node]) -> float:
    """Each delegate costs a call, and a copy of what it is given and what it returns."""
    crossing = []
    for inside in map(set, partitions):
        read = {arg for node in inside for arg in node.all_input_nodes if arg not in stored}
        crossing += [
            *read - inside,
            *(node for node in inside if not inside.issuperset(node.users)),
        ]
    return _DELEGATE * len(partitions) + sum(map(costs.copying, crossing))
