"""Finds the tensors that no scale can hold: those with a mask, an infinity or NaN in them.

Calibration may never use a mask, as when no sample is padded. So they are followed from the huge
constants that they are made of, besides being seen in the data.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import pytree
from etbackend._ir import binding, graphs, meta, programs, traits

_REASON = "one of its tensors may hold a mask, an infinity or NaN, which no scale can span"
_MASK = -9_000  # The mildest mask in use is -10,000, to which scores are added.
_DWARFED = 100  # How far such a mask is below all else in its tensor.
_HUGE = 1e30
_PASSING_ON = """add sub mul div where masked_fill cat amax minimum constant_pad_nd full full_like
    scalar_tensor index index_put slice_scatter alias_copy _clone_dim_order _to_dim_order_copy"""


def leave_in_float(program: ExportedProgram, seen: Collection[fx.Node] | None = None) -> None:
    """Keep every operator that makes or reads such a tensor from being quantized.

    Args:
        seen: Those that calibration met. That settles it for what is the same on every call.
    """
    stored, unfit = programs.stored(program), set[fx.Node]()
    fixed = {node for node, entry in stored.items() if not entry.is_state}
    for node in program.graph.nodes:
        if node.op == "call_function" and fixed.issuperset(node.all_input_nodes):
            fixed.add(node)
        if node in stored:
            is_mask = is_unfit(stored[node].tensor.detach())
        elif seen is not None and (node in seen or node in fixed):
            is_mask = node in seen
        else:
            is_mask = _passes_on(node, unfit)
        if is_mask and not _pads_a_maximum(node):
            unfit.add(node)
    touching = {reader for node in unfit for reader in (graphs.producer(node), *node.users)}
    softmaxes = [node for node in touching if graphs.family(node) == "_softmax"]
    # This `where` gives a wholly masked row its zeros.
    touching |= {u for node in softmaxes for u in node.users if graphs.family(u) == "where"}
    for node in filter(meta.TO_QUANTIZE.is_on, touching):
        meta.leave_in_float(node, _REASON)


def _passes_on(node: fx.Node, unfit: Collection[fx.Node]) -> bool:
    if not graphs.is_float(node):
        return False
    if traits.has(node, traits.Trait.MOVEMENT):
        return node.all_input_nodes[0] in unfit
    if graphs.family(node) not in _PASSING_ON.split():
        return False
    leaves: Sequence[Any] = pytree.tree_leaves((node.args, node.kwargs))
    numbers = [leaf for leaf in leaves if isinstance(leaf, int | float)]
    reads_one = any(arg in unfit for arg in node.all_input_nodes)
    return reads_one or any(number < _MASK for number in numbers)


def is_unfit(value: Any) -> bool:
    if not isinstance(value, Tensor) or not value.is_floating_point() or not value.numel():
        return False
    low, high = map(float, value.aminmax())
    return (low < _MASK and -low > _DWARFED * high) or not high < _HUGE


def _pads_a_maximum(node: fx.Node) -> bool:
    """Whether it pads a max pool with minus infinity, for which the least integer can stand."""
    if not traits.has(node, traits.Trait.PAD) or binding.arguments(node)["value"] != -math.inf:
        return False
    return all(graphs.family(user).startswith("max_pool") for user in node.users)
