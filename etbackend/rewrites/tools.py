"""What rules ask about their operands, and the small steps that many of them take."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from etbackend import _compat
from etbackend._ir.spans import Span
from etbackend.rewrites.rule import require

aten = torch.ops.aten
DYNAMIC = "a rewrite would need a size that is dynamic"
CONSTANT = "etbackend_is_constant"  # An attribute of the tensors that stand for weights.
SPAN, LOST_BITS = "etbackend_span", "etbackend_lost_bits"  # Two more, for integers.
MOST_TERMS_IN_FLOAT32 = 4096  # That can be added one by one before the rounding shows.
MOST_PIECES = 128  # Of a tensor that a rule takes apart.


def is_known(tensor: Tensor) -> bool:
    """Whether a rule may read its values."""
    return not _compat.is_fake(tensor)


def is_constant(tensor: Tensor) -> bool:
    return is_known(tensor) or hasattr(tensor, CONSTANT)


def spanning(tensor: Tensor, span: Span) -> Tensor:
    """Say what the range of a part's result must allow for, if that is quantized."""
    setattr(tensor, SPAN, span)
    return tensor


def losing(tensor: Tensor, bits: float) -> Tensor:
    """Say how many bits the rule's result may lose if this part is quantized. See `rounding`."""
    setattr(tensor, LOST_BITS, bits)
    return tensor


def static(*sizes: Any) -> None:
    require(not any(isinstance(size, torch.SymInt) for size in sizes), DYNAMIC)


def single(tensor: Tensor, beside: Tensor) -> Any:
    """Return the one number in a constant that does not change the type of `beside`."""
    require(is_known(tensor) and tensor.numel() == 1 and tensor.dim() <= beside.dim())
    require(tensor.dtype == beside.dtype)
    return tensor.item()


def number(value: Any, like: Tensor) -> Tensor:
    """Return a number as a tensor in the dtype of `like`, which must be able to hold it."""
    require(isinstance(value, int | float), DYNAMIC)
    if like.is_floating_point():
        held = torch.tensor(value, dtype=torch.float64).to(like.dtype)
        slack = torch.finfo(like.dtype).eps
        require(math.isnan(value) or math.isclose(held.item(), value, rel_tol=slack))
        return held
    require(isinstance(value, bool) or (isinstance(value, int) and like.dtype != torch.bool))
    held = torch.tensor(value).to(like.dtype)
    require(held.item() == value)
    return held


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Return c0 + c1 x + c2 x² and so on."""
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


def axis(x: Tensor, dim: int) -> int:
    require(x.dim())
    return dim % x.dim()


def axes(x: Tensor, dims: Sequence[int] | None) -> list[int]:
    """Return the axes of a reduction in order. None at all means every one."""
    require(x.dim())
    return sorted(dim % x.dim() for dim in dims or range(x.dim()))


def part(x: Tensor, dim: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
    return aten.slice.Tensor(x, dim, start, stop, step)


def resized(shape: Sequence[int], dim: int, *sizes: int) -> list[int]:
    """Return `shape` with one size replaced by any number of others."""
    return [*shape[:dim], *sizes, *shape[dim + 1 :]]


def with_rank(shape: Sequence[int], rank: int) -> list[int]:
    """Return `shape` with sizes of 1 in front, until it has at least `rank` axes."""
    return [1] * (rank - len(shape)) + list(shape)


def around(x: Tensor, dim: int) -> tuple[int, int, int]:
    """Return the sizes of all that is outside an axis, of the axis, and of all that is inside."""
    return math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 :])


def pad_axis(x: Tensor, dim: int, before: int, after: int, value: float = 0) -> Tensor:
    return aten.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - dim) + [before, after], value)


def windows(
    x: Tensor, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> list[Tensor]:
    """Return, for each element of a kernel, what it meets as it slides over the last axes."""
    require(math.prod(kernel) <= MOST_PIECES)
    found = [x]
    for dim, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True)):
        starts = [tap * gap for tap in range(size)]
        ends = [(start, start - starts[-1] or None) for start in starts]
        found = [part(y, dim - len(kernel), *each, step) for y in found for each in ends]
    return found


def per_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = (x.shape[1], *[1] * (x.dim() - 2))
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)
