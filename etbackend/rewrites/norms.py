"""Rules for norms, variances and the softmax."""

import math
from typing import Any

import torch
from torch import Tensor

from etbackend._compat import OpOverload, fakes
from etbackend._ir.spans import NO_WEIGHT, Span
from etbackend.rewrites.rule import WIDE, Arguments, general, require, rule
from etbackend.rewrites.tools import (
    aten,
    axes,
    axis,
    losing,
    pad_axis,
    part,
    per_channel,
    spanning,
    static,
)

Weight = Tensor | None
_NO_BFLOAT = (*WIDE, torch.float16)  # In bfloat16, the difference from the maximum is too coarse.
_MOST_TERMS_IN_FLOAT16 = 2**14  # The reciprocal of a larger sum is subnormal.
OF_ONE_KEPT = Span(high=1, is_for_masks=True)
_LONG_ROW = 256  # In a shorter one, to round every weight twice loses more than a coarse sum.


@rule("native_layer_norm.default", dtypes=WIDE)
def layer_norm_by_definition(
    x: Tensor, shape: list[int], weight: Weight, bias: Weight, eps: float
) -> tuple[Tensor, ...]:
    """Two means and an `rsqrt`."""
    normal, mean, scale = _normalize(x, list(range(-len(shape), 0)), eps)
    return affine(normal, weight, bias), mean, scale


@rule("native_layer_norm.default", dtypes=(torch.float16, torch.bfloat16))
def layer_norm_in_16_bits(
    x: Tensor, shape: list[int], weight: Weight, bias: Weight, eps: float
) -> Tensor:
    """The same, centred twice and scaled first, so that nothing overflows."""
    require(eps >= 0)
    dims, least = list(range(-len(shape), 0)), 2**-14
    x, floor = x * 0.5, math.sqrt(eps) * 0.5
    for _ in range(2):
        x = x - x.mean(dims, keepdim=True)
    shrink = x.abs().amax(dims, keepdim=True).clamp(max(floor, least)).reciprocal()
    x, bottom = x * shrink, shrink * least * (floor / least)
    return affine(x * ((x * x).mean(dims, keepdim=True) + bottom * bottom).rsqrt(), weight, bias)


@rule("native_layer_norm.default")
def layer_norm_whole(
    x: Tensor, shape: list[int], weight: Weight, bias: Weight, eps: float
) -> Tensor:
    """`layer_norm`"""
    return aten.layer_norm(x, shape, weight, bias, eps)


@rule("native_layer_norm.default", adapts=True)
def layer_norm_with_both(
    x: Tensor, shape: list[int], weight: Weight, bias: Weight, eps: float
) -> tuple[Tensor, ...]:
    """The same, with ones for a missing weight and zeros for a missing bias."""
    require(weight is None or bias is None)
    weight = x.new_ones(shape) if weight is None else weight
    return aten.native_layer_norm(
        x, shape, weight, x.new_zeros(shape) if bias is None else bias, eps
    )


