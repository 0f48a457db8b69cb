"""Stores a weight in another shape or order. The scales of an integer one move along."""

import math
from typing import Any

from torch import fx

from etbackend._ir import binding, graphs, quantization
from etbackend._ir.constants import Constant
from etbackend.forms.worklist import Worklist


def is_dequantized_weight(node: fx.Node, work: Worklist) -> bool:
    return quantization.is_dequantize(node) and work.constants.keys() >= {*node.all_input_nodes}


def can_reorder(matrix: fx.Node, axis: int, work: Worklist) -> bool:
    """Whether it is a weight whose elements along `axis` have one scale, if they have any."""
    if not is_dequantized_weight(matrix, work):
        return matrix in work.constants
    given = quantization.arguments(matrix)
    return quantization.is_per_tensor(matrix) or given.get("axis", axis) % 2 != axis


def fold(weight: fx.Node, before: fx.Node, work: Worklist, op: Any, *args: Any) -> fx.Node | None:
    """Return `op(weight, *args)` as a weight, or None if its scales could not follow.

    The operator is a view, a permute, or one that leaves each element with its scale.
    """
    if weight in work.constants:
        return work.hold(before, op, weight, *args)
    changes: dict[str, Any] | None = {}
    if op is graphs.VIEW and not quantization.is_per_tensor(weight):
        changes = _after_view(weight, args[0])
    elif op is graphs.PERMUTE and not quantization.is_per_tensor(weight):
        changes = _after_permute(weight, args[0], before, work)
    if changes is None:
        return None
    changes["input"] = work.hold(before, op, weight.args[0], *args)
    with before.graph.inserting_before(before):
        copy = before.graph.node_copy(weight)
    for name, value in changes.items():
        binding.set_argument(copy, name, value)
    graphs.retrace(copy)
    return copy


def _after_view(dequantize: fx.Node, shape: list[int]) -> dict[str, Any] | None:
    """Return the arguments that change, or None if the view merges or splits the channels."""
    axis, old = quantization.arguments(dequantize).get("axis"), dequantize.meta["val"].shape
    if axis is None:
        return None
    place = math.prod(old[:axis]), old[axis]
    places = [(math.prod(shape[:dim]), size) for dim, size in enumerate(shape)]
    return {"axis": places.index(place)} if place in places else None


def _after_permute(
    dequantize: fx.Node, order: list[int], before: fx.Node, work: Worklist
) -> dict[str, Any] | None:
    given = quantization.arguments(dequantize)
    if "axis" in given:
        return {"axis": order.index(given["axis"] % len(order))}
    if not (block := given.get("block_size")):
        return None
    counts = [size // part for size, part in zip(dequantize.meta["val"].shape, block, strict=True)]
    changes: dict[str, Any] = {"block_size": [block[dim] for dim in order]}
    for name in ("scale", "zero_point"):
        if given[name] is not None:
            by_block = Constant.call(graphs.VIEW, work.constants[given[name]], counts)
            changes[name] = work.hold(before, graphs.PERMUTE, by_block, order)
    return changes
