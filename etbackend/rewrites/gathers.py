"""Rules that pick elements: lookups, writes at an index, flips, masks and upsampling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from etbackend import _compat
from etbackend._compat import fakes
from etbackend._ir.spans import Span
from etbackend._ir.tensors import inverse
from etbackend.rewrites.rule import ANY, require, rule
from etbackend.rewrites.tools import (
    MOST_PIECES,
    around,
    aten,
    axis,
    is_known,
    part,
    resized,
    spanning,
    static,
    with_rank,
)

Indices = list[Tensor | None]
Sizes = list[Any] | None


@rule("index_select.default", dtypes=ANY)
def lookup_as_slices(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Slices and `cat`, for constant indices."""
    require(is_known(index) and x.dim())
    picks = index.flatten().tolist()
    require(picks and min(picks) >= 0 and max(picks) < x.shape[dim])
    step = picks[1] - picks[0] if picks[1:] else 1
    if step > 0 and picks == list(range(picks[0], picks[-1] + 1, step)):
        return part(x, dim, picks[0], picks[-1] + 1, step)
    runs: list[list[int]] = []
    for pick in picks:
        if runs and runs[-1][1] == pick:
            runs[-1][1] += 1
        else:
            runs.append([pick, pick + 1])
    require(len(runs) <= MOST_PIECES)
    piece = functools.cache(functools.partial(part, x, dim))
    return torch.cat([piece(*run) for run in runs], dim)