@rule("native_group_norm.default", dtypes=WIDE)
def group_norm_by_definition(
    x: Tensor, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Two means and an `rsqrt`."""
    grouped = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    normal, mean, scale = _normalize(grouped, [2], eps)
    result = per_channel(normal.reshape(x.shape), weight, bias)
    return result.to(x.dtype), mean.squeeze(2).to(x.dtype), scale.squeeze(2).to(x.dtype)


@rule("native_group_norm.default")
def group_norm_as_layer_norm(x: Tensor, weight: Weight, bias: Weight, *args: Any) -> Tensor:
    """A layer norm over each group, and then a scale and a shift."""
    *_, groups, eps = args
    rows = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    static(rows.shape[2])
    normal = aten.native_layer_norm(rows, rows.shape[2:], None, None, eps)[0]
    return per_channel(normal.reshape(x.shape), weight, bias)


@rule("_native_batch_norm_legit.no_stats", dtypes=WIDE)
def instance_norm_by_definition(*args: Any) -> tuple[Tensor, ...]:
    """Two means and an `rsqrt`."""
    require(args[3])  # `training`
    return with_batch_statistics(*args)


def with_batch_statistics(
    x: Tensor, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    normal, mean, scale = _normalize(x, [0, *range(2, x.dim())], eps)
    result = per_channel(normal, weight, bias)
    return result.to(x.dtype), mean.flatten().to(x.dtype), scale.flatten().to(x.dtype)


@rule("_native_batch_norm_legit_no_training.default")
def batch_norm_as_scale_and_shift(
    x: Tensor, weight: Weight, bias: Weight, mean: Tensor, variance: Tensor, _: float, eps: float
) -> Tensor:
    """A multiplication and an addition."""
    scale, shift = scale_and_shift(weight, bias, mean, variance, eps)
    if x.dtype in WIDE:
        return per_channel(x, scale, shift)
    centred = per_channel(x, None, -mean)  # In 16 bits, the shift would cancel.
    return per_channel(centred, scale.to(x.dtype), bias)


def scale_and_shift(
    weight: Weight, bias: Weight, mean: Tensor, variance: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return what a batch norm multiplies by and then adds, in at least float32."""
    wide = torch.promote_types(mean.dtype, torch.float32)
    scale = (variance.to(wide) + eps).rsqrt()
    scale = scale if weight is None else scale * weight.to(wide)
    shift = mean.to(wide) * scale
    return scale, -shift if bias is None else bias.to(wide) - shift


@general("var.correction", "var.dim", "var_mean.correction", dtypes=WIDE)
def variance_by_definition(op: OpOverload, args: Arguments) -> Any:
    """A sum of squares around the mean."""
    x, dims = args["self"], axes(args["self"], args["dim"])
    static(count := math.prod(x.shape[dim] for dim in dims))
    correction = args.get("correction", args.get("unbiased"))
    require((freedom := count - (1 if correction is None else correction)) > 0)
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    variance = (centred * (centred * (1 / freedom))).sum(dims, keepdim=args["keepdim"])
    return (variance, mean.reshape(variance.shape)) if op is aten.var_mean.correction else variance


@rule("_softmax.default", dtypes=_NO_BFLOAT)
def softmax_by_definition(x: Tensor, dim: int, _: bool) -> Tensor:
    """`exp` of the difference from the maximum, over its sum."""
    powers, total = powers_and_sum(x, dim)
    if (count := fakes.largest_shape(x)[dim]) >= _LONG_ROW:  # The sum runs from 1 to that.
        losing(total, math.log2(count))
    return powers * spanning(total.reciprocal(), OF_ONE_KEPT)


def powers_and_sum(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    powers = spanning(_from_the_top(x, dim), Span(low=-NO_WEIGHT)).exp()
    of_all_kept = Span(reach=fakes.largest_shape(x)[dim], is_for_masks=True)
    return powers, spanning(powers.sum(dim, keepdim=True), of_all_kept)


@rule("_log_softmax.default", dtypes=_NO_BFLOAT)
def log_softmax_by_definition(x: Tensor, dim: int, _: bool) -> Tensor:
    """The difference from the maximum, less the `log` of the sum of its `exp`."""
    lowered = _from_the_top(x, dim)
    return lowered - lowered.exp().sum(dim, keepdim=True).log()


@general("_softmax.default", "_log_softmax.default")
def softmax_whole(op: OpOverload, args: Arguments) -> Tensor:
    """`softmax` or `log_softmax`"""
    whole = aten.softmax.int if op is aten._softmax.default else aten.log_softmax.int
    return whole(args["self"], args["dim"])


@general("_softmax.default", "_log_softmax.default", adapts=True)
def softmax_along_the_last_axis(op: OpOverload, args: Arguments) -> Tensor:
    """The same, along the last axis."""
    dim = axis(args["self"], args["dim"])
    return op(args["self"].transpose(dim, -1), -1, False).transpose(dim, -1)


@rule("_safe_softmax.default", dtypes=_NO_BFLOAT)
def safe_softmax_by_clamping(x: Tensor, dim: int) -> Tensor:
    """A softmax whose maximum and sum are clamped, so that a wholly masked row gives zeros."""
    powers = _from_the_top(x, dim, at_least=torch.finfo(x.dtype).min).exp()
    return powers * powers.sum(dim, keepdim=True).clamp(0.5).reciprocal()


@rule("_safe_softmax.default")
def safe_softmax_with_a_sink(x: Tensor, dim: int) -> Tensor:
    """A softmax with one more column, which takes all the weight of a wholly masked row."""
    dim, lowest = axis(x, dim), torch.finfo(x.dtype).min
    sink = part(x, dim, 0, 1).clamp(lowest, lowest)
    weights = aten._softmax(torch.cat([x, sink], dim), dim, False)
    kept = (-part(weights, dim, -1, None) + 1).clamp(0.5)  # Less than 1 if a row is all `lowest`.
    return part(weights, dim, 0, -1) * kept.reciprocal()


@rule("_safe_softmax.default", dtypes=(torch.float32, torch.float16))
def safe_softmax_with_a_series(x: Tensor, dim: int) -> Tensor:
    """The same, with a pad and a series in place of the clamps and the reciprocal."""
    dim = axis(x, dim)
    weights = aten._softmax(pad_axis(x, dim, 0, 1, torch.finfo(x.dtype).min), dim, False)
    sink = part(weights, dim, -1, None)  # At most a half, unless the row is wholly masked.
    factor = sink + 1
    for _ in range(4):  # 1 / (1 - s) = (1 + s) (1 + s²) (1 + s⁴) and so on.
        sink = sink * sink
        factor = factor * (sink + 1)
    return part(weights, dim, 0, -1) * factor


@rule("logsumexp.default", dtypes=WIDE)
def logsumexp_by_clamping(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """Its definition, around a maximum that is clamped to be finite."""
    dims, limits = axes(x, dims), torch.finfo(x.dtype)
    top = x.amax(dims, keepdim=True).clamp(limits.min, limits.max)
    total = (x - top).exp().sum(dims, keepdim=keepdim)
    return total.log() + top.reshape(total.shape)


def _from_the_top(x: Tensor, dim: int, at_least: float | None = None) -> Tensor:
    require(x.dim() and (x.dtype in WIDE or x.shape[dim] <= _MOST_TERMS_IN_FLOAT16))
    top = x.amax(dim, keepdim=True)
    return x - (top if at_least is None else top.clamp(at_least))


def affine(x: Tensor, weight: Weight, bias: Weight) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _normalize(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    scale = ((centred * centred).mean(dims, keepdim=True) + eps).rsqrt()
    return centred * scale, mean, scale
