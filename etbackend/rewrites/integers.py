"""Rules whose parts keep their precision when each is rounded to one scale.

Most multiply by a rough factor first, which brings every row to one size, and then measure and
correct what is left. So the rounding of the factor cancels.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from etbackend._compat import OpOverload
from etbackend._ir import tables
from etbackend._ir.spans import Span
from etbackend.rewrites.norms import OF_ONE_KEPT, Weight, affine, powers_and_sum
from etbackend.rewrites.rule import Arguments, general, require, rule
from etbackend.rewrites.tools import aten, is_constant, losing, polynomial, single, spanning

_FLOAT32: dict[str, Any] = {"dtypes": (torch.float32,), "in_integers": True}
_NEAR_ONE = Span(high=2)
_OFF_A_LITTLE = Span(room=1.5)
_ROUGH = Span(room=256, rough=math.inf)
# Over the first 256th of its range, an interpolated table of `rsqrt` is a straight line. If that
# began any higher, it would overshoot.
_ROUGH_ROOT = Span(room=32, rough=32)
_LEAST_SIZE = 1e-12  # Of a row, if the norm has no epsilon.
# A minimax fit of P in gelu(x) = x sigmoid(x P(x²)), within 3e-5 if P's operand stops at 5.
_GELU = {"none": (1.594994, 7.403087e-2, -7.062125e-4), "tanh": (1.595769, 7.135482e-2)}


@general(**_FLOAT32)
def as_table(op: OpOverload, args: Arguments) -> Tensor:
    """A `TABLE`, if all the operands but one are single numbers."""
    operands = [x for x in args.values() if isinstance(x, Tensor) and not is_constant(x)]
    require(len(set(map(id, operands))) == 1 and op is not tables.OPERATOR)
    result = op(**args)
    require(isinstance(result, Tensor) and result.dtype == operands[0].dtype)

    def described(given: Any) -> Any:
        if not isinstance(given, Tensor):
            require(tables.is_plain(given))
            return given
        is_operand = given is operands[0]
        return tables.value(0) if is_operand else tables.constant(single(given, operands[0]))

    step = str(op), {name: described(given) for name, given in args.items()}
    return tables.OPERATOR(operands[0], tables.encode([step]))


@rule("native_layer_norm.default", **_FLOAT32)
def layer_norm_as_rms_norm(
    x: Tensor, shape: list[int], weight: Weight, bias: Weight, eps: float
) -> Tensor:
    """An RMS norm of the difference from the mean."""
    rows = centred(x, list(range(-len(shape), 0)))
    return affine(aten.rms_norm(rows, shape, None, eps), weight, bias)


@rule("native_layer_norm.default", **_FLOAT32)
def layer_norm_around_a_sum(
    x: Tensor, shape: list[int], weight: Weight, bias: Weight, eps: float
) -> Tensor:
    """The same, with a sum in place of the mean."""
    count = math.prod(shape)
    total = spanning(x.sum(list(range(-len(shape), 0)), keepdim=True), Span(times_operand=count))
    mean = spanning(total * (1 / count), Span(times_operand=1 / count))
    return affine(aten.rms_norm(x - mean, shape, None, eps), weight, bias)


def centred(x: Tensor, dims: list[int]) -> Tensor:
    """A row may be shifted as far as any element goes, though no sample's is."""
    return x - spanning(x.mean(dims, keepdim=True), Span(times_operand=1))


@rule("_native_batch_norm_legit.no_stats", **_FLOAT32)
def instance_norm_as_group_norm(
    x: Tensor, weight: Weight, bias: Weight, training: bool, momentum: float, eps: float
) -> Tensor:
    """A group norm with one channel in each group."""
    require(training and x.dim() > 2 and x.shape[0] == 1)
    channels, area = x.shape[1], math.prod(x.shape[2:])
    return aten.native_group_norm(x, weight, bias, 1, channels, area, channels, eps)[0]


@rule("rms_norm.default", **_FLOAT32)
def rms_norm_of_levelled_rows(x: Tensor, shape: list[int], weight: Weight, eps: Any) -> Tensor:
    """Each row is brought to about one size, and its squares are summed inside a `bmm`."""
    return affine(_levelled_rms_norm(x, shape, eps, _mean_square_by_product), weight, None)


@rule("rms_norm.default", **_FLOAT32)
def rms_norm_without_a_product(x: Tensor, shape: list[int], weight: Weight, eps: Any) -> Tensor:
    """The same, with a mean of the squares."""

    def mean_square(rows: Tensor, dims: list[int]) -> Tensor:
        return losing(spanning(rows * rows, Span(room=2)), 7).mean(dims, keepdim=True)

    return affine(_levelled_rms_norm(x, shape, eps, mean_square), weight, None)


