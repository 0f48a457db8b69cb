"""What models spell out with a square or a cube, which no one scale can hold.

Put together again, each has rules that round well, or is an operator of the chip's own.
"""

import math
from typing import Any

import torch
from torch import Tensor

from etbackend.rewrites.idioms import Either, Pattern, idiom
from etbackend.rewrites.norms import Weight
from etbackend.rewrites.rule import require
from etbackend.rewrites.tools import aten, axes, is_constant, single, static


def _either_way(op: str, first: Pattern, second: Pattern) -> Pattern:
    return Either((f"{op}.Tensor", first, second), (f"{op}.Tensor", second, first))


def _mean_square(x: Pattern) -> Pattern:
    return "mean.dim", Either(("pow.Tensor_Scalar", x, 2), ("mul.Tensor", x, x)), "dims", True


def _over_the_root(x: Pattern, variance: Pattern) -> Pattern:
    guarded = Either(_either_way("add", variance, "eps"), ("add.Scalar", variance, "eps"))
    root = Either(("sqrt.default", guarded), ("pow.Tensor_Scalar", guarded, 0.5))
    inverse = ("rsqrt.default", guarded), ("pow.Tensor_Scalar", guarded, -0.5)
    factor = Either(*inverse, ("reciprocal.default", root))
    return Either(_either_way("mul", x, factor), ("div.Tensor", x, root))


_CENTRED = ("sub.Tensor", "x", ("mean.dim", "x", "dims", True))
_VARIANCE = Either(_mean_square(_CENTRED), ("var.correction", "x", "dims", 0, True))
_OVER_ITS_RMS = _over_the_root("x", _mean_square("x"))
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


@idiom(_either_way("mul", _either_way("mul", "x", "half"), _GATE))
def gelu(x: Tensor, **numbers: Tensor) -> Tensor:
    """`gelu`, in its form with `tanh`."""
    wanted = {"half": 0.5, "one": 1, "cubic": 0.044715, "slope": math.sqrt(2 / math.pi)}
    require(all(math.isclose(single(numbers[k], x), v, rel_tol=1e-6) for k, v in wanted.items()))
    return aten.gelu(x, approximate="tanh")


def _with_axes_last(x: Tensor, dims: list[int]) -> tuple[Tensor, list[int], list[int]]:
    """Also return the sizes of those axes, and the order that puts them back."""
    require(x.dtype == torch.float32)
    dims = axes(x, dims)
    order = [dim for dim in range(x.dim()) if dim not in dims] + dims
    static(*(shape := [x.shape[dim] for dim in dims]))
    return x.permute(order), shape, list(map(order.index, range(x.dim())))


def _number(given: Any, beside: Tensor) -> float:
    return single(given, beside) if isinstance(given, Tensor) else given


NORMS = (layer_norm, rms_norm)
ALL = (*NORMS, gelu)
