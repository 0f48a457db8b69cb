"""The sums that every integer backend needs."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from etbackend._ir.integers import Quantization
from etbackend.backend.graph import Node
from etbackend.errors import EtBackendError

_LONGEST_SHIFT = 62  # A product of two int32 and half of this step still fit in int64.


def fixed_point(real: Tensor | float, bits: int = 31) -> tuple[Tensor, Tensor]:
    """Return a multiplier and a shift, such that `real` is nearest to `multiplier / 2**shift`.

    Both are int32, in the shape of `real`. The multiplier uses all of `bits`, its sign aside,
    unless the shift would pass 62. The shift is at least 1.
    """
    real = torch.as_tensor(real, dtype=torch.float64)
    if not 2 <= bits <= 31 or not real.abs().lt(2 ** (bits - 2)).all():
        raise EtBackendError(
            f"A multiplier has from 2 to 31 bits, and stands for less than 2**(bits - 2). This one "
            f"has {bits}, for {float(real.abs().max()):.6g}. Refuse such scales in a check."
        )
    shift = (bits - torch.frexp(real).exponent).clamp(max=_LONGEST_SHIFT)
    shift -= (real * 2.0 ** shift.double()).round().abs().eq(2**bits).int()  # It rounded up.
    return (real * 2.0 ** shift.double()).round().int(), shift.int()


def rescale(integers: Tensor, multiplier: Tensor | int, shift: Tensor | int) -> Tensor:
    """Return `integers * multiplier / 2**shift` in int64, with a tie rounded up.

    This is what a chip does with a sum and the results of `fixed_point`. It is exact for sums of
    more than 32 bits too, which 16-bit activations have.
    """
    multiplier, shift = (torch.as_tensor(x, dtype=torch.int64) for x in (multiplier, shift))
    # The product may not fit in int64, so it is held as upper * 2**31 + lower.
    wide = integers.long()
    lower = wide.fmod(2**31) * multiplier + (torch.ones_like(shift) << (shift - 1))
    upper = wide.div(2**31, rounding_mode="trunc") * multiplier + (lower >> 31)
    shifted = upper << (31 - shift).clamp(min=0) >> (shift - 31).clamp(min=0)
    return shifted + (lower % 2**31 >> shift)


def lookup_table(
    function: Callable[[Tensor], Tensor], operand: Quantization, result: Quantization
) -> Tensor:
    """Return the result of a unary function for each integer, from `operand.min` up to its `max`.

    Where the function is not defined, the entry stands for 0.
    """
    return _entries(function, torch.arange(operand.min, operand.max + 1), operand, result)


def interpolated_table(
    function: Callable[[Tensor], Tensor], operand: Quantization, result: Quantization
) -> Tensor:
    """Return the 513 entries of a table on int16, as TOSA and Ethos-U have it.

    They are the results for every 128th integer, from -32768 up to 32768.
    """
    if operand.dtype != torch.int16:
        raise EtBackendError(
            f"An interpolated table reads int16, and this operand is {operand.dtype}. Use "
            "lookup_table for it."
        )
    return _entries(function, torch.arange(-(2**15), 2**15 + 1, 128), operand, result)


def interpolate(table: Tensor, integers: Tensor) -> Tensor:
    """Look up int16 in an `interpolated_table`: the low seven bits weigh two neighbours."""
    place = integers.long() + 2**15
    below, above = table.long()[place >> 7], table.long()[(place >> 7) + 1]
    return (below + ((above - below) * (place & 127) + 64 >> 7)).to(table.dtype)


def _entries(
    function: Callable[[Tensor], Tensor],
    integers: Tensor,
    operand: Quantization,
    result: Quantization,
) -> Tensor:
    if operand.scale.dim() or result.scale.dim():
        raise EtBackendError("A table needs one scale for its operand, and one for its result.")
    real = function(operand.dequantize(integers, torch.float64))
    return result.quantize(real.nan_to_num(0.0, math.inf, -math.inf))


def activation_bounds(node: Node) -> tuple[int, int]:
    """Return the least and the greatest integer that a node's result may have.

    Those are the limits of its quantization, narrowed by each `relu`, `relu6`, `hardtanh` or
    `clamp` that it is or that ends its pattern.
    """
    quantization = node.output.quantization
    if quantization is None:
        raise EtBackendError(f"{node.op} has no integer result. Declare it with `quantized`.")
    clamps: list[tuple[float, float]] = []
    for part in node.operators:
        found = _real_bounds(part)
        clamps = [*clamps, found] if found else []
    ends = torch.tensor([-math.inf, math.inf], dtype=torch.float64)
    for low, high in clamps:
        ends = ends.clamp(low, high)
    low, high = quantization.quantize(ends).tolist()
    return low, high


def _real_bounds(node: Node) -> tuple[float, float] | None:
    match node.op:
        case "aten.relu.default":
            return 0, math.inf
        case "aten.relu6.default":
            return 0, 6
        case "aten.hardtanh.default":
            return node.args["min_val"], node.args["max_val"]
        case "aten.clamp.default":
            low, high = node.args["min"], node.args["max"]
            if all(isinstance(each, int | float | None) for each in (low, high)):
                return -math.inf if low is None else low, math.inf if high is None else high
        case op if not op.startswith("aten.clamp."):
            return None
    raise EtBackendError(
        f"The bounds of {node.op} are not numbers that are known ahead of time. Declare "
        '"clamp.default" alone, and refuse bounds that are values in a check.'
    )
