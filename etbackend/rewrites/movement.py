"""Rules for views, slices, joins, broadcasts and padding."""

import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from etbackend._compat import OpOverload
from etbackend.rewrites.rule import ANY, NUMBERS, Arguments, general, require, rule
from etbackend.rewrites.tools import (
    MOST_PIECES,
    around,
    aten,
    axis,
    number,
    pad_axis,
    part,
    resized,
    static,
    with_rank,
)


@general("unsqueeze_copy.default", "squeeze_copy.dims", "permute_copy.default", dtypes=ANY)
def as_view(op: OpOverload, args: Arguments) -> Tensor:
    """A view, if only axes of size 1 come, go or move."""
    x = args["self"]
    moved = [dim % x.dim() for dim in args.get("dims", ()) if x.shape[dim] != 1]
    require(moved == sorted(moved))
    return x.reshape(op(**args).shape)


@rule("as_strided_copy.default", dtypes=ANY)
def strided_as_view(x: Tensor, size: list[int], stride: list[int], offset: int | None) -> Tensor:
    """A view, if it reads every element in order, as after a global pool in NHWC."""
    static(*size, *stride, *x.shape)
    require(not offset and math.prod(size) == x.numel())
    require(all(n == 1 or stride[dim] == math.prod(size[dim + 1 :]) for dim, n in enumerate(size)))
    return x.reshape(size)


@rule("view_copy.default", dtypes=ANY)
def view_as_squeeze(x: Tensor, size: list[int]) -> Tensor:
    """`squeeze` and `unsqueeze`, if only axes of size 1 come or go."""
    static(*(shape := x.reshape(size).shape), *x.shape)
    require([n for n in x.shape if n != 1] == [n for n in shape if n != 1])
    for dim, wanted in enumerate([*shape, None]):
        while dim < x.dim() and x.shape[dim] == 1 and wanted != 1:
            x = x.squeeze([dim])
        if wanted == 1 and (dim == x.dim() or x.shape[dim] != 1):
            x = x.unsqueeze(dim)
    return x


@rule("permute_copy.default", dtypes=ANY)
def permute_in_steps(x: Tensor, dims: list[int]) -> Tensor:
    """A series of swaps of the middle two of four axes."""
    shape, order = x.shape, list(range(x.dim()))
    for place, dim in enumerate(dim % len(shape) for dim in dims):
        found = order.index(dim)
        blocks = (order[:place], order[place:found], [dim], order[found + 1 :])
        sizes = [math.prod(shape[each] for each in block) for block in blocks]
        if sizes[1] != 1 and sizes[2] != 1:
            x = x.reshape(sizes).permute(0, 2, 1, 3)
        order.insert(place, order.pop(found))
    return x.reshape([shape[dim] for dim in order])


@rule("select_copy.int", dtypes=ANY)
def select_as_slice(x: Tensor, dim: int, index: int) -> Tensor:
    """A slice and a view."""
    static(index)
    return part(x, dim, index, index + 1 or None).reshape(resized(x.shape, axis(x, dim)))


@rule("split_with_sizes_copy.default", dtypes=ANY)
def split_as_slices(x: Tensor, sizes: list[int], dim: int) -> list[Tensor]:
    """Slices."""
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [part(x, dim, start, stop) for start, stop in ends]


@rule("slice_copy.Tensor", dtypes=ANY)
def slice_as_split(x: Tensor, dim: int, start: Any, stop: Any) -> Tensor:
    """`split_with_sizes`"""
    taken = _taken(x, dim, start, stop, 1)
    sizes = (taken.start, len(taken), x.shape[dim] - taken.stop)
    return x.split_with_sizes([size for size in sizes if size], dim)[1 if taken.start else 0]


@rule("slice_copy.Tensor", dtypes=ANY)
def slice_without_a_step(x: Tensor, dim: int, start: Any, stop: Any, step: int) -> Tensor:
    """A view with an axis for the step, and a slice of that."""
    require(step > 1)
    dim, taken = axis(x, dim), _taken(x, dim, start, stop, step)
    if len(taken) == 1:
        return part(x, dim, taken.start, taken.start + 1)
    (outer, size, inner), length = around(x, dim), len(taken) * step
    if size < length:
        x = torch.cat([x, part(x, dim, 0, length - size)], dim)
    first = min(taken.start, x.shape[dim] - length)
    rows = part(x, dim, first, first + length).reshape(outer, len(taken), step, inner)
    column = taken.start - first
    return part(rows, 2, column, column + 1).reshape(resized(x.shape, dim, len(taken)))


@rule("slice_copy.Tensor", dtypes=ANY)
def slice_as_lookup(x: Tensor, dim: int, start: Any, stop: Any, step: int) -> Tensor:
    """`index_select`"""
    taken = _taken(x, dim, start, stop, step)
    return x.index_select(dim, torch.arange(taken.start, taken.stop, step))


def _taken(x: Tensor, dim: int, start: Any, stop: Any, step: int) -> range:
    static(x.shape[dim], start, stop, step)
    require(taken := range(x.shape[dim])[start:stop:step])
    return taken


