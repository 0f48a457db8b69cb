"""Rules for numbers, signs, quotients, powers and extremes."""

import math
from typing import Any

import torch
from torch import Tensor

from etbackend._compat import OpOverload
from etbackend.rewrites.rule import (
    ANY,
    LONG_RANGE,
    NUMBERS,
    WIDE,
    Arguments,
    general,
    require,
    rule,
)
from etbackend.rewrites.tools import aten, is_constant, is_known, losing, number, single

_BINARY = ("add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge", "remainder", "fmod")
_ROOTS = {"aten.sqrt.default": 0.5, "aten.rsqrt.default": -0.5, "aten.reciprocal.default": -1}


@general(*(f"{name}.Scalar" for name in _BINARY), dtypes=NUMBERS)
def number_as_tensor(op: OpOverload, args: Arguments) -> Tensor:
    """The same, with the number as a constant tensor."""
    return op.overloadpacket.Tensor(**args | {"other": number(args["other"], args["self"])})


@general(*(f"{name}.Tensor" for name in _BINARY), dtypes=NUMBERS)
def tensor_as_number(op: OpOverload, args: Arguments) -> Tensor:
    """The same, with a constant of one element as a number."""
    return op.overloadpacket.Scalar(**args | {"other": single(args["other"], args["self"])})


@general("add.Tensor", "mul.Tensor", "maximum", "minimum", dtypes=ANY, adapts=True)
def constant_second(op: OpOverload, args: Arguments) -> Tensor:
    """The same, with the constant as the second operand."""
    require(is_constant(args["self"]) and args.get("alpha", 1) == 1)
    return op(args["other"], args["self"])


@general("add.Tensor", "sub.Tensor", dtypes=WIDE)
def without_alpha(op: OpOverload, args: Arguments) -> Tensor:
    """A multiplication in place of `alpha`."""
    require(args["alpha"] != 1)
    return op(args["self"], args["other"] * args["alpha"])


@rule("sub.Tensor", dtypes=NUMBERS)
def sub_as_add(x: Tensor, other: Tensor) -> Tensor:
    """`x + -y`"""
    return x + -other


@rule("add.Tensor", dtypes=NUMBERS)
def add_as_sub(x: Tensor, other: Tensor) -> Tensor:
    """`x - -y`"""
    return x - -other


@rule("neg.default", dtypes=NUMBERS)
def neg_as_mul(x: Tensor) -> Tensor:
    """`x * -1`"""
    return x * -1


@rule("neg.default")
def neg_as_sub(x: Tensor) -> Tensor:
    """`-0.0 - x`"""
    return number(-0.0, x) - x


@rule("div.Tensor", reads_values=True)
def div_by_constant(x: Tensor, other: Tensor) -> Tensor:
    """A multiplication by a constant's reciprocal, if the dtype can hold that."""
    require(is_known(other))
    factor, limits = other.reciprocal(), torch.finfo(other.dtype)
    is_normal = (factor.abs() >= limits.tiny) & (factor.abs() <= limits.max)
    require((is_normal | (other == 0) | other.isinf()).all())
    return x * factor


@rule("div.Tensor", dtypes=LONG_RANGE)
def div_by_scaled_reciprocal(x: Tensor, other: Tensor) -> Tensor:
    """A multiplication by the reciprocal, of a divisor that is scaled up if that would overflow."""
    limits = torch.finfo(x.dtype)
    root = other.reciprocal() * limits.max**-0.5
    scale = (root * root).clamp(1, 2 / limits.eps)
    return x * (other * scale).reciprocal() * scale


@rule("div.Tensor", dtypes=LONG_RANGE)
def div_by_two_reciprocals(x: Tensor, other: Tensor) -> Tensor:
    """The same, with another reciprocal in place of the clamp that bounds the scale."""
    limits = torch.finfo(x.dtype)
    size = other * (limits.eps / limits.tiny)
    scale = (size * size + limits.eps / 2).reciprocal() + 1
    return x * (other * scale).reciprocal() * scale


@rule(
    "div.Tensor",
    dtypes=LONG_RANGE,
    limit="it overflows where the divisor is subnormal",
    in_integers=True,
)
def div_by_reciprocal(x: Tensor, other: Tensor) -> Tensor:
    """`x * reciprocal(y)`"""
    return x * (other.reciprocal() if is_constant(other) else losing(other.reciprocal(), 11))


@rule("reciprocal.default")
def reciprocal_as_div(x: Tensor) -> Tensor:
    """`1 / x`"""
    return number(1, x) / x


@rule("sqrt.default")
def sqrt_from_rsqrt(x: Tensor) -> Tensor:
    """`reciprocal(rsqrt(x))`"""
    return x.rsqrt().reciprocal()


@rule("rsqrt.default")
def rsqrt_from_sqrt(x: Tensor) -> Tensor:
    """`reciprocal(sqrt(x))`"""
    return x.sqrt().reciprocal()


@general(*_ROOTS, dtypes=WIDE)
def root_as_power(op: OpOverload, args: Arguments) -> Tensor:
    """`pow`"""
    return args["self"].pow(_ROOTS[str(op)])


