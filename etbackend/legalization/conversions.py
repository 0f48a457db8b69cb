"""Conversions between the forms of a value, and cancelling those of neighbours against each other.

A rule of `rewrites.forms` wraps one operator in conversions. Where two such operators meet, the
way out of the first and the way into the second cancel, so the value keeps the chip's form.
"""

from collections.abc import Callable, Set
from typing import Any

import torch
from torch import fx

from etbackend._compat import exir
from etbackend._ir import graphs, meta
from etbackend.backend.operators import bind_node
from etbackend.legalization import editing

VIEW = exir.edge_ops.aten.view_copy.default
PERMUTE = exir.edge_ops.aten.permute_copy.default


def is_view(node: fx.Node) -> bool:
    return node.target is VIEW


def is_permute(node: fx.Node) -> bool:
    return node.target is PERMUTE


def only_reorders(node: fx.Node) -> bool:
    return is_view(node) or is_permute(node)


def order_of(permute: fx.Node) -> tuple[int, ...]:
    dims: Any = permute.args[1]
    return tuple(dim % len(dims) for dim in dims)


def changes_width(node: fx.Node) -> bool:
    """Whether it casts between int64 and int32."""
    ends = (node, *node.all_input_nodes) if node.target is graphs.CAST else ()
    return {end.meta["val"].dtype for end in ends} == {torch.int64, torch.int32}


def moves_to(last: fx.Node) -> list[fx.Node]:
    """Return the views and permutes that end in `last`, and whose results nothing else reads."""
    steps: list[fx.Node] = []
    while only_reorders(last) and (not steps or len(last.users) == 1):
        steps.insert(0, last)
        last = last.all_input_nodes[0]
    return steps


def note_arrangement(node: fx.Node, steps: list[fx.Node]) -> None:
    """Record how to bring a result into the form that the model has it in. The steps may cancel."""
    found = []
    for step in steps:
        sizes = [size if isinstance(size, int) else -1 for size in step.meta["val"].shape]
        found.append(("view", sizes) if is_view(step) else ("permute", list(order_of(step))))
    meta.set_arrangement(node, found)


def _two_views(first: fx.Node, second: fx.Node) -> tuple[Any, ...] | None:
    return first.args[0], second.args[1]


def _two_permutes(first: fx.Node, second: fx.Node) -> tuple[Any, ...] | None:
    inner: Any = first.args[1]
    outer: Any = second.args[1]
    return first.args[0], [inner[dim] for dim in outer]


def _two_casts(first: fx.Node, second: fx.Node) -> tuple[Any, ...] | None:
    widens = changes_width(first) and first.meta["val"].dtype == torch.int64
    return (first.args[0],) if widens and changes_width(second) else None


# For each form: given two conversions in a row, the arguments of one that does the work of both.
_MERGE: dict[Any, Callable[[fx.Node, fx.Node], tuple[Any, ...] | None]] = {
    VIEW: _two_views,
    PERMUTE: _two_permutes,
    graphs.CAST: _two_casts,
}


def cancel(module: fx.GraphModule, wanted: Set[fx.Node], excluded: Set[fx.Node]) -> None:
    """Merge two conversions of one form in a row, if either is `wanted` and neither `excluded`."""
    editor = editing.Editor(module)
    made: dict[object, fx.Node] = {}
    for second in graphs.operators(module):
        if second.target not in _MERGE or second in excluded:
            continue
        first = second.all_input_nodes[0]
        if first.target is second.target and first not in excluded and wanted & {first, second}:
            second.args = _MERGE[second.target](first, second) or second.args
        elif second not in wanted:
            continue
        op, source = exir.unwrap(second.target), second.all_input_nodes[0]
        if editing.is_idle(op, bind_node(second), second.meta["val"]):
            same = source
        else:  # The readers of one value share its conversion.
            same = made.setdefault((source, op, repr((second.args, second.kwargs))), second)
        if same is not second and editing.can_bypass(second, same):
            editor.swap(second, same)
    editor.finish()
