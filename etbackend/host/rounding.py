"""Divisions, powers, shifts and scales that the host rounds in another way than PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor

from etbackend._compat import exir
from etbackend.host.correction import Case, correction

Operand = Tensor | int | float
_ROUNDED_DIVISIONS = "div.Tensor_mode", "div.Scalar_mode"


def _in_integers(case: Case) -> bool:
    return case.in_integers


def _truncates(case: Case, *dtypes: torch.dtype) -> bool:
    return case.named.get("rounding_mode", "trunc") == "trunc" and case.result.dtype in dtypes


def _truncates_halves(case: Case) -> bool:
    divisor = case.named["other"]
    is_whole_tensor = isinstance(divisor, Tensor) and math.prod(exir.largest_shape(divisor)) > 1
    return is_whole_tensor and _truncates(case, torch.float16, torch.bfloat16)


def _may_shift_too_far(case: Case) -> bool:
    count = case.named["other"]
    return not isinstance(count, int) or not 0 <= count < bits(case.result)


def _has_fractions(case: Case) -> bool:
    return case.in_integers and any(isinstance(each, float) for each in case.args)


@correction("remainder", when=_in_integers)
def remainder(x: Tensor, divisor: Operand) -> Tensor:
    """The kernel gives the dividend's sign."""
    return x - x // divisor * divisor


@correction("fmod", when=lambda case: _truncates(case, torch.int64))
def fmod(x: Tensor, divisor: Operand) -> Tensor:
    """The kernel computes in float64, which holds 53 bits."""
    return x - _truncated(x, divisor) * divisor


@correction(*_ROUNDED_DIVISIONS, when=lambda case: _truncates(case, torch.int64))
def trunc_divide(x: Tensor, divisor: Operand, **_: object) -> Tensor:
    return _truncated(x, divisor)


def _truncated(x: Tensor, divisor: Operand) -> Tensor:
    floor = x // divisor
    return floor + ((floor < 0) & (floor * divisor != x))


@correction("div.Tensor_mode", when=_truncates_halves)
def trunc_divide_halves(x: Tensor, divisor: Tensor, **_: object) -> Tensor:
    """PyTorch rounds the quotient to 16 bits first, which can reach an integer."""
    return (x / divisor).trunc()


@correction("pow", when=_in_integers)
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


@correction("ceil", "floor", "round", "trunc", when=_in_integers)
def already_whole(x: Tensor) -> Tensor:
    """The kernels round an integer by way of a float, which loses its low bits."""
    return x + 0


@correction("bitwise_left_shift", when=_may_shift_too_far)
def shift_left(x: Tensor, count: Any) -> Tensor:
    """The kernels take the count modulo the width, where PyTorch shifts every bit out."""
    shifted = torch.bitwise_left_shift(x, count)
    return shifted * ((count >= 0) & (count < bits(shifted)))


@correction("bitwise_right_shift", when=_may_shift_too_far)
def shift_right(x: Tensor, count: Any) -> Tensor:
    shifted = torch.bitwise_right_shift(x, count)
    fits = torch.as_tensor((count >= 0) & (count < bits(shifted)))
    return torch.where(fits, shifted, -(x < 0).to(shifted.dtype))


@correction("arange.start", "arange.start_step", when=_has_fractions)
def whole_range(start: float, end: float, step: float = 1, *, dtype: Any, **_: object) -> Tensor:
    """PyTorch drops the fractions of `start` and `step`, and the kernel those of the results."""
    count = torch.ops.aten.arange.start_step(start, end, step, dtype=dtype).shape[0]
    return (torch.arange(count) * math.trunc(step) + math.trunc(start)).to(dtype)


@correction("quantized_decomposed.choose_qparams.tensor")
def choose_qparams(x: Tensor, least: int, most: int, eps: float, _: object) -> tuple[Tensor, ...]:
    """The kernel has a smallest scale of its own, and ignores `eps`."""
    low = x.flatten().amin(0, keepdim=True).clamp(max=0)
    high = x.flatten().amax(0, keepdim=True).clamp(min=0)
    scale = ((high - low) / (most - least)).float().clamp(min=eps)
    zero_point = (least - (low / scale).round()).clamp(least, most)
    return scale.double(), zero_point.long()


per_token_qparams = correction("choose_qparams_per_token_asymmetric.default")(
    exir.per_token_qparams
)


def bits(tensor: Tensor) -> int:
    return 8 * tensor.dtype.itemsize
