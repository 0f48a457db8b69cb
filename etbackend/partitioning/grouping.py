"""Groups the nodes that a backend takes into partitions, in linear time and without cycles."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from torch import fx

from etbackend._ir import graphs, meta, mutation, quantization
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
        steps = (stage[reader] + (inside and reader not in taken) for reader in readers(node))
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


def stranded(taken: Mapping[fx.Node, Node]) -> dict[fx.Node, str]:
    """Return the nodes around integers that go to the host because their neighbour is there."""
    left: dict[fx.Node, str] = {}

    def on_host(node: fx.Node) -> bool:
        node = graphs.producer(node)
        return node.op == "call_function" and (node not in taken or node in left)

    alone = [node for node, unit in taken.items() if not unit.parts and not unit.absorbed]
    for node in filter(quantization.is_intx_lookup, alone):
        if on_host(node.all_input_nodes[0]):
            left[node] = "its table is in integers, and the host dequantizes only the rows it needs"
    followers = [node for node in alone if meta.FOLLOWS in node.meta]
    for node in followers:
        if node.meta[meta.FOLLOWS] == "producer" and on_host(node.all_input_nodes[0]):
            left[node] = "a quantize stays with its producer, which is not delegated here"
    for node in reversed(followers):
        if node.meta[meta.FOLLOWS] == "reader" and all(map(on_host, node.users)):
            left[node] = "a dequantize stays with its reader, which is not delegated here"
    return left
