"""What becomes of an operator's operands and arguments when its channels go last."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from etbackend._ir import integers
from etbackend.backend.graph import Node, Value
from etbackend.backend.operators import overload, resolve
from etbackend.errors import EtBackendError

Order = tuple[int, ...]
"""The dimensions of a tensor in their new order, as for `permute`."""

_WINDOWS = ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool", "_adaptive_avg_pool")
_CONVOLUTIONS = ("convolution", *(f"conv{t}{n}d" for t in ("", "_transpose") for n in (1, 2, 3)))
_ELEMENTWISE = """hardswish log_sigmoid _prelu_kernel _clone_dim_order _to_dim_order_copy
    alias_copy quantize_per_tensor dequantize_per_tensor"""
_KNOWN = ("aten.", "dim_order_ops.", "quantized_decomposed.")
_ALONG_AXES = """cat slice_copy split_copy split_with_sizes_copy index_select cumsum flip softmax
    log_softmax _softmax _log_softmax _safe_softmax glu"""
_REDUCTIONS = "mean sum amax amin prod var logsumexp max min argmax argmin any"


@dataclass(frozen=True)
class Move:
    """One operator with its channels last."""

    operands: Mapping[str, Order]
    """By argument. A tensor with fewer dimensions first gets some of size 1 in front."""
    results: Order
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The other arguments that change."""
    is_spatial: bool = False
    """Whether PyTorch's operator needs its channels first, so that only the chip has this form."""


@dataclass(frozen=True)
class Layout:
    """What a backend with `channels_last` asks for."""

    further: frozenset[str]
    depthwise: str

    @classmethod
    def of(cls, backend: Any) -> "Layout | None":
        if getattr(backend, "channels_last", False) is not True:  # It may be an author's method.
            return None
        if backend.depthwise_layout not in ("OHWI", "IHWO"):
            raise EtBackendError(
                f'depthwise_layout is "OHWI" or "IHWO", not {backend.depthwise_layout!r}.'
            )
        return cls(resolve(backend.channels_last_operators), backend.depthwise_layout)

    def is_spatial(self, op: str) -> bool:
        family = _family(op)
        is_pool = family.startswith(_WINDOWS) and "backward" not in family
        return (
            op.startswith("aten.") and (is_pool or family in _CONVOLUTIONS)
        ) or op in self.further

    def move(self, node: Node) -> Move | None:
        """Return None for an operator that cannot have its channels last."""
        name, first = next(iter(node.args.items()), ("", None))
        first = first[0] if isinstance(first, list) and first else first
        if self.is_spatial(node.op):
            return self._spatial(node, name, first) if isinstance(first, Value) else None
        family = _family(node.op)
        is_elementwise = torch.Tag.pointwise in overload(node.op).tags
        if is_elementwise or (family in _ELEMENTWISE.split() and node.op.startswith(_KNOWN)):
            return _elementwise(node)
        if not node.op.startswith("aten.") or not isinstance(first, Value) or len(first.shape) < 3:
            return None
        order = last(len(first.shape))
        if family == "constant_pad_nd":
            return Move({name: order}, order, {"pad": _padding(node.args["pad"], order)})
        if family in ("expand_copy", "repeat") and len(node.output.shape) == len(order):
            key, sizes = list(node.args.items())[1]
            is_static = all(isinstance(size, int) for size in sizes)
            return Move({name: order}, order, {key: reordered(sizes, order)}) if is_static else None
        if family in (*_ALONG_AXES.split(), *_REDUCTIONS.split()):
            return _along_axes(node, name, order)
        return None

    def _spatial(self, node: Node, name: str, first: Value) -> Move | None:
        family, rank = _family(node.op), len(first.shape)
        sizes = [int(digit) for digit in "123" if f"{digit}d" in family]
        if rank < 3 or (sizes and rank != sizes[0] + 2):
            return None  # It has no batch.
        order = last(rank)
        operands = {name: order}
        if family in _CONVOLUTIONS:
            swapped = (1, *order[1:-1], 0)
            is_depthwise = 1 < node.args["groups"] == first.shape[1]
            is_transposed = node.args.get("transposed") or "transpose" in family
            is_swapped = is_transposed or (is_depthwise and self.depthwise == "IHWO")
            operands["weight"] = swapped if is_swapped else order
        return Move(operands, order, is_spatial=True)


def last(rank: int) -> Order:
    return 0, *range(2, rank), 1


def inverse(order: Sequence[int]) -> Order:
    return tuple(map(list(order).index, range(len(order))))


def reordered(items: Sequence[Any], order: Order) -> list[Any]:
    return [items[dim] for dim in order]


def is_alike_everywhere(value: Value, order: Order) -> bool:
    """Whether it is one number, which broadcasts the same way in any layout."""
    return len(value.shape) < len(order) and math.prod(value.max_shape) == 1


def transposed(value: Value, order: Order) -> Value:
    """Return how a value will look once it has been permuted."""
    if is_alike_everywhere(value, order):
        return value
    shape = [1] * (len(order) - len(value.shape)) + list(value.shape)
    return replace(
        value,
        shape=tuple(reordered(shape, order)),
        dim_order=tuple(range(len(order))),
        quantization=value.quantization and integers.permuted(value.quantization, order),
    )


def _family(op: str) -> str:
    return op.partition(".")[2].partition(".")[0]


def _elementwise(node: Node) -> Move | None:
    if len(node.output.shape) < 3 or len(node.outputs) > 1:
        return None
    order = last(len(node.output.shape))
    operands = {
        name: x for name, x in node.args.items() if isinstance(x, Value) and not x.is_scalar
    }
    if any(x.is_dynamic and len(x.shape) < len(order) for x in operands.values()):
        return None
    placing = {name: None for name in ("dim_order", "memory_format") if node.args.get(name)}
    return Move(dict.fromkeys(operands, order), order, placing)


def _padding(pad: Sequence[Any], order: Order) -> list[Any]:
    """A pad has a pair for each dimension, from the last one on."""
    pairs = [list(pad[at : at + 2]) or [0, 0] for at in range(0, 2 * len(order), 2)]
    pairs = reordered(pairs[::-1], order)
    return [size for pair in reversed(pairs[pairs[0] == [0, 0] :]) for size in pair]


def _along_axes(node: Node, name: str, order: Order) -> Move | None:
    key = "dims" if "dims" in node.args else "dim"
    given, rank = node.args.get(key), len(order)
    operands = node.args[name] if isinstance(node.args[name], list) else [node.args[name]]
    if given in (None, []) or any(len(value.shape) != rank for value in operands):
        return None
    dims = [order.index(dim % rank) for dim in (given if isinstance(given, list) else [given])]
    results = order
    if len(node.output.shape) < rank:
        kept = [dim for place, dim in enumerate(order) if place not in dims]
        results = tuple(map(sorted(kept).index, kept))
    return Move({name: order}, results, {key: sorted(dims) if isinstance(given, list) else dims[0]})
