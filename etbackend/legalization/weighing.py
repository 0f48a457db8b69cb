"""Weighs rewrites against the host's own kernels, for a target that has to gain by each."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Protocol

from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import costs, graphs, grouping, meta, prelude, programs
from etbackend.legalization.answers import Solution
from etbackend.legalization.calls import Call
from etbackend.target import Target

_DELEGATE = 16  # What it costs to call one, where to launch an operator is 1.
_CUTS_SAVED = 3  # Of an operator's own tensors. Others, such as a residual, cross its cut too.


class Choice(Protocol):
    @property
    def call(self) -> Call: ...
    @property
    def solution(self) -> Solution: ...
    @property
    def covered(self) -> Sequence[fx.Node]: ...


def total_cost(program: ExportedProgram, target: Target) -> float:
    """Return what a program would cost as the target partitions it."""
    outline, operators = target.plan(program), graphs.operators(program.graph_module)
    work = (target.host_cost(n) if n in outline.refusals else target.cost(n) for n in operators)
    return sum(work) + _cuts(outline.partitions, programs.stored(program))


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