@rule("rms_norm.default", **_FLOAT32)
def rms_norm_by_product(x: Tensor, shape: list[int], weight: Weight, eps: Any) -> Tensor:
    """Only the `bmm`, for a chip that cannot find the size of a row."""
    mean_square = losing(sum_of_products(x, x, len(shape)) * (1 / math.prod(shape)), 12)
    return affine(x * (mean_square + _epsilon(eps)).rsqrt(), weight, None)


def _levelled_rms_norm(
    x: Tensor, shape: list[int], eps: float | None, mean_square: Callable[..., Tensor]
) -> Tensor:
    """A norm does not depend on the size of a row, so any factor will do that levels the rows.

    The mean square is at most the largest magnitude times the mean one. Of n elements, it is
    never below 1 / sqrt(n) of that. So over the root of that product, every row has a mean
    square of the order of 1, whether it is huge or tiny, and whether or not it has an outlier.
    """
    dims, floor = list(range(-len(shape), 0)), math.sqrt(_epsilon(eps))
    sizes = x.abs()
    first, second = (
        spanning((size + max(floor, _LEAST_SIZE)).rsqrt(), _ROUGH_ROOT)
        for size in (sizes.amax(dims, keepdim=True), sizes.mean(dims, keepdim=True))
    )
    factor = spanning(first * second, Span(room=32**2, rough=math.inf))
    rows = spanning(x * factor, _OFF_A_LITTLE)
    total = spanning(mean_square(rows, dims), _NEAR_ONE)
    if floor:  # The epsilon is scaled with its row.
        root = spanning(factor * floor, Span(high=1.5))
        total = spanning(total + losing(spanning(root * root, _NEAR_ONE), 0), _NEAR_ONE)
    return rows * spanning(total.rsqrt(), Span(high=2 + math.prod(shape) ** 0.25))


def _mean_square_by_product(x: Tensor, dims: list[int]) -> Tensor:
    width = math.prod(x.shape[dims[0] :])
    return spanning(sum_of_products(x, x, len(dims)), Span(high=2 * width)) * (1 / width)


def sum_of_products(x: Tensor, y: Tensor, axes: int) -> Tensor:
    """Sum over this many last axes, and keep them. Inside a `bmm`, no product is rounded."""
    count, width = math.prod(x.shape[:-axes]), math.prod(x.shape[-axes:])
    total = x.reshape(count, 1, width).bmm(y.reshape(count, width, 1))
    return total.reshape(*x.shape[:-axes], *[1] * axes)


def _epsilon(eps: float | None) -> float:
    require(eps is None or eps >= 0)
    return torch.finfo(torch.float32).eps if eps is None else eps


@rule("_softmax.default", **_FLOAT32)
def softmax_normalized_twice(x: Tensor, dim: int, _: bool) -> Tensor:
    """Its definition, over its own sum again. A long row's first sum has too few steps."""
    powers, total = powers_and_sum(x, dim)
    rough = spanning(powers * spanning(total.reciprocal(), OF_ONE_KEPT), _OFF_A_LITTLE)
    total = spanning(rough.sum(dim, keepdim=True), _NEAR_ONE)
    return rough * spanning(total.reciprocal(), _NEAR_ONE)


@rule("_safe_softmax.default", in_integers=True)
def safe_softmax_of_integers(x: Tensor, dim: int) -> Tensor:
    """A plain softmax. Integers hold no infinity."""
    return aten._softmax(x, dim, False)


@rule("div.Tensor", **_FLOAT32)
def div_by_rough_reciprocal(x: Tensor, other: Tensor) -> Tensor:
    """Both operands times a rough reciprocal, and then over a divisor that is near 1."""
    require(not is_constant(other))
    rough = spanning(other.reciprocal(), _ROUGH)
    near_one = spanning(other * rough, _NEAR_ONE)
    return spanning(x * rough, Span(room=1.25)) * spanning(near_one.reciprocal(), _NEAR_ONE)


@rule("gelu.default", **_FLOAT32, tolerance=3e-5)
def gelu_from_a_short_polynomial(x: Tensor, *, approximate: str) -> Tensor:
    """`x`, times the `sigmoid` of a short polynomial whose operand is clamped."""
    near = x.clamp(-5, 5)
    return x * (near * polynomial(losing(near * near, 2), _GELU[approximate])).sigmoid()