@rule("slice_scatter.default", dtypes=ANY)
def slice_scatter_as_cat(x: Tensor, new: Tensor, dim: int, start: Any, stop: Any) -> Tensor:
    """Slices and `cat`."""
    require(x.dtype == new.dtype)
    taken = _taken(x, dim, start, stop, 1)
    before = [part(x, dim, 0, taken.start)] if taken.start else []
    after = [part(x, dim, taken.stop, None)] if taken.stop < x.shape[dim] else []
    return torch.cat([*before, new, *after], dim)


@rule("copy.default", dtypes=ANY)
def copy_as_expand(x: Tensor, source: Tensor) -> Tensor:
    """`expand`"""
    return source.to(x.dtype).expand(x.shape)


@rule("cat.default", dtypes=ANY)
def cat_in_pairs(tensors: list[Tensor], dim: int) -> Tensor:
    """The same, two at a time and without empty operands."""
    require(len({x.dtype for x in tensors}) == 1)
    require(tensors := [x for x in tensors if x.numel()])
    while len(tensors) > 1:
        tensors = [torch.cat(tensors[n : n + 2], dim) for n in range(0, len(tensors), 2)]
    return tensors[0]


@rule("cat.default")
def cat_as_padding(tensors: list[Tensor], dim: int) -> Tensor:
    """A sum of the operands, each padded to its place."""
    require(all(x.numel() for x in tensors) and len(tensors) <= MOST_PIECES)
    dim = axis(tensors[0], dim)
    static(*(ends := list(itertools.accumulate(x.shape[dim] for x in tensors))))
    placed = (
        pad_axis(x, dim, end - x.shape[dim], ends[-1] - end, -0.0)
        for x, end in zip(tensors, ends, strict=True)
    )
    return functools.reduce(torch.add, placed)


@rule("expand_copy.default", dtypes=ANY)
def expand_as_repeat(x: Tensor, size: list[int]) -> Tensor:
    """`repeat`"""
    x, counts = _to_expand(x, size)
    return x.repeat(counts)


@rule("expand_copy.default", dtypes=NUMBERS)
def expand_as_mul(x: Tensor, size: list[int]) -> Tensor:
    """A multiplication by ones along each axis."""
    x, counts = _to_expand(x, size)
    for dim, count in enumerate(counts):
        x = x if count == 1 else x * x.new_ones(resized([1] * x.dim(), dim, count))
    return x


def _to_expand(x: Tensor, size: list[int]) -> tuple[Tensor, list[int]]:
    """Return the operand with the rank of the result, and the number of copies on each axis."""
    x = x.reshape(with_rank(x.shape, len(size)))
    counts = [new if old == 1 and new != -1 else 1 for old, new in zip(x.shape, size, strict=True)]
    static(*counts)
    return x, counts


@rule("repeat.default", dtypes=ANY)
def repeat_as_cat(x: Tensor, counts: list[int]) -> Tensor:
    """`cat` of copies, which doubles them where there are many."""
    static(*counts)
    require(all(counts))
    x = x.reshape(with_rank(x.shape, len(counts)))
    for dim, count in enumerate(counts):
        copies, held = x, 1
        while count > 8 * held:
            copies, held = torch.cat([copies] * 8, dim), 8 * held
        rest = [part(copies, dim, 0, count % held * x.shape[dim])] if count % held else []
        x = torch.cat([copies] * (count // held) + rest, dim)
    return x


@rule("repeat.default", dtypes=ANY)
def repeat_as_expand(x: Tensor, counts: list[int]) -> Tensor:
    """`expand` along a new axis, and a view."""
    x = x.reshape(with_rank(x.shape, len(counts)))
    for dim, count in enumerate(counts):
        if count != 1:
            outer, size, inner = around(x, dim)
            copies = x.reshape(outer, 1, size * inner).expand(-1, count, -1)
            x = copies.reshape(resized(x.shape, dim, count * size))
    return x


@rule("constant_pad_nd.default", dtypes=ANY)
def pad_as_cat(x: Tensor, pad: list[int], value: Any) -> Tensor:
    """`cat` with constant blocks, and slices where the padding is negative."""
    static(*pad)
    for n, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        dim = x.dim() - 1 - n
        x = part(x, dim, max(-before, 0), min(after, 0) or None)
        blocks = {
            size: number(value, x).expand(resized(x.shape, dim, size))
            for size in {before, after}
            if size > 0
        }
        pieces = (blocks.get(before), x, blocks.get(after))
        x = torch.cat([piece for piece in pieces if piece is not None], dim)
    return x


@rule("constant_pad_nd.default", dtypes=ANY)
def pad_whole(x: Tensor, pad: list[int], value: Any) -> Tensor:
    """`pad`"""
    return aten.pad(x, pad, "constant", number(value, x).item())


@general("full.default", "full_like.default", dtypes=ANY)
def full_as_expand(op: OpOverload, args: Arguments) -> Tensor:
    """`expand` of one number."""
    like = op(**args)
    return number(args["fill_value"], like).expand(like.shape)
