"""Rules for pooling."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from etbackend import _compat
from etbackend._compat import OpOverload
from etbackend.rewrites.rule import LONG_RANGE, WIDE, Arguments, general, require, rule
from etbackend.rewrites.tools import MOST_PIECES, aten, number, part, resized, static, windows

_POOLS = ("avg_pool2d.default", "max_pool2d.default")
_ADAPTIVE_MEANS = ("_adaptive_avg_pool2d.default", "_adaptive_avg_pool3d.default")
_ADAPTIVE_MAXIMA = ("adaptive_max_pool2d.default", "adaptive_max_pool3d.default")


class Pool:
    """The arguments of a pool in any number of dimensions, with an entry for each."""

    def __init__(self, args: Arguments) -> None:
        self.x: Tensor = args["self"]
        self.kernel, self.padding = args["kernel_size"], args["padding"]
        self.stride = args["stride"] or self.kernel
        self.dilation = args.get("dilation", [1] * len(self.kernel))
        self.ceil_mode, self.is_max = args["ceil_mode"], "dilation" in args
        self.divisor = args.get("divisor_override") or math.prod(self.kernel)
        self.is_plain = not self.ceil_mode and not any(self.padding)

    def padded(self) -> Tensor:
        """Return the operand with all that the windows reach."""
        pad = []
        for dim in (-1, -2):
            size, before, step = self.x.shape[dim], self.padding[dim], self.stride[dim]
            after = before
            if self.ceil_mode:
                static(size)
                reach = self.dilation[dim] * (self.kernel[dim] - 1) + 1
                last = min(-((reach - size - 2 * before) // step), (size + before - 1) // step)
                after = max(0, last * step + reach - size - before)
            pad += [before, after]
        return aten.constant_pad_nd(self.x, pad, -math.inf if self.is_max else 0)


@rule("max_pool2d_with_indices.default")
def max_pool_without_indices(*args: Any) -> Tensor:
    """`max_pool2d`, if the indices are not read."""
    return aten.max_pool2d(*args)


@general(*_POOLS)
def with_a_batch(op: OpOverload, args: Arguments) -> Tensor:
    """The same, on a batch of one."""
    require(args["self"].dim() == 3)
    return op(**args | {"self": args["self"][None]}).squeeze(0)


@general("max_pool2d.default")
def max_pool_after_padding(op: OpOverload, args: Arguments) -> Tensor:
    """A pad, and a pool without padding or `ceil_mode`."""
    require(not (pool := Pool(args)).is_plain)
    return op(pool.padded(), pool.kernel, pool.stride, [0, 0], pool.dilation)


@general("avg_pool2d.default", dtypes=LONG_RANGE)
def avg_pool_after_padding(op: OpOverload, args: Arguments) -> Tensor:
    """A pad, a plain pool, and a correction where the divisor differs."""
    pool = Pool(args)
    require(not pool.is_plain or args["divisor_override"])
    result = op(pool.padded(), pool.kernel, pool.stride)
    if args["divisor_override"] or (args["count_include_pad"] and not pool.ceil_mode):
        return result * (math.prod(pool.kernel) / pool.divisor)
    static(*pool.x.shape[-2:])
    with _compat.untraced():
        ones = args | {"self": torch.ones(1, *pool.x.shape[-2:], dtype=torch.float64)}
        ratio = (op(**ones) / op(Pool(ones).padded(), pool.kernel, pool.stride))[0]
        factors = [factor.to(result.dtype) for factor in (ratio[:, :1] / ratio[0, 0], ratio[:1])]
        factors = [factor.contiguous() for factor in factors if (factor != 1).any()]
    return functools.reduce(torch.mul, factors, result)


@general("avg_pool2d.default")
def avg_pool_as_depthwise(op: OpOverload, args: Arguments) -> Tensor:
    """A depthwise convolution with a constant kernel."""
    require(args["self"].dim() == 4)
    return _average(args, args["self"])


@general("avg_pool2d.default")
def avg_pool_as_convolution(op: OpOverload, args: Arguments) -> Tensor:
    """A convolution with one channel, on a batch of planes."""
    x = args["self"]
    planes = _average(args, x.reshape(-1, 1, *x.shape[-2:]))
    return planes.reshape(*x.shape[:-2], *planes.shape[-2:])


def _average(args: Arguments, x: Tensor) -> Tensor:
    pool = Pool(args)
    require(pool.is_plain or (args["count_include_pad"] and not pool.ceil_mode))
    static(channels := x.shape[1])
    weight = x.new_full((channels, 1, *pool.kernel), number(1 / pool.divisor, x).item())
    return aten.convolution(
        x, weight, None, pool.stride, pool.padding, [1, 1], False, [0, 0], channels
    )


@general(*_POOLS)
def pool_as_reduction(op: OpOverload, args: Arguments) -> Tensor:
    """`mean` or `amax` over tiles, if the windows do not overlap."""
    pool = Pool(args)
    require(pool.is_plain and pool.kernel == pool.stride and pool.dilation == [1, 1])
    require(not args.get("divisor_override"))
    (height, width), (tall, wide) = pool.x.shape[-2:], pool.kernel
    static(height, width)
    x = pool.x[..., : height // tall * tall, : width // wide * wide]
    tiles = x.reshape(-1, tall, width // wide, wide)
    reduced = (torch.amax if pool.is_max else torch.mean)(tiles, [1, 3], keepdim=True)
    return reduced.reshape(*x.shape[:-2], height // tall, width // wide)


@general("max_pool2d.default")
def max_pool_over_slices(op: OpOverload, args: Arguments) -> Tensor:
    """`maximum` over shifted slices."""
    pool = Pool(args)
    slices = windows(pool.padded(), pool.kernel, pool.stride, pool.dilation)
    return functools.reduce(torch.maximum, slices)


@general("avg_pool2d.default", dtypes=WIDE)
def avg_pool_over_slices(op: OpOverload, args: Arguments) -> Tensor:
    """A sum of shifted slices, times a constant."""
    require((pool := Pool(args)).is_plain)
    slices = windows(pool.x, pool.kernel, pool.stride, pool.dilation)
    return functools.reduce(torch.add, slices) * (1 / pool.divisor)


@general("avg_pool2d.default")
def avg_pool_as_adaptive(op: OpOverload, args: Arguments) -> Tensor:
    """An adaptive pool, if the windows tile the operand."""
    pool = Pool(args)
    static(*(sizes := pool.x.shape[-2:]))
    require(pool.is_plain and pool.kernel == pool.stride and not args["divisor_override"])
    require(not any(size % step for size, step in zip(sizes, pool.kernel, strict=True)))
    counts = [size // step for size, step in zip(sizes, pool.kernel, strict=True)]
    return aten._adaptive_avg_pool2d(pool.x, counts)


@general("avg_pool3d.default", "max_pool3d_with_indices.default")
def pool_in_two_steps(op: OpOverload, args: Arguments) -> Tensor:
    """A 2-D pool over each plane, and another over the depth."""
    pool = Pool(args)
    require(not args.get("divisor_override"))
    flat = aten.max_pool2d.default if pool.is_max else aten.avg_pool2d.default
    neutral = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}
    lists = {name: args[name] or pool.kernel for name in neutral if name in args}
    *outer, depth, height, width = pool.x.shape
    planes = args | {name: sizes[1:] for name, sizes in lists.items()}
    x = flat(**planes | {"self": pool.x.reshape(1, -1, height, width)})
    columns = args | {name: [sizes[0], neutral[name]] for name, sizes in lists.items()}
    result = flat(**columns | {"self": x.reshape(1, -1, depth, x.shape[2] * x.shape[3])})
    return result.reshape(*outer, result.shape[2], *x.shape[2:])


@general("_adaptive_avg_pool2d.default", "adaptive_max_pool2d.default")
def adaptive_as_plain(op: OpOverload, args: Arguments) -> Tensor:
    """A plain pool, if the output's sizes divide the operand's."""
    x, counts = args.values()
    static(*x.shape[-2:], *counts)
    require(not any(size % count for size, count in zip(x.shape[-2:], counts, strict=True)))
    kernel = [size // count for size, count in zip(x.shape[-2:], counts, strict=True)]
    plain = aten.max_pool2d if op is aten.adaptive_max_pool2d.default else aten.avg_pool2d
    return plain(x, kernel, kernel)


@rule("_adaptive_avg_pool2d.default")
def adaptive_whole(x: Tensor, counts: list[int]) -> Tensor:
    """`adaptive_avg_pool2d`"""
    return aten.adaptive_avg_pool2d(x, counts)


@general(*_ADAPTIVE_MEANS, *_ADAPTIVE_MAXIMA)
def adaptive_over_slices(op: OpOverload, args: Arguments) -> Tensor:
    """`mean` or `amax` over slices, one axis at a time."""
    x, counts = args.values()
    reduce: Any = torch.amax if str(op).removeprefix("aten.") in _ADAPTIVE_MAXIMA else torch.mean
    for dim, count in enumerate(counts, start=x.dim() - len(counts)):
        static(size := x.shape[dim], count)
        if size % count == 0:
            x = reduce(x.reshape(resized(x.shape, dim, count, size // count)), [dim + 1])
        else:
            require(count <= MOST_PIECES)
            ends = [(n * size // count, -(-(n + 1) * size // count)) for n in range(count)]
            x = torch.cat([reduce(part(x, dim, *each), [dim], keepdim=True) for each in ends], dim)
    return x
