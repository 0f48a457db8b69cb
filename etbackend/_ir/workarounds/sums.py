"""Sums and norms whose kernels lose precision, or leave their result unwritten."""

import math
from typing import Any

import torch
from torch import Tensor

# How many terms can be added one by one before the rounding shows.
MOST_TERMS_IN_16_BITS, MOST_TERMS_IN_FLOAT32 = 8, 4096


def group_norm(
    x: Tensor, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The kernel subtracts two sums of squares in float32, which cancel far from zero."""
    grouped = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    normal, mean, scale = normalize(grouped, [2], eps)
    result = per_channel(normal.reshape(x.shape), weight, bias)
    return result.to(x.dtype), mean.squeeze(2).to(x.dtype), scale.squeeze(2).to(x.dtype)


def batch_norm(
    x: Tensor, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """With the batch's own statistics, as in an instance norm, it has the same fault."""
    normal, mean, scale = normalize(x, [0, *range(2, x.dim())], eps)
    result = per_channel(normal, weight, bias)
    return result.to(x.dtype), mean.flatten().to(x.dtype), scale.flatten().to(x.dtype)


def layer_norm(
    x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """It has the same fault, but is common enough to keep its kernel, on centred values."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    weight, bias = (each if each is None else each.to(wide.dtype) for each in (weight, bias))
    mean = wide.mean(list(range(-len(shape), 0)), keepdim=True)
    result, _, scale = torch.native_layer_norm(wide - mean, shape, weight, bias, eps)
    return result.to(x.dtype), mean.to(x.dtype), scale.to(x.dtype)


def pool_each_way(x: Tensor, size: list[int]) -> Tensor:
    """The kernel adds a whole window in float32, whatever the dtype."""
    pool = torch.ops.aten._adaptive_avg_pool2d
    return pool(pool(x, [x.shape[-2], size[1]]), size)


def addmm(bias: Tensor, x: Tensor, other: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """Its kernel adds one by one in the result's dtype, and that of `mm` does not."""
    product = x @ other if alpha == 1 else x @ other * alpha
    return product if beta == 0 else product.add(bias, alpha=beta)


def sum_exactly(x: Tensor, dims: list[int], keepdim: bool = False, **_: object) -> Tensor:
    """Over one dimension the kernel adds even integers and doubles in float32, so give it two."""
    total = x.unsqueeze(0).sum([0, dims[0] % x.dim() + 1], keepdim=keepdim, dtype=x.dtype)
    return total[0] if keepdim else total


def empty_product(x: Tensor, other: Tensor) -> Tensor:
    """With nothing to add up, the kernel writes nothing."""
    return x.new_zeros([*x.shape[:-1], other.shape[-1]])


def max_pool_gradient(gradient: Tensor, x: Tensor, *others: Any) -> Tensor:
    """In 1.5 the kernel adds to whatever its result's memory held before."""
    zeros, indices = x.new_zeros(x.shape).flatten(-2), others[-1].flatten(-2)
    return zeros.scatter_add(-1, indices, gradient.flatten(-2)).reshape(x.shape)


def normalize(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    scale = ((centred * centred).mean(dims, keepdim=True) + eps).rsqrt()
    return centred * scale, mean, scale


def per_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = (x.shape[1], *[1] * (x.dim() - 2))
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)
