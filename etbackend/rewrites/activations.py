"""Rules for activation functions."""

import math
from typing import Any

import torch
from torch import Tensor

from etbackend.rewrites.rule import NUMBERS, WIDE, require, rule
from etbackend.rewrites.tools import aten, is_known, number, polynomial

_FLOAT32 = (torch.float32,)
# A minimax fit of P in erf(x) = tanh(x P(x²)), within 1e-7. It keeps rising, so it needs no clamp.
_ERF = [1.12837927, 0.102769055, -1.9182709e-4, -6.19789422e-4]
_ERF += [8.76398096e-5, -5.6690182e-6, 1.41893147e-7]
_GELU = (math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi))
_REACH_OF_THE_SERIES = {torch.float64: 2**-6, torch.float32: 2**-3}
_COARSE = "results near 0 have the absolute precision of those near 1"


@rule("relu.default", dtypes=NUMBERS)
def relu_as_maximum(x: Tensor) -> Tensor:
    """`maximum(x, 0)`"""
    return x.maximum(number(0, x))


@rule("relu.default", dtypes=NUMBERS)
def relu_as_clamp(x: Tensor) -> Tensor:
    """`clamp(x, 0)`"""
    return x.clamp(0)


@rule("hardtanh.default")
def hardtanh_as_clamp(x: Tensor, low: float, high: float) -> Tensor:
    """`clamp`"""
    return x.clamp(low, high)


@rule("hardtanh.default")
def hardtanh_as_relu6(x: Tensor, low: float, high: float) -> Tensor:
    """`relu6`, if the bounds are 0 and 6."""
    require((low, high) == (0, 6))
    return aten.relu6(x)


@rule("clamp.default", dtypes=NUMBERS)
def clamp_as_relu(x: Tensor, low: Any, high: Any) -> Tensor:
    """`relu`, if the only bound is 0."""
    require((low, high) in ((0, None), (None, 0)))
    return x.relu() if high is None else -(-x).relu()


@rule("clamp.default")
def clamp_as_hardtanh(x: Tensor, low: Any, high: Any) -> Tensor:
    """`hardtanh`"""
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    require(low <= high)
    return aten.hardtanh(x, low, high)


@rule("clamp.default")
def clamp_away_from_zero(x: Tensor, low: Any, high: Any) -> Tensor:
    """`relu(x - low) + low` for a lone bound above 0, and the like for one below 0."""
    if high is None:
        require(0 < low < math.inf)
        return (x + -low).relu() + low
    require(low is None and -math.inf < high < 0)
    return -(-x + high).relu() + high


@rule("clamp.default", "hardtanh.default", dtypes=WIDE)
def clamp_between_near_bounds(x: Tensor, low: Any, high: Any) -> Tensor:
    """Two `relu`, for bounds of one sign that are within a factor of 16."""
    require(low and high and 1 / 16 <= low / high <= 16)
    return clamp_from_relu.function(x, low, high)


@rule("clamp.default", "hardtanh.default", in_integers=True)
def clamp_by_correcting(x: Tensor, low: Any, high: Any) -> Tensor:
    """`x + relu(low - x) - relu(x - high)`, if it is to be quantized."""
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    require(low <= high and (math.isfinite(low) or math.isfinite(high)))
    if math.isfinite(low):
        x = x + (-x + low).relu() if low else x.relu()
    return x - (x + -high).relu() if math.isfinite(high) else x


@rule(
    "clamp.default", "hardtanh.default", limit="results have the absolute precision of the bounds"
)
def clamp_from_relu(x: Tensor, low: Any, high: Any) -> Tensor:
    """`low + relu(high - low - relu(high - x))`"""
    require(None not in (low, high) and 0 <= high - low < math.inf)
    above = (-(-x + high).relu() + (high - low)).relu()
    return above + low if low else above


@rule("leaky_relu.default")
def leaky_relu_as_maximum(x: Tensor, slope: float) -> Tensor:
    """`maximum(x, x * slope)`"""
    require(0 < slope <= 1)
    return x.maximum(x * slope)


@rule("leaky_relu.default")
def leaky_relu_in_halves(x: Tensor, slope: float) -> Tensor:
    """`relu(x) + clamp(x, max=0) * slope`"""
    require(math.isfinite(slope))
    return x.relu() + x.clamp(max=0) * slope


