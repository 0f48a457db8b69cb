"""Does the work of a chain of views and permutes with one permute, or with none."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import fx

from etbackend._ir import graphs


class _Axis(NamedTuple):
    """A run of the source's elements that stays together all along the chain."""

    size: int
    stride: int


def shortest(steps: Sequence[fx.Node]) -> tuple[list[int], list[int]] | None:
    """Return a shape to view the source in, and the order to permute that to.

    Viewed in the last step's shape, the result is the chain's. None if there is no such pair.
    """
    shape = list(steps[0].all_input_nodes[0].meta["val"].shape)
    axes = [_Axis(math.prod(shape), 1)]
    for step in steps:
        if step.target is graphs.PERMUTE:
            if (dimensions := _split(axes, shape)) is None:
                return None
            axes = _joined([axis for dim in graphs.order_of(step) for axis in dimensions[dim]])
        shape = list(step.meta["val"].shape)
    in_memory = sorted(axes, key=lambda axis: -axis.stride)
    return [axis.size for axis in in_memory], list(map(in_memory.index, axes))


def _split(axes: Sequence[_Axis], shape: Sequence[int]) -> list[list[_Axis]] | None:
    """Return the axes that make up each dimension."""
    waiting, dimensions = list(axes), []
    for size in shape:
        parts = []
        while size > 1:
            first = waiting.pop(0)
            taken = min(size, first.size)
            if size % taken or first.size % taken:
                return None
            if (rest := first.size // taken) != 1:
                waiting.insert(0, _Axis(rest, first.stride))
            parts.append(_Axis(taken, first.stride * rest))
            size //= taken
        dimensions.append(parts)
    return dimensions


def _joined(axes: Sequence[_Axis]) -> list[_Axis]:
    joined: list[_Axis] = []
    for axis in axes:
        if joined and joined[-1].stride == axis.size * axis.stride:
            axis = _Axis(joined.pop().size * axis.size, axis.stride)
        joined.append(axis)
    return joined
