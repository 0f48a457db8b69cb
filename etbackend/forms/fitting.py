"""Whether a tensor's integers are those that a scheme asks for, and why not."""

from dataclasses import replace

import torch
from torch import Tensor

from etbackend._ir.integers import Quantization
from etbackend.backend.graph import Value
from etbackend.backend.schemes import Integers
from etbackend.forms.form import require

_BIAS = torch.iinfo(torch.int32)
_ROUNDING = 1e-6  # Between a scale in float32 and the same one in float64.


def check_activation(what: str, found: Quantization, wanted: Integers, is_result: bool) -> None:
    _check_kind(what, found, wanted)
    require(not found.scale.dim(), f"{what} has several scales, and the chip's has one")
    # The chip saturates at its own limits. One step at the lower end is within its rounding.
    is_whole = found.min <= wanted.min + 1 and found.max >= wanted.max
    is_inside = found.min >= wanted.min and found.max <= wanted.max
    require(is_inside and (is_whole or not is_result), _ranges(what, found.min, found.max, wanted))


def weight(value: Value, axis: int, wanted: Integers, data: Tensor | None) -> Quantization:
    """Return a weight's quantization in the scheme's form. A coarser scale is repeated."""
    found, what = value.quantization, "its weight"
    assert found is not None
    _check_kind(what, found, wanted)
    low, high = found.min, found.max
    if (low < wanted.min or high > wanted.max) and data is not None:
        low, high = int(data.min()), int(data.max())  # It may not use all of its range.
    require(low >= wanted.min and high <= wanted.max, _ranges(what, low, high, wanted))
    form = stand_in(value, wanted, axis)
    if (found.axis, found.block_size) == (form.axis, form.block_size):
        return replace(form, scale=found.scale, zero_point=found.zero_point)
    coarse, fine = (each.blocks(value.max_shape) for each in (found, form))
    can_repeat = all(large % small == 0 for large, small in zip(coarse, fine, strict=True))
    require(can_repeat, f"{what} has {_granularity(found)}, and the chip's {_granularity(form)}")
    scale, zero_point = found.per_block(value.max_shape, fine)
    shape = form.scale.shape
    return replace(form, scale=scale.reshape(shape), zero_point=zero_point.reshape(shape))


def check_given_weight(value: Value, wanted: Integers) -> None:
    found, what = value.quantization, "its weight"
    assert found is not None
    _check_kind(what, found, wanted)
    fits = found.min >= wanted.min and found.max <= wanted.max
    require(fits, _ranges(what, found.min, found.max, wanted))


def bias(value: Value, x: Quantization, weight: Quantization, groups: int) -> Quantization:
    """Return the quantization of a bias, which is added to the sum of the integers' products.

    Args:
        groups: How many groups of output channels have the weight's scales in common.
    """
    require(not weight.block_size, "its weight has blocks, so its bias has no one scale")
    scale = x.scale * weight.scale
    axis = 0 if scale.dim() else None
    scale = scale if axis is None else scale.repeat(groups)
    fits = len(value.shape) == 1 and (axis is None or value.shape[0] == len(scale))
    require(fits, "its bias does not have one number for each of the weight's output channels")
    zero_point = torch.zeros(scale.shape, dtype=torch.int64)
    return Quantization(torch.int32, scale, zero_point, _BIAS.min, _BIAS.max, axis)


def bias_integers(stored: Tensor, found: Quantization | None, wanted: Quantization) -> Tensor:
    """Return a bias at the scale that the chip needs, from floats or from other integers."""
    if found and not found.zero_point.any() and _are_close(found.scale, wanted.scale):
        return stored.int()
    real = found.dequantize(stored) if found else stored.detach()
    fits = (real.double() / wanted.scale).abs().le(_BIAS.max).all()
    require(fits, "its bias does not fit in int32 at the product of the other two scales")
    return wanted.quantize(real)


def check_same(what: str, found: Quantization, scale: float, zero_point: int, rule: str) -> None:
    is_same = _are_close(found.scale, torch.tensor(scale, dtype=torch.float64))
    require(
        is_same and found.zero_point == zero_point,
        f"{what} has the scale {float(found.scale):.6g} and the zero point {found.zero_point}, "
        f"and the chip {rule} {scale:.6g} and {zero_point}",
    )


def stand_in(value: Value, wanted: Integers, axis: int | None = None) -> Quantization:
    """Return a quantization of this form, with scales of 1, for a value that has none yet."""
    shape: list[int] = []
    block_size = None
    if wanted.block_size and axis is not None:
        size, sizes = wanted.block_size, value.max_shape
        require(
            len(sizes) == 2 and sizes[1 - axis] % size == 0,
            f"its weight of {list(sizes)} does not divide into the chip's blocks of {size}",
        )
        block_size = (1, size) if axis == 0 else (size, 1)
        shape = [whole // part for whole, part in zip(sizes, block_size, strict=True)]
    elif wanted.per == "channel" and axis is not None:
        shape = [value.max_shape[axis]]
    scale, zero_point = torch.ones(shape, dtype=torch.float64), torch.full(shape, wanted.middle)
    axis = axis if len(shape) == 1 else None
    return Quantization(wanted.dtype, scale, zero_point, wanted.min, wanted.max, axis, block_size)


def _check_kind(what: str, found: Quantization, wanted: Integers) -> None:
    names = [str(each.dtype).removeprefix("torch.") for each in (found, wanted)]
    require(found.dtype == wanted.dtype, f"{what} is {names[0]}, and the chip's is {names[1]}")
    require(
        not wanted.symmetric or found.zero_point.eq(wanted.middle).all(),
        f"{what} has a zero point other than {wanted.middle}, and the chip's is symmetric",
    )
    is_usable = found.scale.isfinite().all() and found.scale.gt(0).all()
    require(is_usable, f"{what} has a scale that is not a positive number")


def _ranges(what: str, low: int, high: int, wanted: Integers) -> str:
    return f"{what} runs from {low} to {high}, and the chip's from {wanted.min} to {wanted.max}"


def _granularity(quantization: Quantization) -> str:
    if quantization.block_size:
        return f"blocks of {list(quantization.block_size)}"
    return "one scale" if quantization.axis is None else f"scales along axis {quantization.axis}"


def _are_close(first: Tensor, second: Tensor) -> bool:
    can_compare = first.shape == second.shape or not first.dim()
    return can_compare and torch.allclose(first, second, rtol=_ROUNDING, atol=0)
