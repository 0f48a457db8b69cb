"""Rules for convolution."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from etbackend.rewrites.rule import WIDE, require, rule
from etbackend.rewrites.tools import (
    MOST_PIECES,
    around,
    aten,
    pad_axis,
    part,
    per_channel,
    resized,
    static,
    windows,
)

_CONVOLUTION = "convolution.default"


class Convolution(NamedTuple):
    """The arguments of `aten.convolution`, with an entry in each list for each spatial axis."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    @classmethod
    def of(cls, args: tuple[Any, ...]) -> "Convolution":
        rank = args[1].dim() - 2
        return cls(*(arg * (rank // len(arg)) if isinstance(arg, list) else arg for arg in args))

    @property
    def kernel(self) -> list[int]:
        return list(self.weight.shape[2:])

    def run(self, **changes: Any) -> Tensor:
        return aten.convolution(*self._replace(**changes))

    def padded(self) -> Tensor:
        return aten.constant_pad_nd(self.x, [n for n in reversed(self.padding) for _ in range(2)])


@rule(_CONVOLUTION)
def convolution_whole(*args: Any) -> Tensor:
    """`conv1d`, `conv2d` or `conv3d`"""
    require(not (c := Convolution.of(args)).transposed)
    whole = (torch.conv1d, torch.conv2d, torch.conv3d)[len(c.kernel) - 1]
    return whole(c.x, c.weight, c.bias, c.stride, c.padding, c.dilation, c.groups)


@rule(_CONVOLUTION)
def one_dimension_as_two(*args: Any) -> Tensor:
    """A 2-D convolution of height 1, for a 1-D one."""
    require(len((c := Convolution.of(args)).kernel) == 1)
    x, weight = (each.reshape(*each.shape[:2], 1, each.shape[2]) for each in (c.x, c.weight))
    steps = {"stride": [1, *c.stride], "dilation": [1, *c.dilation]}
    edges = {"padding": [0, *c.padding], "output_padding": [0, *c.output_padding]}
    return c.run(x=x, weight=weight, **steps, **edges).flatten(2)


@rule(_CONVOLUTION)
def three_dimensions_as_two(*args: Any) -> Tensor:
    """A 2-D convolution whose channels hold the depth of the kernel, for a 3-D one."""
    require(len((c := Convolution.of(args)).kernel) == 3 and not c.transposed)
    (batch, channels, _, height, width), (deep, *flat) = c.x.shape, c.kernel
    x = pad_axis(c.x, 2, c.padding[0], c.padding[0])
    layers = windows(x, [deep, 1, 1], [c.stride[0], 1, 1], [c.dilation[0], 1, 1])
    depth = layers[0].shape[2]
    x = torch.cat([layer.reshape(batch, channels, depth, -1) for layer in layers], 2)
    x = x.reshape(batch, channels * deep, depth, -1).transpose(1, 2)
    lists = {n: getattr(c, n)[1:] for n in ("stride", "padding", "dilation", "output_padding")}
    weight = c.weight.reshape(c.weight.shape[0], -1, *flat)
    result = c.run(x=x.reshape(-1, channels * deep, height, width), weight=weight, **lists)
    by_depth = result.reshape(batch, depth, result.shape[1], -1).transpose(1, 2)
    return by_depth.reshape(batch, result.shape[1], depth, *result.shape[2:])


@rule(_CONVOLUTION)
def transposed_by_spreading(*args: Any) -> Tensor:
    """A plain convolution with the kernel flipped, on an operand with zeros between its pixels."""
    require((c := Convolution.of(args)).transposed)
    x, rank = c.x, len(c.kernel)
    for n, dim in enumerate(range(2, x.dim())):
        (outer, size, inner), step = around(x, dim), c.stride[n]
        spread = pad_axis(x.reshape(outer, size, 1, inner), 2, 0, step - 1)
        x = spread.reshape(resized(x.shape, dim, size * step))
        edge = c.dilation[n] * (c.kernel[n] - 1) - c.padding[n]
        x = pad_axis(x, dim, edge, edge + c.output_padding[n] - (step - 1))
    by_group = c.weight.reshape(c.groups, -1, c.weight.shape[1], math.prod(c.kernel))
    weight = by_group.transpose(1, 2).flip(3).reshape(-1, by_group.shape[1], *c.kernel)
    zeros = [0] * rank
    return c.run(
        x=x, weight=weight, stride=[1] * rank, padding=zeros, output_padding=zeros, transposed=False
    )


@rule(_CONVOLUTION)
def transposed_by_shuffling(*args: Any) -> Tensor:
    """A 1x1 convolution and a shuffle, for a transposed one whose windows tile its result."""
    c = Convolution.of(args)
    require(c.transposed and c.groups == 1 and c.kernel == c.stride and c.dilation == [1, 1])
    require(not any(c.padding + c.output_padding))
    (batch, channels, height, width), (tall, wide) = c.x.shape, c.kernel
    weight = c.weight.reshape(channels, -1).t().reshape(-1, channels, 1, 1)
    tiles = c.run(weight=weight, bias=None, stride=[1, 1], transposed=False)
    tiles = tiles.reshape(-1, tall, wide, height, width).permute(0, 3, 1, 4, 2)
    result = tiles.reshape(batch, c.weight.shape[1], height * tall, width * wide)
    return per_channel(result, None, c.bias)


@rule(_CONVOLUTION)
def convolution_after_padding(*args: Any) -> Tensor:
    """A pad, and a convolution without padding."""
    require(any((c := Convolution.of(args)).padding) and not c.transposed)
    return c.run(x=c.padded(), padding=[0] * len(c.kernel))


@rule(_CONVOLUTION, adapts=True)
def convolution_with_or_without_bias(*args: Any) -> Tensor:
    """The same, with the bias added afterwards, or with zeros for a missing one."""
    if (c := Convolution.of(args)).bias is not None:
        return per_channel(c.run(bias=None), None, c.bias)
    channels = c.weight.shape[1] * c.groups if c.transposed else c.weight.shape[0]
    return c.run(bias=c.x.new_zeros(channels))


@rule(_CONVOLUTION, adapts=True)
def convolution_and_then_stride(*args: Any) -> Tensor:
    """A convolution with stride 1, and slices of it."""
    require(max((c := Convolution.of(args)).stride) > 1 and not c.transposed)
    ones = [1] * len(c.kernel)
    return windows(c.run(stride=ones), ones, c.stride, ones)[0]


@rule(_CONVOLUTION)
def one_group_at_a_time(*args: Any) -> Tensor:
    """A convolution for each group, and `cat`."""
    require(1 < (c := Convolution.of(args)).groups <= MOST_PIECES)

    def share(tensor: Any, dim: int, group: int) -> Any:
        if tensor is None:
            return None
        size = tensor.shape[dim] // c.groups
        return part(tensor, dim, group * size, (group + 1) * size)

    results = [
        c.run(x=share(c.x, 1, n), weight=share(c.weight, 0, n), bias=share(c.bias, 0, n), groups=1)
        for n in range(c.groups)
    ]
    return torch.cat(results, 1)


@rule(_CONVOLUTION, dtypes=WIDE)
def depthwise_over_slices(*args: Any) -> Tensor:
    """A sum of scaled, shifted slices, for a depthwise one."""
    c = Convolution.of(args)
    require(not c.transposed and c.groups == c.x.shape[1] == c.weight.shape[0])
    slices, taps = windows(c.padded(), c.kernel, c.stride, c.dilation), c.weight.flatten(1)
    terms = (per_channel(x, part(taps, 1, n, n + 1), None) for n, x in enumerate(slices))
    return per_channel(functools.reduce(torch.add, terms), None, c.bias)


@rule(_CONVOLUTION)
def convolution_over_slices(*args: Any) -> Tensor:
    """`linear`, on shifted slices side by side."""
    require((c := Convolution.of(args)).groups == 1 and not c.transposed)
    columns = torch.cat(windows(c.padded(), c.kernel, c.stride, c.dilation), 1)
    weight = c.weight.movedim(1, -1).flatten(1)
    return aten.linear(columns.movedim(1, -1), weight, c.bias).movedim(-1, 1)


@rule(_CONVOLUTION)
def patches_as_linear(*args: Any) -> Tensor:
    """`linear`, on patches that do not overlap."""
    c = Convolution.of(args)
    require(c.groups == 1 and not c.transposed and c.kernel == c.stride and c.dilation == [1, 1])
    x = c.padded()
    (batch, channels, height, width), (tall, wide) = x.shape, c.kernel
    static(height, width)
    rows, columns = height // tall, width // wide
    x = x[..., : rows * tall, : columns * wide].reshape(batch, channels, rows, tall, columns, wide)
    patches = x.permute(0, 2, 4, 1, 3, 5).flatten(3)
    return aten.linear(patches, c.weight.flatten(1), c.bias).movedim(-1, 1)
