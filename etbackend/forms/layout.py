"""Layout: convolutions and pools with their channels last, and what else can go along with them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import fx

from etbackend._ir import graphs, integers, tensors, traits
from etbackend._ir.traits import Trait
from etbackend.backend.graph import Node, Value, values_in
from etbackend.backend.operators import resolve
from etbackend.backend.schemes import Scheme
from etbackend.backend.views import Views
from etbackend.errors import EtBackendError
from etbackend.forms import minimum_cut, transposes
from etbackend.forms.form import Choices, Conversion, Exact, Form, Misfit, Wrapping, require
from etbackend.forms.worklist import Worklist

_NEEDS_CHANNELS_FIRST = "not all of it can have its channels last"


@dataclass(frozen=True)
class Permuted(Exact):
    """A tensor with its dimensions in this order. One with fewer gets some of size 1 in front."""

    order: tuple[int, ...]
    missing = "its channels are not last"

    def encoder(self) -> Conversion:
        return Conversion(graphs.PERMUTE, (list(self.order),))

    def decoder(self) -> Conversion:
        return Conversion(graphs.PERMUTE, (list(tensors.inverse(self.order)),))

    def encode(self, node: fx.Node, before: fx.Node, work: Worklist) -> fx.Node:
        if node.meta["val"].dim() < len(self.order):
            node = work.add(before, graphs.VIEW, node, self._widened(node.meta["val"].shape))
        return super().encode(node, before, work)

    def predict(self, value: Value, views: Views) -> Value:
        return replace(
            value,
            shape=tuple(self.reordered(self._widened(value.shape))),
            dim_order=tuple(range(len(self.order))),
            quantization=value.quantization and integers.permuted(value.quantization, self.order),
        )

    def reordered(self, items: Sequence[Any]) -> list[Any]:
        return [items[dim] for dim in self.order]

    def _widened(self, shape: Sequence[Any]) -> list[Any]:
        return [1] * (len(self.order) - len(shape)) + list(shape)


@dataclass(frozen=True)
class Layout(Form):
    further: frozenset[str]
    """Besides convolutions and pools, the operators that the chip has only in this layout."""
    depthwise: str
    name = "layout"
    suffix = "_nhwc"

    @classmethod
    def of(cls, backend: Any) -> Self | None:
        if getattr(backend, "channels_last", False) is not True:  # It may be an author's method.
            return None
        if backend.depthwise_layout not in ("OHWI", "IHWO"):
            raise EtBackendError(
                f'depthwise_layout is "OHWI" or "IHWO", not {backend.depthwise_layout!r}.'
            )
        return cls(resolve(backend.channels_last_operators), backend.depthwise_layout)

    def requires(self, op: str, scheme: Scheme | None = None) -> bool:
        return op in self.further or traits.has(op, Trait.CONVOLUTION | Trait.POOL)

    def wrapping(self, node: Node, views: Views) -> Wrapping:
        if self.requires(node.op):
            return self._spatial(node)
        if traits.has(node.fx, Trait.POINTWISE):
            return _pointwise(node)
        name, first = next(iter(node.args.items()), ("", None))
        operands = list(values_in(first))
        require(len({len(value.shape) for value in operands}) == 1, _NEEDS_CHANNELS_FIRST)
        encoding = _with_channels_last(operands[0])
        for trait, changes in _BY_TRAIT.items():
            if traits.has(node.fx, trait):
                return Wrapping({name: encoding}, *changes(node, encoding))
        raise Misfit(_NEEDS_CHANNELS_FIRST)

    def choose(self, choices: Choices, work: Worklist) -> Sequence[Node]:
        return minimum_cut.choose(choices, work)

    def converts(self, node: fx.Node) -> bool:
        return node.target is graphs.PERMUTE

    def merge(self, conversion: fx.Node, work: Worklist) -> None:
        """Two permutes in a row merge as those of `Rank` do. These ways go further."""
        if conversion in work.disposable and not transposes.shorten_chain(conversion, work):
            transposes.merge_into_weight(conversion, work)

    def _spatial(self, node: Node) -> Wrapping:
        name, x = next(iter(node.args.items()))
        x = next(values_in(x), Value("", node.output.dtype))
        image_ranks = [n for n in (1, 2, 3) if f"{n}d" in graphs.family(node.fx)]
        has_batch = len(x.shape) >= 3 and all(len(x.shape) == n + 2 for n in image_ranks)
        require(has_batch, "it has no batch dimension, so its channels cannot go last")
        encoding = _with_channels_last(x)
        operands = {name: encoding}
        if traits.has(node.fx, Trait.CONVOLUTION) and (roles := traits.roles(node.fx)):
            is_depthwise = 1 < node.args["groups"] == x.shape[1]
            is_swapped = roles.axis == 1 or (is_depthwise and self.depthwise == "IHWO")
            swapped = Permuted((1, *encoding.order[1:-1], 0))
            operands[roles.weight] = swapped if is_swapped else encoding
        return Wrapping(operands, encoding, fields={"channels_last": True})


def _with_channels_last(value: Value) -> Permuted:
    require(len(value.shape) >= 3, _NEEDS_CHANNELS_FIRST)
    return Permuted(transposes.channels_last(len(value.shape)))


def _pointwise(node: Node) -> Wrapping:
    encoding, operands = _with_channels_last(node.output), {}
    require(len(node.outputs) == 1, _NEEDS_CHANNELS_FIRST)
    for name, x in node.args.items():
        if isinstance(x, Value) and not x.is_scalar:
            is_broadcast = len(x.shape) < len(encoding.order)
            require(not (is_broadcast and x.is_dynamic), _NEEDS_CHANNELS_FIRST)
            if not is_broadcast or math.prod(x.max_shape) != 1:  # One number fits any layout.
                operands[name] = encoding
    placing = {name: None for name in ("dim_order", "memory_format") if node.args.get(name)}
    return Wrapping(operands, encoding, placing)


# Each of these returns the encoding of an operator's results, and the arguments that change.
Changes = tuple[Permuted, dict[str, Any]]


def _pad(node: Node, encoding: Permuted) -> Changes:
    """A pad has a pair for each dimension, from the last one on."""
    pad, rank = node.args["pad"], len(encoding.order)
    by_dim = [list(pad[at : at + 2]) or [0, 0] for at in reversed(range(0, 2 * rank, 2))]
    batch, *others = encoding.reordered(by_dim)
    pairs = others if batch == [0, 0] else [batch, *others]
    return encoding, {"pad": [size for pair in reversed(pairs) for size in pair]}


def _broadcast(node: Node, encoding: Permuted) -> Changes:
    name, sizes = list(node.args.items())[1]
    is_static = all(isinstance(size, int) for size in sizes)
    require(is_static and len(sizes) == len(encoding.order), _NEEDS_CHANNELS_FIRST)
    return encoding, {name: encoding.reordered(sizes)}


def _reshape(node: Node, encoding: Permuted) -> Changes:
    """A view of the image alone leaves the batch and the channels where they are."""
    before, after = node.inputs[0].shape, node.output.shape
    require(before[:2] == after[:2], _NEEDS_CHANNELS_FIRST)
    results = _with_channels_last(node.output)
    if "size" in node.args:
        return results, {"size": results.reordered(node.args["size"])}
    rank, given = max(len(before), len(after)), node.args.get("dim")  # It adds or drops axes.
    dims = [dim % rank for dim in (given if isinstance(given, list) else [given or 0])]
    require(min(dims, default=0) >= 2, _NEEDS_CHANNELS_FIRST)
    return results, {"dim": [dim - 1 for dim in dims] if isinstance(given, list) else dims[0] - 1}


def _along_axes(node: Node, encoding: Permuted) -> Changes:
    name = "dims" if "dims" in node.args else "dim"
    given, order = node.args.get(name), encoding.order
    require(given not in (None, []), _NEEDS_CHANNELS_FIRST)
    old = given if isinstance(given, list) else [node.args[name]]
    dims, results = [order.index(dim % len(order)) for dim in old], encoding
    if len(node.output.shape) < len(order):
        kept = [dim for place, dim in enumerate(order) if place not in dims]
        results = Permuted(tuple(map(sorted(kept).index, kept)))
    return results, {name: sorted(dims) if isinstance(given, list) else dims[0]}


_BY_TRAIT = {
    Trait.PAD: _pad,
    Trait.BROADCAST: _broadcast,
    Trait.RESHAPE: _reshape,
    Trait.ALONG_AXES: _along_axes,
}
