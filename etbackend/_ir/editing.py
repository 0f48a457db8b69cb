"""Puts one value in the place of another, in a graph whose layouts and results must stay right."""

import torch
from torch import Tensor, fx

from etbackend import _compat
from etbackend._compat import OpOverload, exir, fakes
from etbackend._ir import graphs, quantization, traits


def can_bypass(old: fx.Node, new: fx.Node) -> bool:
    """Whether the readers of `old` can do without it. What enters a graph keeps its new layout."""
    is_entering = new.op != "call_function" and _differ_in_layout(old, new)
    return not is_entering and not any(_needs_copy(reader, old, new) for reader in old.users)


def _needs_copy(reader: fx.Node, old: fx.Node, new: fx.Node) -> bool:
    """Whether `reader` would notice that it got `new`, which has the same elements as `old`."""
    if _takes_any_layout(reader) or graphs.op_name(reader) == "aten.sym_size.int":
        return False
    is_held = new.op != "call_function" or reader in new.users
    return is_held or (_differ_in_layout(old, new) and _layout_to_keep(old) != _layout(new))


class Editor:
    """Call `finish` after the last `swap`."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._relaid: set[fx.Node] = set()

    def swap(self, old: fx.Node, new: fx.Node) -> None:
        """Give the readers of `old` the same elements from `new`."""
        for reader in list(old.users):
            if _needs_copy(reader, old, new):
                reader.replace_input_with(old, graphs.add_copy(reader, new, _layout_to_keep(old)))
            else:
                reader.replace_input_with(old, new)
        if _differ_in_layout(old, new):
            self._relaid.add(new)

    def finish(self) -> None:
        """Drop what nothing reads, and carry each change of layout on to the readers."""
        sweep(self._module)
        for node in list(graphs.host_nodes(self._module)):
            if _takes_any_layout(node) and not self._relaid.isdisjoint(node.all_input_nodes):
                self._retrace(node)

    def _retrace(self, node: fx.Node) -> None:
        before = {r: (_layout(r), _layout_to_keep(r)) for r in graphs.tensor_results(node)}
        graphs.retrace(node)
        for result, (layout, to_keep) in before.items():
            if _layout(result) != layout:
                self._relaid.add(result)
            if _layout(result) not in (layout, to_keep):
                for reader in [user for user in result.users if not _takes_any_layout(user)]:
                    reader.replace_input_with(result, graphs.add_copy(reader, result, to_keep))


def sweep(module: fx.GraphModule) -> None:
    """Erase the operators and the sizes that nothing reads."""
    for node in reversed(list(graphs.host_nodes(module))):
        if _is_dead(node):
            node.graph.erase_node(node)


def erase_unread(node: fx.Node) -> list[fx.Node]:
    """Erase a node if nothing reads it, and then likewise what it read. Return what stays."""
    waiting = [node]
    for each in waiting:
        if not _compat.is_erased(each) and _is_dead(each):
            waiting += each.all_input_nodes
            each.graph.erase_node(each)
    return [each for each in waiting if not _compat.is_erased(each)]


def _is_dead(node: fx.Node) -> bool:
    if node.op != "call_function" or node.users:
        return False
    if isinstance(node.meta.get("val"), torch.SymInt):
        return "unbacked_bindings" not in node.meta
    return graphs.is_getitem(node) or (graphs.is_operator(node) and not traits.obstacle(node))


def _takes_any_layout(node: fx.Node) -> bool:
    """False for the results, control flow, delegates, and most operators that are not ATen's."""
    op = exir.unwrap(node.target)
    is_aten = isinstance(op, OpOverload) and op.namespace in ("aten", "dim_order_ops", "etbackend")
    if quantization.is_per_tensor(node):
        return True
    return is_aten and "as_strided" not in str(op) and not traits.obstacle(node)


def _layout(node: fx.Node) -> tuple[int, ...]:
    val = node.meta["val"]
    return fakes.dim_order(val) if isinstance(val, Tensor) else ()


def _layout_to_keep(node: fx.Node) -> tuple[int, ...]:
    """ExecuTorch copies into two layouts. Any other becomes row-major, as it does on the host."""
    layout = _layout(node)
    return layout if layout == (0, 2, 3, 1) else tuple(sorted(layout))


def _differ_in_layout(old: fx.Node, new: fx.Node) -> bool:
    have_the_same_strides = str(old.meta["val"].stride()) == str(new.meta["val"].stride())
    return not have_the_same_strides and _layout(old) != _layout(new)
