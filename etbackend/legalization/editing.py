"""Puts one value in the place of another, in a graph whose layouts and results must stay right."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from etbackend._compat import OpOverload, exir
from etbackend._ir import graphs, quantization
from etbackend.backend.views import obstacle

_IDLE_AT_THE_SAME_TYPE = """alias_copy clone detach_copy lift_fresh_copy _clone_dim_order
    _to_dim_order_copy view_copy expand_copy repeat slice_copy squeeze_copy"""


def is_idle(op: OpOverload, arguments: Mapping[str, Any], result: Any) -> bool:
    """Whether a call gives its first operand as it is, layout aside."""
    family, first = op.overloadpacket.__name__, next(iter(arguments.values()))
    if family == "cat":
        return len(first) == 1
    if family == "constant_pad_nd":
        return all(isinstance(size, int) and size == 0 for size in arguments["pad"])
    if family == "permute_copy":
        return [dim % result.dim() for dim in arguments["dims"]] == list(range(result.dim()))
    if family not in _IDLE_AT_THE_SAME_TYPE.split():
        return False
    source = first.meta["val"]
    return (source.dtype, str(source.shape)) == (result.dtype, str(result.shape))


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
        if node.op == "call_function" and not node.users:
            is_size = isinstance(node.meta.get("val"), torch.SymInt)
            is_pure = graphs.is_getitem(node) or (graphs.is_operator(node) and not obstacle(node))
            if is_pure or (is_size and "unbacked_bindings" not in node.meta):
                node.graph.erase_node(node)


def _takes_any_layout(node: fx.Node) -> bool:
    """False for the results, control flow, delegates, and most operators that are not ATen's."""
    op = exir.unwrap(node.target)
    is_aten = isinstance(op, OpOverload) and op.namespace in ("aten", "dim_order_ops")
    if quantization.is_per_tensor(node):
        return True
    return is_aten and "as_strided" not in str(op) and not obstacle(node)


def _layout(node: fx.Node) -> tuple[int, ...]:
    val = node.meta["val"]
    return exir.dim_order(val) if isinstance(val, Tensor) else ()


def _layout_to_keep(node: fx.Node) -> tuple[int, ...]:
    """ExecuTorch copies into two layouts. Any other becomes row-major, as it does on the host."""
    layout = _layout(node)
    return layout if layout == (0, 2, 3, 1) else tuple(sorted(layout))


def _differ_in_layout(old: fx.Node, new: fx.Node) -> bool:
    have_the_same_strides = str(old.meta["val"].stride()) == str(new.meta["val"].stride())
    return not have_the_same_strides and _layout(old) != _layout(new)
