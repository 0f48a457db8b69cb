"""Divisions, powers, shifts and scales that the host rounds in another way than PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor

Operand = Tensor | int | float


def remainder(x: Tensor, divisor: Operand) -> Tensor:
    """The kernel gives the dividend's sign."""
    return x - x // divisor * divisor


def fmod(x: Tensor, divisor: Operand) -> Tensor:
    return x - trunc_divide(x, divisor) * divisor


def trunc_divide(x: Tensor, divisor: Operand, **_: object) -> Tensor:
    floor = x // divisor
    return floor + ((floor < 0) & (floor * divisor != x))


def trunc_divide_halves(x: Tensor, divisor: Tensor, **_: object) -> Tensor:
    """PyTorch rounds the quotient to 16 bits first, which can reach an integer."""
    return (x / divisor).trunc()


def power(base: Operand, exponent: Operand) -> Tensor:
    """The kernel goes by way of float64. This multiplies repeated squares instead."""
    dtype = torch.result_type(base, exponent)
    count = exponent.bit_length() if isinstance(exponent, int) else torch.iinfo(dtype).bits
    first, wanted = (torch.as_tensor(x).long().unsqueeze(-1) for x in (base, exponent))
    squares = [first]
    for _ in range(count - 1):
        squares.append(squares[-1] * squares[-1])
    is_picked = torch.bitwise_right_shift(wanted, torch.arange(len(squares))).bitwise_and(1) == 1
    factors = torch.where(is_picked, torch.cat(squares, -1), 1)
    return (factors * ((wanted >= 0) | (first.abs() == 1))).prod(-1).to(dtype)


def already_whole(x: Tensor) -> Tensor:
    """The kernels round an integer by way of a float, which loses its low bits."""
    return x + 0


def shift_left(x: Tensor, count: Any) -> Tensor:
    """The kernels take the count modulo the width, where PyTorch shifts every bit out."""
    shifted = torch.bitwise_left_shift(x, count)
    return shifted * ((count >= 0) & (count < bits(shifted)))


def shift_right(x: Tensor, count: Any) -> Tensor:
    shifted = torch.bitwise_right_shift(x, count)
    fits = torch.as_tensor((count >= 0) & (count < bits(shifted)))
    return torch.where(fits, shifted, -(x < 0).to(shifted.dtype))


def whole_range(start: float, end: float, step: float = 1, *, dtype: Any, **_: object) -> Tensor:
    """PyTorch drops the fractions of `start` and `step`, and the kernel those of the results."""
    count = torch.ops.aten.arange.start_step(start, end, step, dtype=dtype).shape[0]
    return (torch.arange(count) * math.trunc(step) + math.trunc(start)).to(dtype)


def choose_qparams(x: Tensor, least: int, most: int, eps: float, _: object) -> tuple[Tensor, ...]:
    """The kernel has a smallest scale of its own, and ignores `eps`."""
    low = x.flatten().amin(0, keepdim=True).clamp(max=0)
    high = x.flatten().amax(0, keepdim=True).clamp(min=0)
    scale = ((high - low) / (most - least)).float().clamp(min=eps)
    zero_point = (least - (low / scale).round()).clamp(least, most)
    return scale.double(), zero_point.long()


def bits(tensor: Tensor) -> int:
    return 8 * tensor.dtype.itemsize
