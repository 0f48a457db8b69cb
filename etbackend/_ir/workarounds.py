"""Plain PyTorch for the calls that ExecuTorch's own kernels get wrong.

`etbackend check host --suite opinfo` finds them. Each function takes its operator's arguments.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from etbackend._compat import exir
from etbackend._ir import graphs

Operand = Tensor | int | float
_FLOAT32_OR_LESS = (torch.float32, torch.float16, torch.bfloat16)

# How many terms can be added one by one before the rounding shows.
MOST_TERMS_IN_16_BITS, MOST_TERMS_IN_FLOAT32 = 8, 4096


def for_node(node: fx.Node) -> Callable[..., Any] | None:
    """Return what the host should compute in place of `node`, if its kernel would be wrong."""
    name, result = graphs.op_name(node), node.meta.get("val")
    if name in _ALWAYS or not isinstance(result, Tensor) or result.dtype.is_complex:
        return _ALWAYS.get(name)
    family = graphs.family(node) if name.startswith("aten.") else ""
    if family == "div" and node.kwargs.get("rounding_mode"):
        family = f"{node.kwargs['rounding_mode']}_divide"
    args: Any = fx.node.map_arg(node.args, lambda arg: arg.meta.get("val"))
    if family in ("mm", "bmm"):
        return empty_product if exir.largest_shape(args[0])[-1] == 0 else None
    if family == "sum" and args[0].dtype == result.dtype and result.dtype not in _FLOAT32_OR_LESS:
        return sum_exactly if args[0].dim() and args[1:] and len(args[1] or ()) == 1 else None
    choose = _for_floats if result.is_floating_point() else _for_integers
    return choose(family, args, result)


def _for_floats(family: str, args: Any, result: Tensor) -> Callable[..., Any] | None:
    if family == "floor_divide" and isinstance(args[1], Tensor):
        return floor_divide
    if family == "trunc_divide" and result.dtype.itemsize == 2 and isinstance(args[1], Tensor):
        return trunc_divide_halves if math.prod(exir.largest_shape(args[1])) > 1 else None
    if family == "addmm":
        most = MOST_TERMS_IN_16_BITS if result.dtype.itemsize == 2 else MOST_TERMS_IN_FLOAT32
        return addmm if exir.largest_shape(args[1])[-1] > most else None
    if family == "_adaptive_avg_pool2d":
        given, made = (math.prod(exir.largest_shape(x)) for x in (args[0], result))
        return pool_each_way if given > made * MOST_TERMS_IN_FLOAT32 else None
    return None


def _for_integers(family: str, args: Any, result: Tensor) -> Callable[..., Any] | None:
    if result.dtype == torch.int64 and family in _IN_DOUBLES:
        return _IN_DOUBLES[family]
    if "shift" in family and isinstance(args[1], int) and 0 <= args[1] < _bits(result):
        return None
    return _ON_INTEGERS.get(family)


def why_wrong(node: fx.Node) -> str | None:
    """Return what the host's kernel gets wrong in `node`, and what to do, if nothing here can."""
    name, result = graphs.op_name(node), node.meta.get("val")
    if not isinstance(result, Tensor) or result.is_floating_point():
        return None
    if "upsample_bilinear2d" in name:
        return "rounds integers differently from PyTorch, or loses them. Resize floats instead"
    fractions = [arg for arg in node.args if isinstance(arg, float) and not arg.is_integer()]
    if name.startswith("aten.arange.") and fractions:
        return "rounds a fraction later than PyTorch. Give an integer range whole numbers"
    return None


def remainder(x: Tensor, divisor: Operand) -> Tensor:
    """The kernel gives the dividend's sign."""
    return x - x // divisor * divisor


def fmod(x: Tensor, divisor: Operand) -> Tensor:
    return x - trunc_divide(x, divisor) * divisor


def trunc_divide(x: Tensor, divisor: Operand, **_: object) -> Tensor:
    floor = x // divisor
    return floor + ((floor < 0) & (floor * divisor != x))


def trunc_divide_halves(x: Tensor, divisor: Tensor, **_: object) -> Tensor:
    """PyTorch rounds the quotient to 16 bits first, which can reach an integer."""
    return (x / divisor).trunc()


def floor_divide(x: Tensor, divisor: Tensor, **_: object) -> Tensor:
    """Where the divisor is zero, the kernel ignores its sign, and never gives NaN."""
    return torch.where(divisor == 0, x / divisor, x // divisor)


def already_whole(x: Tensor) -> Tensor:
    """The kernels round an integer by way of a float, which loses its low bits."""
    return x + 0


def shift_left(x: Tensor, count: Any) -> Tensor:
    """The kernels take the count modulo the width, where PyTorch shifts every bit out."""
    shifted = torch.bitwise_left_shift(x, count)
    return shifted * ((count >= 0) & (count < _bits(shifted)))


def shift_right(x: Tensor, count: Any) -> Tensor:
    shifted = torch.bitwise_right_shift(x, count)
    fits = torch.as_tensor((count >= 0) & (count < _bits(shifted)))
    return torch.where(fits, shifted, -(x < 0).to(shifted.dtype))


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


def choose_qparams(x: Tensor, least: int, most: int, eps: float, _: object) -> tuple[Tensor, ...]:
    """The kernel has a smallest scale of its own, and ignores `eps`."""
    low = x.flatten().amin(0, keepdim=True).clamp(max=0)
    high = x.flatten().amax(0, keepdim=True).clamp(min=0)
    scale = ((high - low) / (most - least)).float().clamp(min=eps)
    zero_point = (least - (low / scale).round()).clamp(least, most)
    return scale.double(), zero_point.long()


def _bits(tensor: Tensor) -> int:
    return 8 * tensor.dtype.itemsize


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


_ALWAYS: dict[str, Callable[..., Any]] = {
    "aten.native_group_norm.default": group_norm,
    "aten.native_layer_norm.default": layer_norm,
    "aten._native_batch_norm_legit.no_stats": batch_norm,
    "aten.max_pool2d_with_indices_backward.default": max_pool_gradient,
    "quantized_decomposed.choose_qparams.tensor": choose_qparams,
    "quantized_decomposed.choose_qparams_per_token_asymmetric.default": exir.per_token_qparams,
}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "remainder": remainder,
    "bitwise_left_shift": shift_left,
    "bitwise_right_shift": shift_right,
    "ceil": already_whole,
    "floor": already_whole,
    "round": already_whole,
    "trunc": already_whole,
}
# These kernels compute in float64, which holds 53 bits.
_IN_DOUBLES: dict[str, Callable[..., Any]] = {"fmod": fmod, "trunc_divide": trunc_divide}
