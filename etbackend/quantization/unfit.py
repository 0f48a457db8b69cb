"""Finds the tensors that no scale can hold: those with a mask, an infinity or NaN in them.

Most masks are gone by then, since `masks` has parted them from their scores. Calibration may never
use one of the others, as when no sample is padded. So they are followed from the huge constants
that they are made of, and from the terms that calibration left blank.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import pytree
from etbackend._ir import binding, graphs, meta, programs, traits

_REASON = (
    "one of its tensors may hold an infinity, NaN, or a mask that is not that of a softmax in "
    "integers, and no scale can span those"
)
_MASK = -9_000  # The mildest mask in use is -10,000, to which scores are added.
_DWARFED = 100  # How far such a mask is below all else in its tensor.
_HUGE = 1e30
SOFTMAXES = ("_softmax", "softmax", "_safe_softmax")
_JOINING = ("add", "sub", "minimum", "cat", "where", "slice_scatter")
_PASSING_ON = """add sub mul div where masked_fill cat amax minimum constant_pad_nd full full_like
    scalar_tensor index index_put slice_scatter alias_copy _clone_dim_order _to_dim_order_copy
    _log_softmax log_softmax"""


class Seen:
    """What calibration has shown of the tensors that a program is given or computes."""

    def __init__(self, program: ExportedProgram) -> None:
        floats = filter(graphs.is_float, program.graph.nodes)
        self._watched = set(floats) - programs.stored(program).keys()
        self.unfit: set[fx.Node] = set()
        self.blank = set(self._watched)
        """Those whose elements were equal to each other in every sample."""
        self._powers: set[fx.Node] = set()

    def observe(self, node: fx.Node, value: Any) -> None:
        if node not in self._watched:
            return
        if node in self.blank and (value.numel() < 2 or value.min() != value.max()):
            self.blank.remove(node)
        if is_unfit(value):
            (self._powers if self._is_a_power(node, value) else self.unfit).add(node)

    def _is_a_power(self, node: fx.Node, value: Tensor) -> bool:
        """The cube of an outlier is far below all the rest too, and is no mask."""
        read = node.all_input_nodes
        is_power = graphs.family(node) == "pow" or not self._powers.isdisjoint(read)
        return is_power and self.unfit.isdisjoint(read) and bool(value.abs().max() < _HUGE)


def leave_in_float(
    program: ExportedProgram, masks: Collection[fx.Node] = (), seen: Seen | None = None
) -> None:
    """Keep every operator that makes or reads such a tensor from being quantized.

    Args:
        masks: Tensors that may be such, if they depend on the call.
        seen: It settles the matter for what is the same on every call.
    """
    stored, unfit = programs.stored(program), set[fx.Node]()
    fixed = {node for node, entry in stored.items() if not entry.is_state}
    for node in program.graph.nodes:
        if node.op == "call_function" and fixed.issuperset(node.all_input_nodes):
            fixed.add(node)
        if node in stored:
            is_mask = is_unfit(stored[node].tensor.detach())
        elif node in masks and node not in fixed:
            is_mask = True
        elif seen and (node in seen.unfit or node in fixed):
            is_mask = node in seen.unfit
        else:
            is_mask = _passes_on(node, unfit)
        if is_mask and not _pads_a_maximum(node):
            unfit.add(node)
    touching = {reader for node in unfit for reader in (graphs.producer(node), *node.users)}
    touching -= {node for node in touching if meta.MASKING in node.meta and node not in unfit}
    softmaxes = [node for node in touching if graphs.family(node) in SOFTMAXES]
    for node in softmaxes:  # Calibration must see what it gives when few scores are kept.
        node.meta[meta.KEPT] = binding.arguments(node)["dim"]
    # This `where` gives a wholly masked row its zeros.
    touching |= {u for node in softmaxes for u in node.users if graphs.family(u) == "where"}
    for node in filter(meta.TO_QUANTIZE.is_on, touching):
        meta.leave_in_float(node, _REASON)


def blank_terms(program: ExportedProgram, blank: Collection[fx.Node]) -> set[fx.Node]:
    """Return the blank terms of an exponential's or a maximum's operand, and their sources."""
    exponents, found = set[fx.Node](), set[fx.Node]()
    for node in reversed(program.graph.nodes):
        family = graphs.family(node)
        is_layer = traits.has(node, traits.Trait.PRODUCT | traits.Trait.CONVOLUTION)
        if is_layer or meta.MASKING in node.meta or meta.MASK in node.meta:
            continue
        if (
            "softmax" in family
            or family in ("exp", "logsumexp", "amax", "max")
            or node in exponents
        ):
            exponents.update(filter(graphs.is_float, node.all_input_nodes))
        if node in found or (node in exponents and family in _JOINING):
            found.update(arg for arg in node.all_input_nodes if arg in blank)
    return found


def _passes_on(node: fx.Node, unfit: Collection[fx.Node]) -> bool:
    if not graphs.is_float(node):
        return False
    if traits.has(node, traits.Trait.MOVEMENT) or meta.MASKING in node.meta:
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
