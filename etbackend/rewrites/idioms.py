"""Rules for several nodes at once: what `to_edge` took apart, and what a layer can absorb.

`to_edge` writes some float functions with booleans, which few chips have. Put together again,
they have rules that need none.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from etbackend.rewrites.convolutions import Convolution
from etbackend.rewrites.norms import Weight, scale_and_shift
from etbackend.rewrites.rule import Rule, require
from etbackend.rewrites.tools import aten, axes, is_constant, is_known, single

Pattern = Any
"""A value, a name to bind, "_" for anything, or a tuple of an operator and its arguments' patterns.

The arguments that a tuple leaves out must have their defaults, or say where a result is kept.
"""


class Either:
    """A pattern that is the first of several to match."""

    def __init__(self, *patterns: Pattern) -> None:
        self.patterns = patterns


@dataclass(frozen=True)
class Idiom:
    rule: Rule
    """Its function takes what the names in a pattern are bound to."""
    patterns: tuple[Pattern, ...]


def idiom(*patterns: Pattern, **options: Any) -> Callable[[Callable[..., Any]], Idiom]:
    return lambda function: Idiom(Rule(function, **options), patterns)


def _positive(x: Pattern, otherwise: Pattern, than: Pattern = 0) -> Pattern:
    return "where.self", ("gt.Scalar", x, than), "x", otherwise


def _normalized(layer: Pattern) -> Pattern:
    operands = "gain", "offset", "mean", "variance", "_", "eps"
    return "_native_batch_norm_legit_no_training.default", layer, *operands


def _log_of_sum(top: Pattern, finish: Callable[[Pattern], Pattern]) -> Pattern:
    finite = ("where.self", ("eq.Scalar", ("abs.default", top), math.inf), "zero", top)
    total = ("sum.dim_IntList", ("exp.default", ("sub.Tensor", "x", finite)), "dims", "keepdim")
    return "add.Tensor", ("log.default", total), finish(finite)


_ALIVE = ("any.dim", ("logical_not.default", ("eq.Scalar", "x", -math.inf)), "dim", True)
_SOFTMAX = Either(("_softmax.default", "x", "dim", False), ("softmax.int", "x", "dim"))
_SCALED = ("mul.Tensor", "x", "beta")
_SOFT = ("div.Tensor", ("log1p.default", ("exp.default", _SCALED)), "divisor")
_TRANSPOSED = ("permute_copy.default", "weight", [1, 0])
_TOP = ("amax.default", "x", "dims", True)
_SETTINGS = Convolution._fields[1:]


@idiom(
    ("where.self", ("logical_not.default", _ALIVE), ("full_like.default", "_", 0), _SOFTMAX),
    ("where.self", ("logical_not.default", _ALIVE), "zeros", _SOFTMAX),
)
def safe_softmax(x: Tensor, dim: int, zeros: Weight = None) -> Tensor:
    """`_safe_softmax`, the softmax inside attention."""
    require(zeros is None or (is_known(zeros) and not zeros.any()))
    return aten._safe_softmax(x, dim)


@idiom(
    _positive("x", ("log1p.default", ("exp.default", "x")), "threshold"),
    _positive(_SCALED, _SOFT, "threshold"),
)
def softplus(x: Tensor, threshold: float, beta: Any = None, divisor: Any = None) -> Tensor:
    """`softplus`, which is also inside `mish`."""
    require(beta is None or single(beta, x) == single(divisor, x))
    return aten.softplus(x, 1 if beta is None else beta.item(), threshold)


@idiom(("log1p.default", ("exp.default", ("neg.default", ("abs.default", "x")))))
def log_sigmoid_tail(x: Tensor) -> Tensor:
    """`softplus(-abs(x))`, which is inside `logsigmoid`."""
    return aten.softplus(-x.abs())


@idiom(
    _positive("x", ("mul.Tensor", "weight", "x")),
    _positive("x", ("mul.Tensor", "x", "weight")),
    reads_values=True,
)
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    """`prelu`"""
    return aten._prelu_kernel(x, weight)


@idiom(
    _positive("x", ("expm1.default", "x")),
    _positive("x", ("mul.Tensor", ("expm1.default", ("div.Tensor", "x", "width")), "alpha")),
)
def celu(x: Tensor, width: Weight = None, alpha: Weight = None) -> Tensor:
    """`elu`, for `celu`."""
    divisor, factor = (1 if each is None else single(each, x) for each in (width, alpha))
    require(divisor)
    return aten.elu(x, factor, 1, 1 / divisor)


@idiom(("mul.Tensor", "x", ("sigmoid.default", "x")))
def silu(x: Tensor) -> Tensor:
    """`silu`"""
    return aten.silu(x)


@idiom(
    _log_of_sum(_TOP, lambda top: top),
    _log_of_sum(_TOP, lambda top: ("squeeze_copy.dims", top, "dims")),
)
def logsumexp(x: Tensor, dims: list[int], keepdim: bool, zero: Tensor) -> Tensor:
    """`logsumexp`"""
    require(single(zero, x) == 0)
    return aten.logsumexp(x, axes(x, dims), keepdim)


@idiom(("mm.default", "x", _TRANSPOSED), ("addmm.default", "bias", "x", _TRANSPOSED))
def linear(x: Tensor, weight: Tensor, bias: Weight = None) -> Tensor:
    """`linear`, for a product with a transposed weight."""
    require(is_constant(weight) and (bias is None or bias.shape == weight.shape[:1]))
    return aten.linear(x, weight, bias)


@idiom(("convolution.default", ("constant_pad_nd.default", "x", "pad", 0), *_SETTINGS))
def pad_into_convolution(x: Tensor, pad: list[int], **settings: Any) -> Tensor:
    """A convolution with more padding, for zeros on both sides before it."""
    c = Convolution.of((x, *map(settings.get, _SETTINGS)))
    edges = [*pad, *[0] * (2 * len(c.kernel) - len(pad))]
    require(not c.transposed and len(edges) == 2 * len(c.kernel))
    require(edges[::2] == edges[1::2] and min(edges) >= 0)
    return c.run(padding=[a + b for a, b in zip(c.padding, reversed(edges[::2]), strict=True)])


@idiom(_normalized(("convolution.default", "x", *_SETTINGS)))
def batch_norm_into_convolution(
    x: Tensor, gain: Weight, offset: Weight, mean: Tensor, variance: Tensor, eps: float, **rest: Any
) -> Tensor:
    """A convolution with other weights, for a batch norm after it."""
    c = Convolution.of((x, *map(rest.get, _SETTINGS)))
    scale, shift = scale_and_shift(gain, offset, mean, variance, eps)
    if c.transposed:
        rows = c.weight.reshape(c.groups, -1, c.weight.shape[1], math.prod(c.kernel))
        weight = rows.to(scale.dtype) * scale.reshape(c.groups, 1, -1, 1)
    else:
        weight = c.weight.flatten(1).to(scale.dtype) * scale.reshape(-1, 1)
    bias = shift if c.bias is None else c.bias.to(scale.dtype) * scale + shift
    require(is_constant(weight) and is_constant(bias))
    return c.run(weight=weight.reshape(c.weight.shape).to(x.dtype), bias=bias.to(x.dtype))


@idiom(
    _normalized(("linear.default", "x", "weight", "bias")),
    _normalized(("addmm.default", "bias", "x", "columns")),
    _normalized(("mm.default", "x", "columns")),
)
def batch_norm_into_linear(
    x: Tensor, gain: Weight, offset: Weight, mean: Tensor, variance: Tensor, eps: float, **rest: Any
) -> Tensor:
    """A `linear` or an `addmm` with other weights, for a batch norm of its features."""
    require(x.dim() == 2)
    scale, shift = scale_and_shift(gain, offset, mean, variance, eps)
    is_linear, bias = "weight" in rest, rest.get("bias")
    weight = rest["weight"] * scale[:, None] if is_linear else rest["columns"] * scale
    weight, bias = weight.to(x.dtype), (shift if bias is None else bias * scale + shift).to(x.dtype)
    require(is_constant(weight) and is_constant(bias))
    return aten.linear(x, weight, bias) if is_linear else aten.addmm(bias, x, weight)


RECOVERED = (safe_softmax, softplus, log_sigmoid_tail, prelu, celu, silu, logsumexp, linear)
ABSORBED = (pad_into_convolution, batch_norm_into_convolution, batch_norm_into_linear)
