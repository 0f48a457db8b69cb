"""Where an operator's operands come from and where its results go, past its own transposes.

For a backend with `channels_last`, a convolution or a pool stands between permutes that belong to
it. So the graph still means what it did, and runs anywhere, while the backend sees only NHWC.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from etbackend._ir import graphs
from etbackend.backend.layout import Layout, Move, inverse
from etbackend.backend.operators import bind_node
from etbackend.backend.views import Views, obstacle


@dataclass(frozen=True)
class Wiring:
    args: Mapping[str, Any]
    """By name, with FX nodes for tensors."""
    results: Sequence[fx.Node | None]
    """None for one that is not read."""
    permutes: Sequence[fx.Node] = ()
    move: Move | None = None
    """What the permutes do, if there are any."""


def wiring(node: fx.Node, views: Views, layout: Layout | None) -> Wiring:
    args = bind_node(node)
    results: list[fx.Node | None] = [node]
    if isinstance(node.meta["val"], list | tuple):
        items = {item.args[1]: item for item in node.users if item.users}
        results = [items.get(index) for index in range(len(node.meta["val"]))]
    plain = Wiring(args, results)
    is_spatial = layout and layout.is_spatial(graphs.op_name(node))
    move = layout.move(views.node(node)) if layout and is_spatial else None
    if move is None:
        return plain
    before = {name: args[name] for name in move.operands}
    after = [result and only_reader(result) for result in results]
    wanted = [(before[name], inverse(order)) for name, order in move.operands.items()]
    wanted += [
        (permute, move.results) for permute, read in zip(after, results, strict=True) if read
    ]
    if any(_order(permute) != order for permute, order in wanted):
        return plain
    if any(only_reader(permute) is not node for permute in before.values()):
        return plain
    sources = {name: permute.args[0] for name, permute in before.items()}
    return Wiring(args | sources, after, [permute for permute, _ in wanted], move)


def owner(permute: fx.Node, views: Views, layout: Layout | None) -> fx.Node | None:
    """Return the convolution or the pool that a permute belongs to."""
    if layout and _order(permute):
        for node in (graphs.producer(permute.all_input_nodes[0]), *permute.users):
            is_spatial = graphs.is_operator(node) and layout.is_spatial(graphs.op_name(node))
            if (
                is_spatial
                and not obstacle(node)
                and permute in wiring(node, views, layout).permutes
            ):
                return node
    return None


def only_reader(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _order(node: Any) -> tuple[int, ...] | None:
    if node is None or graphs.family(node) not in ("permute_copy", "permute"):
        return None
    return tuple(dim % len(node.args[1]) for dim in node.args[1])