@rule("_prelu_kernel.default", reads_values=True)
def prelu_in_halves(x: Tensor, weight: Tensor) -> Tensor:
    """`relu(x) + clamp(x, max=0) * weight`, for a finite constant weight."""
    require(is_known(weight) and weight.isfinite().all())
    return x.relu() + x.clamp(max=0) * weight


@rule("elu.default")
def elu_in_halves(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    """`relu(x) + expm1(clamp(x, max=0)) * alpha`"""
    return x.relu() * scale + (x.clamp(max=0) * input_scale).expm1() * (alpha * scale)


@rule("softplus.default")
def softplus_without_overflow(x: Tensor, beta: float, threshold: float) -> Tensor:
    """`relu(x) + log1p(exp(-abs(x)))`, if the threshold is too high to matter."""
    return x.relu() + _decay(x, beta, threshold).log1p() * (1 / beta)


@rule("softplus.default", dtypes=_FLOAT32)
def softplus_from_series(x: Tensor, beta: float, threshold: float) -> Tensor:
    """The same, with a series in place of the logarithm."""
    decay = _decay(x, beta, threshold)
    z = decay * (decay + 2).reciprocal()  # log1p(decay) = 2 atanh(z), and z is at most a third.
    return x.relu() + z * polynomial(z * z, [2 / (beta * odd) for odd in range(1, 14, 2)])


def _decay(x: Tensor, beta: float, threshold: float) -> Tensor:
    require(x.dtype in WIDE or beta == 1)
    require(beta > 0 and threshold >= -math.log(max(torch.finfo(x.dtype).eps, 1e-8)))
    return (x.abs() * -beta).exp()


@rule("softshrink.default")
def softshrink_as_clamp(x: Tensor, margin: float) -> Tensor:
    """`x - clamp(x, -margin, margin)`"""
    return x - x.clamp(-margin, margin)


@rule("sigmoid.default")
def sigmoid_from_exp(x: Tensor) -> Tensor:
    """`reciprocal(exp(-x) + 1)`"""
    return ((-x).exp() + 1).reciprocal()


@rule("sigmoid.default", limit=_COARSE, in_integers=True, adds_an_offset=True)
def sigmoid_from_tanh(x: Tensor) -> Tensor:
    """`tanh(x / 2) / 2 + 0.5`"""
    return (x * 0.5).tanh() * 0.5 + 0.5


@rule("tanh.default")
def tanh_from_series(x: Tensor) -> Tensor:
    """A series near 0, and `sigmoid` beyond it."""
    reach = _REACH_OF_THE_SERIES.get(x.dtype, 0.5)
    small = x.clamp(-reach, reach)
    beyond = ((x * 2).sigmoid() - (small * 2).sigmoid()) * 2
    return small * polynomial(small * small, (1, -1 / 3, 2 / 15)) + beyond


@rule("tanh.default", limit=_COARSE, in_integers=True, adds_an_offset=True)
def tanh_from_sigmoid(x: Tensor) -> Tensor:
    """`sigmoid(2 * x) * 2 - 1`"""
    return (x * 2).sigmoid() * 2 + -1


@rule("exp.default", dtypes=WIDE)
def exp_from_sigmoid(x: Tensor) -> Tensor:
    """`sigmoid(x) * reciprocal(sigmoid(-x))`"""
    return x.sigmoid() * (-x).sigmoid().reciprocal()


@rule("erf.default", dtypes=_FLOAT32)
def erf_from_tanh(x: Tensor) -> Tensor:
    """`tanh` of a polynomial."""
    return (x * polynomial(x * x, _ERF)).tanh()


@rule("gelu.default")
def gelu_by_definition(x: Tensor, *, approximate: str) -> Tensor:
    """Its definition, with `erf` or `tanh`."""
    if approximate == "tanh":
        return x * ((x * polynomial(x * x, _GELU)).tanh() * 0.5 + 0.5)
    return x * ((x * math.sqrt(0.5)).erf() * 0.5 + 0.5)


@rule("gelu.default", dtypes=_FLOAT32)
def gelu_from_sigmoid(x: Tensor, *, approximate: str) -> Tensor:
    """`x`, times the `sigmoid` of a polynomial."""
    exact = [coefficient * 0.5 ** (power + 0.5) for power, coefficient in enumerate(_ERF)]
    doubled = [2 * coefficient for coefficient in (_GELU if approximate == "tanh" else exact)]
    return x * (x * polynomial(x * x, doubled)).sigmoid()