@rule("pow.Tensor_Scalar", dtypes=WIDE)
def power_as_root(x: Tensor, exponent: float) -> Tensor:
    """`sqrt` or `rsqrt`"""
    require(abs(exponent) == 0.5)
    return x.sqrt() if exponent > 0 else x.rsqrt()


@rule("pow.Tensor_Scalar")
def power_by_multiplying(x: Tensor, exponent: float) -> Tensor:
    """Multiplications, for a small whole exponent."""
    require(abs(exponent) in range(1, 17 if x.dtype in WIDE else 4))
    base = result = x if exponent > 0 else x.reciprocal()
    for bit in f"{int(abs(exponent)):b}"[1:]:
        result = result * result * base if bit == "1" else result * result
    return result


@rule("pow.Tensor_Scalar", dtypes=WIDE, limit="minus infinity gives NaN", in_integers=True)
def power_from_log(x: Tensor, exponent: float) -> Tensor:
    """`exp(log(x) * exponent)`, for an exponent that is not whole."""
    require(math.isfinite(exponent) and exponent % 1)
    return (x.log() * exponent).exp()


@rule("pow.Tensor_Scalar", dtypes=WIDE, needs_nan=True)
def power_from_guarded_log(x: Tensor, exponent: float) -> Tensor:
    """The same, after a `maximum` that turns minus infinity into infinity, as `pow` does."""
    if abs(exponent) != 0.5:  # These are roots, which make NaN of it.
        x = x.maximum(x * -0.25 + -torch.finfo(x.dtype).max / 2)
    return power_from_log.function(x, exponent)


@general("pow.Tensor_Scalar", "pow.Tensor_Tensor", dtypes=WIDE)
def other_exponent(op: OpOverload, args: Arguments) -> Tensor:
    """The exponent as a tensor, or as a number."""
    x, exponent = args.values()
    value = single(exponent, x) if isinstance(exponent, Tensor) else exponent
    require(abs(value) != 0.5)  # As a number it means a root, which differs at minus infinity.
    return x.pow(value if isinstance(exponent, Tensor) else number(value, x))


@rule("pow.Scalar", dtypes=WIDE)
def power_as_exp(base: float, x: Tensor) -> Tensor:
    """`exp(x * log(base))`"""
    require(0 < base < math.inf and base != 1)
    return (x * math.log(base)).exp()


@rule("exp2.default", dtypes=WIDE)
def exp2_as_exp(x: Tensor) -> Tensor:
    """`exp(x * log(2))`"""
    return (x * math.log(2)).exp()


@rule("expm1.default")
def expm1_from_tanh(x: Tensor) -> Tensor:
    """`tanh(x / 2) * (exp(x) + 1)`"""
    return (x * 0.5).tanh() * (x.exp() + 1)


@general("log2.default", "log10.default")
def other_logarithm(op: OpOverload, args: Arguments) -> Tensor:
    """`log`, times a constant."""
    return args["self"].log() * (1 / math.log(2 if op is aten.log2.default else 10))


@rule("log1p.default")
def log1p_from_log(x: Tensor) -> Tensor:
    """`log(x + 1)`, plus what the addition rounded away."""
    small = x.clamp(-0.5, 1)
    return (x + 1).log() + (small - (small + 1 - 1))


@general("maximum.default", "minimum.default")
def opposite_extreme(op: OpOverload, args: Arguments) -> Tensor:
    """The other of the two, on negated operands."""
    opposite = torch.minimum if op is aten.maximum.default else torch.maximum
    return -opposite(-args["self"], -args["other"])


@general("maximum.default", "minimum.default", dtypes=NUMBERS)
def extreme_as_clamp(op: OpOverload, args: Arguments) -> Tensor:
    """`clamp`, against a constant."""
    bound = single(args["other"], args["self"])
    require(not math.isnan(bound))
    return args["self"].clamp(*((bound, None) if op is aten.maximum.default else (None, bound)))


@rule("maximum.default", dtypes=NUMBERS)
def maximum_as_amax(x: Tensor, other: Tensor) -> Tensor:
    """`amax` over the two, side by side."""
    shape = torch.broadcast_shapes(x.shape, other.shape)
    rows = torch.cat([each.expand(shape).reshape(1, -1) for each in (x, other)])
    return rows.amax(0, keepdim=True).reshape(shape)


@rule("clamp.default", "clamp.Tensor", dtypes=NUMBERS)
def clamp_as_extremes(x: Tensor, low: Any, high: Any) -> Tensor:
    """`maximum` and `minimum`"""
    for bound, extreme in ((low, torch.maximum), (high, torch.minimum)):
        if bound is not None:
            x = extreme(x, bound if isinstance(bound, Tensor) else number(bound, x))
    return x


@rule("abs.default", dtypes=NUMBERS)
def abs_as_maximum(x: Tensor) -> Tensor:
    """`maximum(x, -x)`"""
    return x.maximum(-x)


@rule("abs.default")
def abs_from_relu(x: Tensor) -> Tensor:
    """`relu(x) + relu(-x)`"""
    return x.relu() + (-x).relu()
