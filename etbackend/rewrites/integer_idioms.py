"""What models spell out with a square or a cube, which no one scale can hold.

Put together again, each has rules that round well, or is an operator of the chip's own.
"""

import math
from typing import Any

import torch
from torch import Tensor

from etbackend._ir import tensors
from etbackend.rewrites.idioms import Either, Pattern, idiom
from etbackend.rewrites.integers import centred, sum_of_products
from etbackend.rewrites.norms import Weight
from etbackend.rewrites.rule import require
from etbackend.rewrites.tools import aten, axes, is_constant, single, static

_TINY = 1e-20  # An epsilon that only keeps a row of zeros finite.


def _either_way(op: str, first: Pattern, second: Pattern) -> Pattern:
    return Either((f"{op}.Tensor", first, second), (f"{op}.Tensor", second, first))


def _squares(x: Pattern, total: str = "mean.dim", keepdim: Pattern = True) -> Pattern:
    power = "pow.Tensor_Scalar", Either(("abs.default", x), x), 2
    return total, Either(power, ("mul.Tensor", x, x)), "dims", keepdim


def _root(x: Pattern) -> Pattern:
    return Either(("sqrt.default", x), ("pow.Tensor_Scalar", x, 0.5))


def _over_the_root(x: Pattern, variance: Pattern) -> Pattern:
    guarded = Either(_either_way("add", variance, "eps"), ("add.Scalar", variance, "eps"))
    root = _root(guarded)
    inverse = ("rsqrt.default", guarded), ("pow.Tensor_Scalar", guarded, -0.5)
    factor = Either(*inverse, ("reciprocal.default", root))
    return Either(_either_way("mul", x, factor), ("div.Tensor", x, root))


_CENTRED = ("sub.Tensor", "x", ("mean.dim", "x", "dims", True))
_VARIANCE = Either(_squares(_CENTRED), ("var.correction", "x", "dims", 0, True))
_OVER_ITS_RMS = _over_the_root("x", _squares("x"))
_CUBIC = _either_way("add", "x", _either_way("mul", ("pow.Tensor_Scalar", "x", 3), "cubic"))
_GATE = _either_way("add", ("tanh.default", _either_way("mul", _CUBIC, "slope")), "one")


@idiom(_over_the_root(_CENTRED, _VARIANCE))
def layer_norm(x: Tensor, dims: list[int], eps: Any) -> Tensor:
    """`layer_norm`"""
    rows, shape, back = _with_axes_last(x, dims)
    return aten.native_layer_norm(rows, shape, None, None, _number(eps, x))[0].permute(back)


@idiom(_either_way("mul", "gain", _OVER_ITS_RMS), _OVER_ITS_RMS)
def rms_norm(x: Tensor, dims: list[int], eps: Any, gain: Weight = None) -> Tensor:
    """`rms_norm`, with its gain if it has one."""
    rows, shape, back = _with_axes_last(x, dims)
    if gain is not None:
        require(is_constant(gain) and list(gain.shape) == shape and back == sorted(back))
    return aten.rms_norm(rows, shape, gain, _number(eps, x)).permute(back)


@idiom(_over_the_root("x", _squares("x", "sum.dim_IntList")))
def unit_vector(x: Tensor, dims: list[int], eps: Any) -> Tensor:
    """`rms_norm`, for a vector over its length."""
    rows, shape, back = _with_axes_last(x, dims)
    count = math.prod(shape)
    return aten.rms_norm(rows, shape, None, _number(eps, x) / count).permute(back) * count**-0.5


@idiom(_root(_squares("x", "sum.dim_IntList", "keepdim")))
def length(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """A product with the vector's own `rms_norm`, for its length, as in `normalize`."""
    return _root_of_squares(x, dims, keepdim, 1)


@idiom(_root(_squares("x", "mean.dim", "keepdim")))
def root_mean_square(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """The same, for the root of a mean of squares."""
    return _root_of_squares(x, dims, keepdim, math.prod(_with_axes_last(x, dims)[1]))


@idiom(_root(("var.correction", "x", "dims", "correction", "keepdim")))
def deviation(x: Tensor, dims: list[int], correction: float | None, keepdim: bool) -> Tensor:
    """The same, for `std`."""
    freedom = math.prod(_with_axes_last(x, dims)[1]) - (1 if correction is None else correction)
    require(freedom > 0)
    return _root_of_squares(centred(x, axes(x, dims)), dims, keepdim, freedom)


@idiom(_either_way("mul", _either_way("mul", "x", "half"), _GATE))
def gelu(x: Tensor, **numbers: Tensor) -> Tensor:
    """`gelu`, in its form with `tanh`."""
    wanted = {"half": 0.5, "one": 1, "cubic": 0.044715, "slope": math.sqrt(2 / math.pi)}
    require(all(math.isclose(single(numbers[k], x), v, rel_tol=1e-6) for k, v in wanted.items()))
    return aten.gelu(x, approximate="tanh")


def _root_of_squares(x: Tensor, dims: list[int], keepdim: bool, divisor: float) -> Tensor:
    """Return sqrt(sum(x²) / divisor). The sum of x times x / rms is the count times the rms."""
    rows, shape, _ = _with_axes_last(x, dims)
    count, dims = math.prod(shape), axes(x, dims)
    total = sum_of_products(rows, aten.rms_norm(rows, shape, None, _TINY), len(shape))
    sizes = [1 if dim in dims else n for dim, n in enumerate(x.shape) if keepdim or dim not in dims]
    return total.reshape(sizes) * (count * divisor) ** -0.5


def _with_axes_last(x: Tensor, dims: list[int]) -> tuple[Tensor, list[int], list[int]]:
    """Also return the sizes of those axes, and the order that puts them back."""
    require(x.dtype == torch.float32)
    dims = axes(x, dims)
    order = [dim for dim in range(x.dim()) if dim not in dims] + dims
    static(*(shape := [x.shape[dim] for dim in dims]))
    return x.permute(order), shape, list(tensors.inverse(order))


def _number(given: Any, beside: Tensor) -> float:
    return single(given, beside) if isinstance(given, Tensor) else given


NORMS = (layer_norm, rms_norm, unit_vector, length, root_mean_square, deviation)
ALL = (*NORMS, gelu)