@rule("index_select.default", dtypes=ANY)
def lookup_as_embedding(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`embedding`, with the axis moved to the front."""
    outer, size, inner = around(x, dim := axis(x, dim))
    table = x.reshape(outer, size, inner).transpose(0, 1) if dim else x
    rows = aten.embedding(table.reshape(size, outer * inner), index.flatten())
    rows = rows.reshape(index.numel(), outer, inner).transpose(0, 1) if dim else rows
    return rows.reshape(resized(x.shape, dim, index.numel()))


@rule("index_select.default", dtypes=ANY)
def lookup_as_index(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index`"""
    return aten.index.Tensor(x, [*[None] * axis(x, dim), index.flatten()])


@rule("index_select.default", dtypes=ANY)
def lookup_as_gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`gather`"""
    along = index.reshape(resized([1] * x.dim(), dim := axis(x, dim), index.numel()))
    return x.gather(dim, along.expand(resized(x.shape, dim, index.numel())))


@rule("embedding.default", dtypes=ANY)
def embedding_as_lookup(table: Tensor, indices: Tensor, *for_training: Any) -> Tensor:
    """`index_select`"""
    return table.index_select(0, indices.flatten()).reshape(*indices.shape, table.shape[1])


@rule("index.Tensor", dtypes=ANY)
def index_axis_by_axis(x: Tensor, indices: Indices) -> Tensor:
    """`index_select` along each axis, if each index varies along axes of its own."""
    given = _from_the_start(x, indices)
    require(list(given) == list(range(min(given), max(given) + 1)))
    varying = [n - i.dim() for i in given.values() for n in range(i.dim()) if i.shape[n] != 1]
    require(varying == sorted(set(varying)))
    shape = aten.index.Tensor(x, indices).shape
    for dim, index in given.items():
        x = x.index_select(dim, index.flatten())
    return x.reshape(shape)


@rule("index.Tensor", dtypes=ANY)
def index_as_one_lookup(x: Tensor, indices: Indices) -> Tensor:
    """One `index_select` over all the indexed axes, for constant indices."""
    given = _from_the_start(x, indices)
    require(len(given) > 1 and all(map(is_known, given.values())))
    static(*(sizes := [x.shape[dim] for dim in given]))
    with _compat.untraced():
        terms = (i.long() * math.prod(sizes[n + 1 :]) for n, i in enumerate(given.values()))
        flat = functools.reduce(torch.add, terms)
    # PyTorch puts the new axes where the indexed ones were, or first if those were apart.
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = [dim for dim in range(x.dim()) if dim not in given]
    moved = x.permute(*others[:first], *given, *others[first:])
    picked = moved.flatten(first, first + len(given) - 1).index_select(first, flat.flatten())
    return picked.reshape(aten.index.Tensor(x, indices).shape)


def _from_the_start(x: Tensor, indices: Indices) -> dict[int, Tensor]:
    """Return the index for each axis that has one, with no negative entry."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    require(given and all(i.dtype in (torch.int32, torch.int64) for i in given.values()))
    for dim, index in given.items():
        if not is_known(index) or (index < 0).any():
            given[dim] = torch.where(index < 0, index + x.shape[dim], index)
    return given


@rule("gather.default", dtypes=ANY)
def gather_as_lookup(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index_select` on the flat operand."""
    places = torch.arange(x.numel()).reshape(x.shape).gather(dim, index)
    return x.flatten().index_select(0, places.flatten()).reshape(index.shape)


@rule("flip.default", dtypes=ANY)
def flip_as_lookup(x: Tensor, dims: list[int]) -> Tensor:
    """`index_select`"""
    for dim in dims:
        static(size := x.shape[axis(x, dim)])
        x = x.index_select(dim, torch.arange(size - 1, -1, -1))
    return x


@rule("unfold_copy.default", dtypes=ANY)
def unfold_as_lookup(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    """`index_select` and `permute`"""
    static(x.shape[dim := axis(x, dim)])
    with _compat.untraced():
        places = torch.arange(x.shape[dim]).unfold(0, size, step).contiguous()
    picked = x.index_select(dim, places.flatten())
    return picked.reshape(resized(x.shape, dim, *places.shape)).movedim(dim + 1, -1)


@rule("diagonal_copy.default", dtypes=ANY)
def diagonal_as_lookup(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    """`index_select` on the two axes, merged."""
    x = x.movedim((first, second), (-2, -1))
    static(*(sizes := x.shape[-2:]))
    with _compat.untraced():
        places = torch.arange(math.prod(sizes)).reshape(sizes).diagonal(offset).contiguous()
    return x.flatten(-2).index_select(-1, places)


@rule("index_put.default", dtypes=ANY)
def put_as_lookup(x: Tensor, indices: Indices, values: Tensor) -> Tensor:
    """`index_select` on the operand and the values joined, for one index. A KV cache needs it."""
    dim, new, sources = _put_along_one_axis(x, indices, values)
    return torch.cat([x, new], dim).index_select(dim, sources)


@rule("index_put.default", dtypes=(torch.float32,), in_integers=True)
def put_as_product(x: Tensor, indices: Indices, values: Tensor) -> Tensor:
    """Products with zeros and ones from the host, and their sum, for a chip with no lookup."""
    dim, new, sources = _put_along_one_axis(x, indices, values)
    (outer, size, inner), count = around(x, dim), new.shape[dim]
    static(outer, size, count)
    places = sources[None, :, None]
    is_kept, is_hit = places < size, places == torch.arange(size, size + count).repeat(outer, 1, 1)
    keeps, hits = (spanning(each.to(x.dtype), Span(high=1)) for each in (is_kept, is_hit))
    kept = spanning(x.reshape(outer, size, inner) * keeps, Span(times_operand=1))
    return (kept + hits.bmm(new.reshape(outer, count, inner))).reshape(x.shape)


def _put_along_one_axis(x: Tensor, indices: Indices, values: Tensor) -> tuple[int, Tensor, Tensor]:
    """Return the axis, the values in full, and where each slice comes from if those follow `x`."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    require(len(given) == 1 and values.dtype == x.dtype)
    dim, index = given.popitem()
    require(index.dim() == 1 and index.dtype in (torch.int32, torch.int64))
    size, count = x.shape[dim], index.shape[0]
    sources = torch.arange(size).index_put([index], torch.arange(size, size + count))
    return dim, values.expand(resized(x.shape, dim, count)), sources


@rule("slice_scatter.default", dtypes=ANY)
def slice_scatter_as_put(
    x: Tensor, new: Tensor, dim: int, start: Any, stop: Any, step: int
) -> Tensor:
    """`index_put`"""
    static(size := x.shape[dim := axis(x, dim)], start, stop, step)
    index = torch.tensor(range(size)[start:stop:step])
    return aten.index_put(x, [*[None] * dim, index], new)


@rule("where.self")
def where_as_one_side(condition: Tensor, x: Tensor, other: Tensor) -> Tensor:
    """One of the operands, if a constant mask picks only that one."""
    require(is_known(condition) and (condition.all() or not condition.any()))
    shape = torch.broadcast_shapes(condition.shape, x.shape, other.shape)
    return (x if condition.all() else other).expand(shape)


@rule("where.self")
def where_as_lookup(condition: Tensor, x: Tensor, other: Tensor) -> Tensor:
    """`index_select` on both operands joined. Unlike arithmetic, it lets no masked NaN through."""
    shape = torch.broadcast_shapes(condition.shape, x.shape, other.shape)
    sizes = with_rank(condition.shape, len(shape))
    order = sorted(range(len(shape)), key=lambda dim: bool(sizes[dim] == 1))
    rows, width = condition.numel(), math.prod(shape[dim] for dim in order if sizes[dim] == 1)
    first, second = (
        each.reshape(1, 1).expand(1, width)
        if each.numel() == 1
        else each.expand(shape).permute(order).reshape(rows, width)
        for each in (x, other)
    )
    middle, end = first.shape[0], first.shape[0] + second.shape[0]
    index = torch.where(condition.flatten(), torch.arange(middle), torch.arange(middle, end))
    picked = torch.cat([first, second]).index_select(0, index)
    return picked.reshape([shape[dim] for dim in order]).permute(inverse(order))


@rule("upsample_nearest2d.vec")
def nearest_as_expand(x: Tensor, size: Sizes, scales: Sizes) -> Tensor:
    """`expand`, for whole factors at which PyTorch repeats each pixel equally often."""
    static(*(size or ()), *(x.shape[2:] if size else ()))
    largest = fakes.largest_shape(x)[2:]
    for dim, sources in enumerate(_nearest_sources(largest, x.dtype, size, scales), start=2):
        factor = len(sources) // largest[dim - 2]
        require(factor and (size or scales[dim - 2] == factor))  # type: ignore[index]
        require(sources == [place // factor for place in range(largest[dim - 2] * factor)])
        outer, length, inner = around(x, dim)
        copies = x.reshape(outer * length, 1, inner).expand(-1, factor, -1)
        x = copies.reshape(resized(x.shape, dim, length * factor))
    return x


@rule("upsample_nearest2d.vec")
def nearest_as_lookup(x: Tensor, size: Sizes, scales: Sizes) -> Tensor:
    """`index_select` along each axis."""
    static(*(size or ()), *x.shape[2:])
    rows, columns = map(torch.tensor, _nearest_sources(x.shape[2:], x.dtype, size, scales))
    return x.index_select(2, rows).index_select(3, columns)


def _nearest_sources(
    shape: Sequence[int], dtype: torch.dtype, size: Sizes, scales: Sizes
) -> list[list[int]]:
    """Ask the operator where each row and each column comes from, since it rounds in floats."""
    with _compat.untraced():
        wide = torch.promote_types(dtype, torch.float32)
        places = torch.meshgrid([torch.arange(n, dtype=wide) for n in shape], indexing="ij")
        rows, columns = aten.upsample_nearest2d.vec(torch.stack(places)[None], size, scales)[0]
        return [rows[:, 0].long().tolist(), columns[0].long().tolist()]


@rule("upsample_bilinear2d.vec")
def bilinear_as_lookups(x: Tensor, size: Sizes, align_corners: bool, scales: Sizes) -> Tensor:
    """A weighted sum of two lookups along each axis."""
    static(*(size or ()), *x.shape[2:])
    shape = aten.upsample_bilinear2d.vec(x, size, align_corners, scales).shape
    for dim in (3, 2):
        old, new = x.shape[dim], shape[dim]
        with _compat.untraced():
            places = torch.arange(new, dtype=torch.promote_types(x.dtype, torch.float32))
            if align_corners:
                places = places * ((old - 1) / max(new - 1, 1))
            elif old != new:
                step = 1 / scales[dim - 2] if scales else old / new
                places = ((places + 0.5) * step - 0.5).clamp(0)
            low = places.long().clamp(max=old - 1)
            high = low if old == new else (low + 1).clamp(max=old - 1)
            share = (places - low).clamp(0, 1).reshape(new, *[1] * (3 - dim))
            shares = (1 - share).to(x.dtype), share.to(x.dtype)
        x = x.index_select(dim, low) * shares[0] + x.index_select(dim, high) * shares[1]
    return x
