import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.fx.node import map_arg

from etbackend._compat import pytree
from etbackend._ir import graphs, programs, tensors
from etbackend.backend.base import Backend
from etbackend.backend.operators import changes_nothing
from etbackend.backend.views import Views, is_pure
from etbackend.legalization import target_of
from etbackend.passes.runner import Method

_REARRANGING = re.compile(r"aten\.(permute|t|transpose|view|expand|squeeze|unsqueeze)_copy\.")
_PRODUCTS = re.compile(r"aten\.(addmm|mm|bmm|baddbmm)\.")


@dataclass(frozen=True)
class _Constant:
    """A node whose value is known before any call."""

    recipe: int  # Equal for nodes that compute the same thing, in any method.
    sources: frozenset[int]  # The recipes of the stored tensors that it is made from.


def fold_constants(methods: Sequence[Method]) -> None:
    """Compute ahead of time what depends on constants alone, where that costs no space.

    Expressions that draw on the same stored tensors are folded together, and only if the results
    take no more bytes than the tensors that nothing reads any longer. So a tied weight stays tied.
    """
    targets = (target_of(each) for method in methods for each in method.partitioners)
    folder = _Folder(counts_unread=not any(target and target.is_on for target in targets))
    for method in methods:
        if method.fold_constants:
            foreign = any(map(_is_foreign, method.partitioners))
            folder.scan(method.program, _idioms(method.program) if foreign else set())
    for results in folder.worthwhile():
        folder.replace(results)


def _is_foreign(partitioner: object) -> bool:
    """Whether it delegates to anything but an `etbackend.Backend`."""
    inner = getattr(partitioner, "inner", partitioner)
    return not isinstance(getattr(inner, "backend", None), Backend)


def _idioms(program: ExportedProgram) -> set[fx.Node]:
    """Return the transposes and views that lead into matrix products.

    `to_edge` writes every `linear` and `matmul` so, and other backends count on finding them.
    """
    found: set[fx.Node] = set()
    for node in reversed(graphs.operators(program.graph_module)):
        leads_in = any(u in found or _PRODUCTS.match(graphs.op_name(u)) for u in node.users)
        if leads_in and _REARRANGING.match(graphs.op_name(node)):
            found.add(node)
    return found


class _Folder:
    def __init__(self, counts_unread: bool) -> None:
        # To pass over unread results folds more, so it is only for backends that ask for rewrites.
        self.counts_unread = counts_unread
        self.recipes: dict[object, int] = {}
        self.stored: dict[int, programs.Stored] = {}
        self.constants: dict[fx.Node, _Constant] = {}

    def scan(self, program: ExportedProgram, untouched: set[fx.Node]) -> None:
        stored = programs.stored(program)
        views = Views(stored)
        for node in list(graphs.host_nodes(program.graph_module)):
            if (entry := stored.get(node)) and not entry.is_state:
                recipe = self._recipe(tensors.identity(entry.tensor))
                self.stored.setdefault(recipe, entry)
                self.constants[node] = _Constant(recipe, frozenset([recipe]))
            elif node in untouched:
                continue
            elif all(arg in self.constants for arg in node.all_input_nodes) and is_pure(node):
                self._derive(node, views)

    def _recipe(self, key: object) -> int:
        return self.recipes.setdefault(key, len(self.recipes))

    def _derive(self, node: fx.Node, views: Views) -> None:
        if _is_needless_copy(node, views):
            node.replace_all_uses_with(node.all_input_nodes[0])
            node.graph.erase_node(node)
            return
        sources = frozenset().union(*(self.constants[a].sources for a in node.all_input_nodes))
        results = [node] if self.counts_unread else graphs.tensor_results(node)
        if sources and sum(map(_nbytes, results)) > self._size(sources):
            return
        args = map_arg((node.args, node.kwargs), lambda arg: ("of", self.constants[arg].recipe))
        self.constants[node] = _Constant(self._recipe((node.target, repr(args))), sources)

    def _size(self, sources: Iterable[int]) -> int:
        return sum(self.stored[source].tensor.nbytes for source in sources)

    def worthwhile(self) -> list[list[fx.Node]]:
        """Return the sets of results that can replace their sources without growing the file."""
        ends = [
            node
            for node, constant in self.constants.items()
            if constant.sources and any(user not in self.constants for user in node.users)
        ]
        pinned = {self.constants[node].recipe for node in ends} & self.stored.keys()
        results = [node for node in ends if self.constants[node].recipe not in self.stored]
        chosen = []
        for nodes, sources in _connected({n: self.constants[n].sources - pinned for n in results}):
            distinct = {self.constants[node].recipe: _nbytes(node) for node in nodes}
            all_tensors = all(isinstance(node.meta["val"], Tensor) for node in nodes)
            if all_tensors and sum(distinct.values()) <= self._size(sources):
                chosen.append(nodes)
        return chosen

    def replace(self, results: list[fx.Node]) -> None:
        values: dict[int, Any] = {recipe: entry.tensor for recipe, entry in self.stored.items()}
        needed, pending = set(), list(results)
        while pending:
            if (node := pending.pop()) not in needed and node.op == "call_function":
                needed.add(node)
                pending += node.all_input_nodes
        order = sorted(needed, key=lambda node: self.constants[node].recipe)
        for node in order:
            if (recipe := self.constants[node].recipe) not in values:
                args, kwargs = map_arg(
                    (node.args, node.kwargs), lambda arg: values[self.constants[arg].recipe]
                )
                with torch.no_grad():
                    values[recipe] = node.target(*args, **kwargs)  # type: ignore[operator]
        held: dict[object, fx.Node] = {}
        for node in sorted(results, key=lambda node: (id(node.graph), node)):
            constant = self.constants[node]
            if (key := (node.graph, constant.recipe)) not in held:
                tensor = values[constant.recipe] = values[constant.recipe].contiguous()
                held[key] = graphs.add_attribute(node, self._name(constant), tensor)
            node.replace_all_uses_with(held[key])
        for node in reversed(order):
            if not node.users:
                node.graph.erase_node(node)

    def _name(self, constant: _Constant) -> str:
        """Name a result after its largest source."""
        source = max(sorted(constant.sources), key=lambda source: self._size([source]))
        return f"{self.stored[source].name}_folded"


def _is_needless_copy(node: fx.Node, views: Views) -> bool:
    if graphs.is_getitem(node) or any(user.op == "output" for user in node.users):
        return False
    view = views.node(node)
    return changes_nothing(view) and view.inputs[0].dim_order == view.output.dim_order


def _nbytes(node: fx.Node) -> int:
    return sum(val.numel() * val.element_size() for val in pytree.tree_leaves(node.meta["val"]))


def _connected(sources: Mapping[fx.Node, frozenset[int]]) -> list[tuple[list[fx.Node], set[int]]]:
    """Group the nodes that have a source in common, directly or through others."""
    readers = defaultdict(list)
    for node, own in sources.items():
        for source in own:
            readers[source].append(node)
    groups, seen = [], set()
    for first in sources:
        if first in seen:
            continue
        seen.add(first)
        nodes, used = [first], set[int]()
        for node in nodes:
            for source in sorted(sources[node] - used):
                used.add(source)
                nodes += [other for other in readers[source] if other not in seen]
                seen.update(readers[source])
        groups.append((nodes, used))
    return groups
