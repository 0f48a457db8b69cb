"""Bilinear resizing, one axis at a time as PyTorch does it.

The kernels round integers in another way. The antialiased one also adds in its input's dtype, and
lets a NaN spread along an axis that keeps its size.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from etbackend._compat import fakes, pytree
from etbackend.host.correction import Case, correction
from etbackend.host.sums import sum_exactly


def _factors(given: Any) -> list[Any]:
    """One overload takes a list of factors, and the other takes them one by one."""
    return [*pytree.tree_leaves(given), None, None][:2]


def _antialiases_wrongly(case: Case) -> bool:
    x, factors = case.args[0], _factors(case.args[3:])
    sizes = zip(x.shape[2:], case.result.shape[2:], strict=True)
    resizes_both = all(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    return not resizes_both or x.dtype != torch.float32 or factors.count(None) == 1


def _settings(case: Case, antialias: bool) -> dict[str, Any]:
    """Work out, for each axis, how many pixels one result can be read from at any size."""
    sizes, taps = zip(case.args[0].shape[2:], case.result.shape[2:], strict=True), []
    for (given, made), factor in zip(sizes, _factors(case.args[3:]), strict=True):
        fewest = made if isinstance(made, int) else fakes.bounds(made)[0]
        scale = max(fakes.upper_bound(given) / max(fewest - 1, 1), 1 / (factor or 1), 1)
        taps.append(2 * math.ceil(scale if antialias else 1) + 1)
    return {"antialias": antialias, "most_taps": taps}


def _resize(
    x: Tensor,
    sizes: Sequence[Any] | None,
    align_corners: bool,
    *scales: Any,
    antialias: bool,
    most_taps: Sequence[int],
) -> Tensor:
    """Resize the width and then the height. Each pixel is read from at most `most_taps` others."""
    factors = _factors(scales)
    sizes = sizes or [torch.sym_int(n * f) for n, f in zip(x.shape[2:], factors, strict=True)]
    wide = torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else torch.float64
    result = x.to(wide if x.is_floating_point() else torch.int32)
    for axis in (1, 0):
        given, made = (torch.full((1, 1), n, dtype=wide) for n in (x.shape[2 + axis], sizes[axis]))
        if align_corners:
            scale = torch.where(made > 1, (given - 1) / (made - 1), 0)
        else:
            scale = given / made if factors[axis] is None else given * 0 + 1 / factors[axis]
        scale = torch.where(given == made, 1, scale)
        places = torch.arange(sizes[axis], dtype=wide).unsqueeze(1)
        if antialias:
            centre, reach = scale * (places + 0.5), scale.clamp(min=1)
        else:
            centre = scale * places + 0.5 if align_corners else scale * (places + 0.5)
            centre, reach = centre.clamp(min=0.5).minimum(given - 0.5), torch.ones_like(scale)
        reach = torch.where(given == made, 0.5, reach)
        result = _filter_rows(result, centre, reach, given, most_taps[axis]).transpose(2, 3)
    return result.to(x.dtype).contiguous()


resize_integers = correction(
    "upsample_bilinear2d",
    when=lambda case: case.in_integers,
    settings=functools.partial(_settings, antialias=False),
)(_resize)
resize_antialiased = correction(
    "_upsample_bilinear2d_aa",
    when=_antialiases_wrongly,
    settings=functools.partial(_settings, antialias=True),
)(_resize)


def _filter_rows(x: Tensor, centre: Tensor, reach: Tensor, width: Tensor, taps: int) -> Tensor:
    """Weigh the pixels of each row that are within `reach` of each `centre`, by a triangle."""
    places = (centre - reach + 0.5).floor().clamp(min=0) + torch.arange(taps, dtype=centre.dtype)
    inside = places < (centre + reach + 0.5).floor().minimum(width)
    weights = (1 - ((places - centre + 0.5) / reach).abs()).relu() * inside
    weights = weights / sum_exactly(weights, [1], keepdim=True)
    pixels = torch.where(inside, x[..., places.minimum(width - 1).long()], 0)
    if x.is_floating_point():
        return sum_exactly(pixels * weights, [-1])
    # For integers, the weights have as many binary places as 16 bits allow, up to 22.
    powers = torch.tensor([2**n for n in range(23)], dtype=weights.dtype)
    one = (powers * (weights.amax((0, 1)) * powers + 0.5 < 2**15)).amax(0, keepdim=True)
    total = sum_exactly(pixels * (weights * one + 0.5).floor().int(), [-1])
    return ((total + (one / 2).int()) // one.int()).clamp(0, 255)
