"""Parts what a softmax reads into its scores and its mask.

A mask is told by where it comes from, and not by its values. It is any term that needs no layer:
what the model computes from booleans, integers, constants or an input alone.
"""

from typing import Any, NamedTuple

import torch
from torch import fx

from etbackend._compat import exir, fakes
from etbackend._ir import binding, graphs, meta, traits
from etbackend._ir.spans import NO_WEIGHT
from etbackend._ir.traits import Trait
from etbackend.quantization.mask_sources import LAYERS, Source, Sources

aten = exir.edge_ops.aten
ABSORBING = -1e8  # In float32, scores that are added to this are lost.


class Terms(NamedTuple):
    """A value as `scores * gate + offset`. Each is None where it would change nothing."""

    scores: fx.Node | None
    gate: fx.Node | None = None
    """Booleans."""
    offset: fx.Node | None = None

    @property
    def has_mask(self) -> bool:
        return bool(self.gate or self.offset)


class Builder:
    """Adds nodes to a graph. Equal ones on the host are made once, for all the layers."""

    def __init__(self) -> None:
        self.on_host: set[fx.Node] = set()
        self._made: dict[str, fx.Node] = {}

    def host(self, before: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        found = self._made.get(key := repr((str(op), args, kwargs)))
        if found is None or before < found:
            found = self._made[key] = graphs.add_call(before, op, *args, **kwargs)
            graphs.inherit_place(found, before)
            self.on_host.add(found)
        return found

    def chip(self, before: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Add a node that is quantized as `before` is."""
        node = graphs.add_call(before, op, *args, **kwargs)
        node.meta |= {key: before.meta[key] for key in before.meta.keys() - meta.RESULT}
        return node

    def number(self, before: fx.Node, value: float) -> fx.Node:
        return self.host(before, aten.scalar_tensor.default, value, dtype=torch.float32)

    def as_floats(self, before: fx.Node, booleans: fx.Node) -> fx.Node:
        one, zero = self.number(before, 1.0), self.number(before, 0.0)
        return self.host(before, aten.where.self, booleans, one, zero)

    def both(self, before: fx.Node, first: fx.Node | None, second: fx.Node) -> fx.Node:
        return self.host(before, aten.logical_and.default, first, second) if first else second


class Finder:
    """It adds the nodes of the terms to the graph. Those that nothing comes to read are swept."""

    def __init__(self, sources: Sources, builder: Builder) -> None:
        self._sources, self._build, self._terms = sources, builder, dict[fx.Node, Terms]()

    def terms(self, node: fx.Node) -> Terms:
        if node not in self._terms:
            found = self._parted(node) if graphs.is_operator(node) else None
            self._terms[node] = found if found and found.has_mask else Terms(node)
        return self._terms[node]

    def _parted(self, node: fx.Node) -> Terms | None:
        family, args = graphs.family(node), binding.arguments(node)
        if not graphs.is_float(node) or not node.all_input_nodes:
            return None
        first = node.all_input_nodes[0]
        if family == "where":
            return self._chosen(node, args["condition"], args["self"], args["other"])
        if family == "masked_fill":
            return self._chosen(node, args["mask"], args["value"], args["self"])
        if not graphs.is_float(first) or first.meta["val"].dtype != node.meta["val"].dtype:
            return None
        if family == "sub" and _is_own_maximum(args["other"], first):  # Softmax ignores the shift.
            return self.terms(first) if _feeds_its_axis(node, args["other"]) else None
        if family in ("add", "sub") and isinstance(args["other"], fx.Node):
            return self._summed(node, first, args["other"])
        if family in ("mul", "div"):
            return self._scaled(node, family, args["self"], args["other"])
        if traits.has(node, Trait.COPY | Trait.CAST) or self._is_idle_floor(family, args):
            return self.terms(first)
        return self._moved(node, first) if traits.has(node, Trait.MOVEMENT) else None

    def _beside(self, node: Any, other: Any, before: fx.Node) -> Terms:
        """Return the terms of one of two operands. The earlier or the smaller may be a mask."""
        if not isinstance(node, fx.Node):
            return Terms(None, None, self._build.number(before, node))
        is_data = any(traits.has(user, LAYERS) for user in node.users)
        if self._sources[node] is Source.LAYER or is_data:
            return self.terms(node)
        if not isinstance(other, fx.Node) or self._rank(node) > self._rank(other):
            return self.terms(node)
        return Terms(None, None, self._sources.first(node))

    def _rank(self, node: fx.Node) -> tuple[Source, int]:
        return self._sources[node], torch.Size(fakes.largest_shape(node.meta["val"])).numel()

    def _summed(self, node: fx.Node, first: fx.Node, second: fx.Node) -> Terms | None:
        if not graphs.is_float(second) or second.meta["val"].dtype != first.meta["val"].dtype:
            return None
        left, right = (
            Terms(each) if self._is_a_mild_constant(each) else self._beside(each, other, node)
            for each, other in ((first, second), (second, first))
        )
        if not (left.has_mask or right.has_mask):
            return None
        host, chip, offset = self._build.host, self._build.chip, right.offset
        factor = binding.arguments(node)["alpha"] * (-1 if graphs.family(node) == "sub" else 1)
        if offset and factor != 1:
            offset = host(node, aten.mul.Tensor, offset, self._build.number(node, factor))
        if left.offset:
            offset = host(node, aten.add.Tensor, left.offset, offset) if offset else left.offset
        if left.scores and right.scores:
            operands = (self._gated(each, node) for each in (left, right))
            return Terms(chip(node, node.target, *operands, **node.kwargs), None, offset)
        if right.scores and factor != 1:
            right = right._replace(scores=chip(node, aten.mul.Scalar, right.scores, factor))
        return (left if left.scores else right)._replace(offset=offset)

    def _gated(self, terms: Terms, before: fx.Node) -> fx.Node | None:
        if not terms.gate:
            return terms.scores
        gate = self._build.as_floats(before, terms.gate)
        return self._build.chip(before, aten.mul.Tensor, terms.scores, gate)

    def _chosen(
        self, node: fx.Node, condition: fx.Node, if_true: Any, if_false: Any
    ) -> Terms | None:
        first, second = self._beside(if_true, if_false, node), self._beside(if_false, if_true, node)
        if first.scores and second.scores:
            return None
        zero, condition = self._build.number(node, 0.0), self._sources.first(condition)
        offsets = first.offset or zero, second.offset or zero
        offset = self._build.host(node, aten.where.self, condition, *offsets)
        if second.scores:
            condition = self._build.host(node, aten.logical_not.default, condition)
        kept = second if second.scores else first
        gate = kept.scores and self._build.both(node, kept.gate, condition)
        return Terms(kept.scores, gate, offset)

    def _scaled(self, node: fx.Node, family: str, first: fx.Node, second: Any) -> Terms | None:
        if family == "mul" and isinstance(second, fx.Node) and self.terms(second).has_mask:
            first, second = second, first
        terms = self.terms(first)
        if not terms.has_mask or not self._sources.is_positive(second) or node.kwargs:
            return None
        scores = terms.scores and self._build.chip(node, node.target, terms.scores, second)
        offset = terms.offset and self._build.host(node, node.target, terms.offset, second)
        return Terms(scores, terms.gate, offset)

    def _moved(self, node: fx.Node, source: fx.Node) -> Terms | None:
        terms, shape = self.terms(source), list(source.meta["val"].shape)
        if not terms.has_mask or not all(isinstance(size, int) for size in shape):
            return None

        def moved(term: fx.Node | None, add: Any) -> fx.Node | None:
            if term and list(term.meta["val"].shape) != shape:
                term = add(node, aten.expand_copy.default, term, shape)
            return term and add(node, node.target, term, *node.args[1:], **node.kwargs)

        masks = (moved(each, self._build.host) for each in terms[1:])
        return Terms(moved(terms.scores, self._build.chip), *masks)

    def _is_idle_floor(self, family: str, args: dict[str, Any]) -> bool:
        """Whether it only raises minus infinity to the least float, as some models do."""
        if family == "clamp" and args["max"] is None:
            floor = self._sources.number(args["min"])
        else:
            floor = self._sources.number(args["other"]) if family == "maximum" else None
        return floor is not None and floor < ABSORBING

    def _is_a_mild_constant(self, node: fx.Node) -> bool:
        """Such a term hides nothing, and is quantized with the scores."""
        if (values := self._sources.value(node)) is None:
            return False
        return not values.numel() or bool(values.max() - values.min() <= NO_WEIGHT)


def _is_own_maximum(top: Any, of: fx.Node) -> bool:
    if not isinstance(top, fx.Node):
        return False
    call = graphs.producer(top)
    is_maximum = graphs.family(call) in ("amax", "max") and call.args[0] is of
    return is_maximum and bool(binding.arguments(call).get("keepdim"))


def _feeds_its_axis(shifted: fx.Node, top: fx.Node) -> bool:
    """Whether only a softmax reads it, along the axis of the maximum."""
    reader, rank = graphs.only_reader(shifted), shifted.meta["val"].dim()
    if not reader or "softmax" not in graphs.family(reader):
        return False
    dims = binding.arguments(graphs.producer(top))["dim"]
    axis = binding.arguments(reader)["dim"] % rank
    return axis in [dim % rank for dim in (dims if isinstance(dims, list) else [dims])]
