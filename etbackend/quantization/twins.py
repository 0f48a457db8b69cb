"""Finds the operators of different methods that compute the same, and so have the same scales.

A prefill and a decode differ in their shapes, their views and their masks. So two operators are
twins if they do the same to the results of twins, however those were moved. That starts at each
layer, which is known by its weight, and at the state.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from torch import fx

from etbackend._ir import binding, graphs, meta, traits
from etbackend._ir.traits import Trait


def mark(graph: fx.Graph) -> None:
    """Give twins the same number. The graph is that of a `Joint`."""
    numbers: dict[Hashable, int] = {}
    known: dict[fx.Node, int] = {}  # What comes only of inputs and of private tables has none.
    seen: Counter[Hashable] = Counter()
    for node in graph.nodes:
        sources = tuple(map(known.get, node.all_input_nodes))
        if node.op == "get_attr":
            is_common = len({user.meta.get(meta.METHOD) for user in node.users}) > 1
            if is_common and graphs.is_float(node) and graphs.val(node).numel() > 1:
                known[node] = numbers.setdefault(node, len(numbers))
        elif traits.has(node, Trait.MOVEMENT | Trait.COPY):
            if sources[0] is not None:
                known[node] = sources[0]
        elif node.op == "call_function" and any(each is not None for each in sources):
            weight = known.get(_weight(node))  # type: ignore[arg-type]
            kind = node.target, sources if weight is None else weight
            seen[place := (node.meta[meta.METHOD], kind)] += 1
            known[node] = node.meta[meta.TWINS] = numbers.setdefault(
                (kind, seen[place]), len(numbers)
            )


def key(node: fx.Node) -> Hashable:
    """Return what is equal for twins alone."""
    return node.meta.get(meta.TWINS, node)


def sets_of(nodes: Iterable[fx.Node]) -> dict[Hashable, list[fx.Node]]:
    found = defaultdict(list)
    for node in nodes:
        found[key(node)].append(node)
    return found


def _weight(node: fx.Node) -> fx.Node | None:
    roles = traits.roles(node)
    weight = roles and binding.arguments(node)[roles.weight]
    return weight if weight and weight.op == "get_attr" else None
