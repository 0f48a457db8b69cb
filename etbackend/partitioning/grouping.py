"""Groups a backend's units into partitions, with regard to their order and to mutation."""

from collections.abc import Mapping, Sequence

from torch import fx

from etbackend._ir import graphs, meta, mutation
from etbackend._ir.grouping import group
from etbackend.backend.graph import Node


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
