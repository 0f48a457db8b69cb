"""Groups the nodes that a backend takes into partitions, in linear time and without cycles."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from torch import fx

from etbackend._ir import graphs, meta, mutation
from etbackend.backend.graph import Node

T = TypeVar("T", bound=Hashable)


def group(
    order: Sequence[T],
    readers: Callable[[T], Iterable[T]],
    taken: Collection[T],
    leaders: Mapping[T, T],
) -> list[list[T]]:
    """Return the partitions of `taken`, in the order in which they run.

    A node's stage is the largest number of times that a path from it to the outputs passes from
    the backend to the host. A path that leaves a stage never returns to it, so each stage is a
    partition with no cycle. Counting from the outputs runs each node as late as it can, which
    keeps weights and what is derived from them next to their readers.

    Args:
        order: Every node, each after those that it reads.
        leaders: Nodes that move up to the stage of the one node that they read.
    """
    stage: dict[T, int] = {}
    for node in reversed(order):
        inside = node in taken
        steps = (stage[each] + (1 if inside and each not in taken else 0) for each in readers(node))
        stage[node] = max(steps, default=1 if inside else 0)
    groups: dict[int, list[T]] = {}
    for node in order:
        if node in taken:
            stage[node] = stage[leaders.get(node, node)]
            groups.setdefault(stage[node], []).append(node)
    return [groups[number] for number in sorted(groups, reverse=True)]


def group_graph(graph: fx.Graph, operators: Mapping[fx.Node, Node]) -> list[list[fx.Node]]:
    """Group `operators`, each with its unit and the `getitem` nodes that unpack its results."""
    order = list(graph.nodes)
    taken = {node for node in order if graphs.producer(node) in operators}
    leaders = {}
    for node in taken:
        if graphs.is_getitem(node) or _follows_its_producer(node, operators):
            leaders[node] = node.all_input_nodes[0]
    leaders = {node: leader for node, leader in leaders.items() if leader in taken}
    return group(order, _successors(order).__getitem__, taken, leaders)


def _follows_its_producer(node: fx.Node, units: Mapping[fx.Node, Node]) -> bool:
    if node not in units[node].absorbed:
        return node.meta.get(meta.FOLLOWS) == "producer"
    return node > units[node].operators[-1].fx


def _successors(order: Sequence[fx.Node]) -> dict[fx.Node, list[fx.Node]]:
    """Return what must follow each node: its readers, and whatever overwrites what it reads."""
    successors = {node: list(node.users) for node in order}
    for node in order:
        for tensor in mutation.overwritten(node):
            for reader in mutation.readers(tensor):
                if reader < node:
                    successors[reader].append(node)
    return successors
