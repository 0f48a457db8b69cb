"""Computes ahead of time what depends on constants alone, where that costs no space.

Expressions that draw on the same stored tensors are folded together, and only if the results
take no more bytes than the tensors that nothing reads any longer. So a tied weight stays tied.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

import networkx
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._ir import constants, costs, editing, graphs, traits
from etbackend._ir.constants import Constant, Store
from etbackend._ir.traits import Trait
from etbackend.backend.views import dim_order

Known = Mapping[fx.Node, Constant]


def fold(known: Known, store: Store) -> None:
    """Replace those of the `constant_nodes` of one file's methods that are worth it."""
    for results in list(_worth_folding(known)):
        values: dict[str, Any] = {}
        for node in results:
            held = store.hold(known[node], node, known[node].name("_folded"), values)
            node.replace_all_uses_with(held)
        for node in results:
            editing.erase_unread(node)


def leading_into_products(program: ExportedProgram) -> set[fx.Node]:
    """Return the transposes and views that `to_edge` has made of each `linear` and `matmul`."""
    found: set[fx.Node] = set()
    for node in reversed(graphs.operators(program.graph_module)):
        leads_in = any(user in found or traits.has(user, Trait.PRODUCT) for user in node.users)
        if leads_in and traits.has(node, Trait.RESHAPE | Trait.TRANSPOSE | Trait.BROADCAST):
            found.add(node)
    return found


def constant_nodes(
    program: ExportedProgram, stored: Known, kept: Collection[fx.Node], counts_unread: bool
) -> Known:
    """Return the constant nodes, but for those that are larger than what they are made from."""
    known = dict(stored)
    for node in list(graphs.host_nodes(program.graph_module)):
        reads_constants = all(arg in known for arg in node.all_input_nodes)
        if node in kept or not reads_constants:
            continue
        if not (found := constants.of_node(node, known, any_layout=True)):
            continue
        results = [node] if counts_unread else graphs.tensor_results(node)
        size = sum(entry.tensor.nbytes for entry in found.sources.values())
        if _is_needless_copy(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
            node.graph.erase_node(node)
        elif not found.sources or sum(map(costs.nbytes, results)) <= size:
            known[node] = found
    for node in reversed(list(known)):
        is_an_end = not known[node].node and not known.keys() >= node.users.keys()
        if is_an_end and not constants.is_contiguous(graphs.producer(node)):
            del known[node]
    return known


def _worth_folding(known: Known) -> Iterator[list[fx.Node]]:
    """Yield the sets of results that can replace their sources without growing the file."""
    ends = [n for n, each in known.items() if each.sources and not known.keys() >= set(n.users)]
    staying = {key for node in ends if known[node].node for key in known[node].sources}
    results = [node for node in ends if not known[node].node]
    groups = networkx.utils.UnionFind()
    for node in results:
        groups.union(node, *(known[node].sources.keys() - staying))
    by_group: dict[Hashable, list[fx.Node]] = {}
    for node in results:
        by_group.setdefault(groups[node], []).append(node)
    for nodes in by_group.values():
        sources = {key: entry for node in nodes for key, entry in known[node].sources.items()}
        freed = sum(sources[key].tensor.nbytes for key in sources.keys() - staying)
        added = sum({known[node].recipe: costs.nbytes(node) for node in nodes}.values())
        if added <= freed and all(isinstance(node.meta["val"], Tensor) for node in nodes):
            yield nodes


def _is_needless_copy(node: fx.Node) -> bool:
    if not traits.is_idle(node) or any(user.op == "output" for user in node.users):
        return False
    return dim_order(graphs.val(node.all_input_nodes[0])) == dim_order(node.meta["val"])
