"""Rules for sums, means and extremes over axes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from etbackend._compat import OpOverload
from etbackend.rewrites.rule import ANY, LONG_RANGE, WIDE, Arguments, general, require, rule
from etbackend.rewrites.tools import (
    MOST_TERMS_IN_FLOAT32,
    aten,
    axes,
    axis,
    losing,
    number,
    part,
    static,
)

REDUCTIONS = ("sum.dim_IntList", "mean.dim", "amax.default", "amin.default")
_OVER_AXES = {
    "aten.mean.default": aten.mean.dim,
    "aten.max.default": aten.amax.default,
    "aten.min.default": aten.amin.default,
}


class Reduction:
    """The operand and the axes of one of `REDUCTIONS`."""

    def __init__(self, args: Arguments) -> None:
        self.x: Tensor = args["self"]
        require(args.get("dtype") in (None, self.x.dtype))
        self.dims = axes(self.x, args["dim"])
        self.count = math.prod(self.x.shape[dim] for dim in self.dims)
        self.keepdim = args["keepdim"]

    def rows(self) -> Tensor:
        """Return a matrix with a row for each result."""
        kept = [dim for dim in range(self.x.dim()) if dim not in self.dims]
        rows = math.prod(self.x.shape[dim] for dim in kept)
        return self.x.permute(*kept, *self.dims).reshape(rows, self.count)

    def shaped(self, results: Tensor) -> Tensor:
        sizes = [(size, dim in self.dims) for dim, size in enumerate(self.x.shape)]
        return results.reshape([1 if gone else n for n, gone in sizes if self.keepdim or not gone])


@general(*_OVER_AXES)
def over_every_axis(op: OpOverload, args: Arguments) -> Tensor:
    """`mean`, `amax` or `amin` over every axis."""
    require(args.get("dtype") is None)
    return _OVER_AXES[str(op)](args["self"], axes(args["self"], None))


@general(*REDUCTIONS)
def over_one_element(op: OpOverload, args: Arguments) -> Tensor:
    """A view, if the axes have one element."""
    require((reduction := Reduction(args)).count == 1)
    return reduction.shaped(reduction.x)


@general(*REDUCTIONS, adapts=True)
def with_the_other_keepdim(op: OpOverload, args: Arguments) -> Tensor:
    """The same, with the other `keepdim`, and a view."""
    reduction = Reduction(args)
    return reduction.shaped(op(reduction.x, reduction.dims, not reduction.keepdim))


@general(*REDUCTIONS, adapts=True)
def over_the_last_axis(op: OpOverload, args: Arguments) -> Tensor:
    """The same, over the last axis of a matrix."""
    reduction = Reduction(args)
    return reduction.shaped(op(reduction.rows(), [-1], True))


@general(*REDUCTIONS, dtypes=WIDE, adapts=True)
def one_axis_at_a_time(op: OpOverload, args: Arguments) -> Tensor:
    """The same, one axis at a time."""
    reduction = Reduction(args)
    require(len(reduction.dims) > 1)
    x = reduction.x
    for dim in reduction.dims:
        x = op(x, [dim], True)
    return reduction.shaped(x)


@general("mean.dim", dtypes=LONG_RANGE)
def mean_as_sum(op: OpOverload, args: Arguments) -> Tensor:
    """`sum`, times a constant."""
    static((reduction := Reduction(args)).count)
    total = losing(reduction.x.sum(reduction.dims, reduction.keepdim), 1)  # One more rounding.
    return total * (1 / reduction.count)


@general("sum.dim_IntList", dtypes=LONG_RANGE)
def sum_as_mean(op: OpOverload, args: Arguments) -> Tensor:
    """`mean`, times a constant."""
    static((reduction := Reduction(args)).count)
    return reduction.x.mean(reduction.dims, reduction.keepdim) * reduction.count


@general("mean.dim", "amax.default")
def reduction_as_pool(op: OpOverload, args: Arguments) -> Tensor:
    """`avg_pool2d` or `max_pool2d`"""
    static((reduction := Reduction(args)).count)
    x, dims = reduction.x, reduction.dims
    require(op is aten.amax.default or reduction.count <= MOST_TERMS_IN_FLOAT32)
    pool = aten.max_pool2d if op is aten.amax.default else aten.avg_pool2d
    if dims != list(range(dims[0], dims[-1] + 1)):
        x, dims = reduction.rows(), [1]
    if x.dim() != 4 or dims[0] < 2:
        x, dims = x.reshape(1, math.prod(x.shape[: dims[0]]), reduction.count, -1), [2]
    kernel = [x.shape[dim] if dim in dims else 1 for dim in (2, 3)]
    return reduction.shaped(pool(x, kernel, kernel))


@general("sum.dim_IntList", "mean.dim")
def reduction_as_product(op: OpOverload, args: Arguments) -> Tensor:
    """A matrix product with a constant column."""
    static((reduction := Reduction(args)).count)
    require(reduction.count <= MOST_TERMS_IN_FLOAT32)
    weight = number(1 / reduction.count if op is aten.mean.dim else 1, reduction.x).item()
    return reduction.shaped(reduction.rows().mm(reduction.x.new_full((reduction.count, 1), weight)))


@general("sum.dim_IntList", "mean.dim")
def reduction_as_linear(op: OpOverload, args: Arguments) -> Tensor:
    """`linear` with a constant row, for the last axis. It needs no view."""
    static((reduction := Reduction(args)).count)
    require(reduction.count <= MOST_TERMS_IN_FLOAT32 and reduction.dims == [reduction.x.dim() - 1])
    return reduction.shaped(_by_a_row(op, reduction.x))


@general("sum.dim_IntList", "mean.dim", dtypes=WIDE)
def reduction_in_blocks(op: OpOverload, args: Arguments) -> Tensor:
    """Two such `linear`s, for more terms than one may add."""
    static(count := (reduction := Reduction(args)).count)
    require(count > MOST_TERMS_IN_FLOAT32)
    block = max(size for size in range(1, math.isqrt(count) + 1) if count % size == 0)
    require(count // block <= MOST_TERMS_IN_FLOAT32)
    partial = losing(_by_a_row(op, reduction.rows().reshape(-1, block)), 1)
    return reduction.shaped(_by_a_row(op, partial.reshape(-1, count // block)))


def _by_a_row(op: OpOverload, x: Tensor) -> Tensor:
    weight = number(1 / x.shape[-1] if op is aten.mean.dim else 1, x).item()
    return aten.linear(x, x.new_full((1, x.shape[-1]), weight))


@general("sum.dim_IntList", dtypes=WIDE)
def sum_by_halving(op: OpOverload, args: Arguments) -> Tensor:
    """Additions of ever smaller halves."""
    return _by_halving(Reduction(args), torch.add)


@general("amax.default", dtypes=ANY)
def amax_by_halving(op: OpOverload, args: Arguments) -> Tensor:
    """`maximum` of ever smaller halves."""
    return _by_halving(Reduction(args), torch.maximum)


def _by_halving(reduction: Reduction, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    static(reduction.count)
    x = reduction.x
    for dim in reduction.dims:
        odd_ones = []
        while half := x.shape[dim] // 2:
            if x.shape[dim] % 2:
                odd_ones.append(part(x, dim, 2 * half, None))
            x = combine(part(x, dim, 0, half), part(x, dim, half, 2 * half))
        for odd in odd_ones:
            x = combine(x, odd)
    return reduction.shaped(x)


@general("amax.default", "amin.default")
def opposite_reduction(op: OpOverload, args: Arguments) -> Tensor:
    """The other of the two, on the negated operand."""
    opposite = aten.amin.default if op is aten.amax.default else aten.amax.default
    return -opposite(-args["self"], args["dim"], args["keepdim"])


@general("max.dim", "min.dim", dtypes=ANY)
def without_indices(op: OpOverload, args: Arguments) -> Tensor:
    """`amax` or `amin`, if the indices are not read."""
    values = aten.amax.default if op is aten.max.dim else aten.amin.default
    return values(args["self"], [args["dim"]], args["keepdim"])


@rule("amax.default", dtypes=ANY)
def amax_as_max(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """`max` along one axis."""
    require(len(dims) == 1)
    return x.max(dims[0], keepdim).values


@rule("cumsum.default", dtypes=WIDE)
def cumsum_by_shifting(x: Tensor, dim: int) -> Tensor:
    """Additions of the operand to itself, shifted by 1, 2, 4 and so on."""
    static(size := x.shape[axis(x, dim)])
    for shift in (2**step for step in range((size - 1).bit_length())):
        added = part(x, dim, shift, None) + part(x, dim, 0, size - shift)
        x = torch.cat([part(x, dim, 0, shift), added], dim)
    return x
