"""Stops an operand's range where its only reader is flat, as a sigmoid is far from 0.

What lies beyond saturates, which changes no result, and the steps go to the rest.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from etbackend._ir import binding, graphs, traits
from etbackend.quantization.observers import Made, scale_of

_POINTS = 4097
_FLAT = 1 / 4  # Of the result's step.


def is_a_function(node: fx.Node) -> bool:
    """Whether it is a function of one tensor, element by element."""
    is_unary = len(node.all_input_nodes) == 1 and graphs.is_float(node)
    return is_unary and traits.has(node, traits.Trait.POINTWISE)


@dataclass(frozen=True)
class Flatness:
    """Call it with a range, to get the part of that in which the reader's result changes."""

    op: Any
    arguments: Mapping[str, Any]
    """With `...` for the operand."""
    result: Made | float

    @classmethod
    def of(cls, reader: fx.Node, result: Made | float) -> "Flatness":
        given = binding.arguments(reader).items()
        arguments = {name: ... if isinstance(x, fx.Node) else x for name, x in given}
        return cls(reader.target, arguments, result)

    def __call__(self, low: float, high: float) -> tuple[float, float]:
        step = scale_of(self.result)
        if step is None:
            return low, high
        x = torch.linspace(low, high, _POINTS, dtype=torch.float64)
        y = self.op(**{name: x if each is ... else each for name, each in self.arguments.items()})
        first = _flat_run(y, float(step) * _FLAT) - 1
        last = _POINTS - _flat_run(y.flip(0), float(step) * _FLAT)
        return (float(x[first]), float(x[last])) if 0 <= first < last < _POINTS else (low, high)


def _flat_run(y: Tensor, tolerance: float) -> int:
    """Return how many values from the first on are near that one. It counts itself, even if NaN."""
    return max(1, int((y - y[0]).abs().le(tolerance).cumprod(0).sum()))
