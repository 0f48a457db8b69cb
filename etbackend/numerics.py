"""The one comparison of a result with the expected one."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from etbackend._ir.tensors import kind

__all__ = ["Difference", "decibels", "difference"]

MOSTLY_NOISE = 10.0  # In decibels: the error is a third of the signal.
_EXACT = 200.0
_FEWEST_FOR_A_BIAS = 4
_MOST_BIAS, _MOST_BIAS_IN_BFLOAT16 = 5e-3, 1.2e-2


class Difference(NamedTuple):
    """How far a result is from the expected one."""

    error: float
    """The largest finite error, over the largest expected magnitude."""
    problem: str | None
    """None if the two agree within the tolerance."""


def difference(got: Any, want: Any, tolerance: float | None = None) -> Difference:
    """Compare each element with `tolerance` times its own size plus the tensor's typical size.

    The typical size is the median, so that a few huge elements, as in a mask, hide nothing.
    Integers and booleans must be equal. With no `tolerance`, a `steady_bias` is a problem too.
    """
    if not isinstance(got, Tensor) or not isinstance(want, Tensor):
        same = not isinstance(got, Tensor) and not isinstance(want, Tensor) and got == want
        return Difference(0.0, None if same else f"{got!r} where {want!r} is expected")
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return Difference(0.0, f"a {kind(got)} where a {kind(want)} is expected")
    if not want.numel():
        return Difference(0.0, None)
    exact = not (want.is_floating_point() or want.is_complex())
    bias = steady_bias(got, want) if tolerance is None and want.dtype.itemsize == 2 else None
    if tolerance is None:
        tolerance = 1e-4 if exact or torch.finfo(want.dtype).bits > 16 else 2e-2
    wide = torch.complex128 if want.is_complex() else torch.float64
    actual, expected = got.detach().to(wide), want.detach().to(wide)
    sizes = expected.abs().nan_to_num(0.0, 0.0)
    typical = float(sizes[sizes > 0].median()) if sizes.any() else 1.0
    agree = torch.isclose(actual, expected, tolerance, tolerance * typical, equal_nan=True)
    wrong = got != want if exact else ~agree
    errors = (actual - expected).abs()
    error = float(errors.nan_to_num(0.0, 0.0).max()) / (float(sizes.max()) or 1.0)
    if not wrong.any():
        return Difference(error, bias)
    worst = torch.where(wrong, errors.nan_to_num(torch.inf), -1).argmax()
    index = tuple(map(int, torch.unravel_index(worst, want.shape))) if want.dim() else ()
    return Difference(
        error,
        f"{int(wrong.sum()):,} of {want.numel():,} elements differ; at {list(index)} it is "
        f"{got[index].item():.6g}, not {want[index].item():.6g}",
    )


def steady_bias(got: Tensor, want: Tensor) -> str | None:
    """Say so if nearly all the larger elements are off in one direction, as rounding is not.

    The tolerance of 16-bit floats and of dynamic layers is wide enough to hide a wrong scale.
    """
    if not want.is_floating_point():
        return None
    counted = want.isfinite() & (want.abs() >= torch.finfo(want.dtype).tiny)
    actual, expected = got.detach()[counted].double(), want.detach()[counted].double()
    larger = expected.abs() >= expected.abs().median()
    errors, expected = (actual - expected)[larger], expected[larger]
    if expected.unique().numel() < _FEWEST_FOR_A_BIAS:
        return None
    most = _MOST_BIAS_IN_BFLOAT16 if want.dtype == torch.bfloat16 else _MOST_BIAS
    for divisor, words in ((expected, ("small", "large")), (expected.abs(), ("low", "high"))):
        relative = errors / divisor
        typical = float(relative.median())
        if abs(typical) > most and (relative * typical > 0).double().mean() >= 0.9:
            word = words[1] if typical > 0 else words[0]
            return f"it is steadily {abs(typical):.1%} too {word}, which rounding does not explain"
    return None


def decibels(got: Tensor, want: Tensor) -> float:
    """Return the ratio of signal to noise, from -200 to 200, where `want` is finite."""
    finite = want.isfinite()
    actual, expected = got.detach()[finite].double(), want.detach()[finite].double()
    return ratio(float(expected.square().sum()), float((actual - expected).square().sum()))


def ratio(signal: float, noise: float) -> float:
    """Return `decibels` for two sums of squares."""
    if not noise:
        return _EXACT
    if not signal or not math.isfinite(noise):
        return -_EXACT
    return max(-_EXACT, min(_EXACT, 10 * math.log10(signal / noise)))
