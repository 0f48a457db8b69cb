"""Operators whose kernels treat a NaN or an infinity in another way than PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor

from etbackend._compat import fakes
from etbackend.host.correction import Case, correction

aten = torch.ops.aten


def _floors_floats(case: Case) -> bool:
    floors = case.named.get("rounding_mode", "floor") == "floor"
    return floors and case.in_floats and isinstance(case.named["other"], Tensor)


def _divides_by_one_element(case: Case) -> bool:
    dtypes = {getattr(arg, "dtype", None) for arg in case.args[:2]}
    if dtypes not in ({torch.float32}, {torch.float64}) or case.named.get("rounding_mode"):
        return False
    return math.prod(fakes.largest_shape(case.named["other"])) == 1


@correction("floor_divide.default", "div.Tensor_mode", when=_floors_floats)
def floor_divide(x: Tensor, divisor: Tensor, **_: object) -> Tensor:
    """Where the divisor is zero, the kernel ignores its sign, and never gives NaN."""
    return torch.where(divisor == 0, x / divisor, x // divisor)


@correction("div.Tensor", "div.Tensor_mode", when=_divides_by_one_element)
def divide(x: Tensor, divisor: Tensor, **_: object) -> Tensor:
    """By a single element, the kernel multiplies by the reciprocal, which can overflow."""
    x, divisor = torch.broadcast_tensors(x, divisor)
    if isinstance(x.numel(), int) and x.numel() == 1:
        return (torch.stack([x, x]) / torch.stack([divisor, divisor]))[0]
    return x / divisor


@correction("sign", when=lambda case: case.in_floats)
def sign(x: Tensor) -> Tensor:
    """The kernel keeps a NaN, which PyTorch makes 0."""
    return torch.where(x.isnan(), 0, x).sign()


@correction("max_pool2d_with_indices", when=lambda case: case.in_floats)
def max_pool(x: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
    """The kernel passes over a NaN. PyTorch gives it, with the index of the window's last one."""
    values, indices = aten.max_pool2d_with_indices(x, *window)
    height, width = x.shape[-2:]
    is_large = not isinstance(area := height * width, int) or area > 2**24
    places = torch.arange(1, area + 1, dtype=torch.float64 if is_large else torch.float32)
    marks = torch.where(x.isnan(), places.view(height, width), 0)
    last, _ = aten.max_pool2d_with_indices(marks, *window)
    return torch.where(last > 0, math.nan, values), torch.where(last > 0, last.long() - 1, indices)


@correction("_pdist_forward", when=lambda case: case.named["p"] in (0, math.inf))
def pdist(x: Tensor, p: float) -> Tensor:
    """For a `p` of 0 or infinity, the kernel passes over a NaN."""
    return _with_nans(aten._pdist_forward(x, p), aten._pdist_forward(x, 1))


@correction("_cdist_forward", when=lambda case: case.named["p"] == 0)
def cdist(x: Tensor, other: Tensor, p: float, mode: int | None) -> Tensor:
    return _with_nans(*(aten._cdist_forward(x, other, each, mode) for each in (p, 1)))


def _with_nans(distances: Tensor, sums: Tensor) -> Tensor:
    return torch.where(sums.isnan(), sums, distances)


@correction("native_dropout", when=lambda case: case.named["p"] and case.args[2] is not False)
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The kernel makes 0 of a NaN that it drops, and does not scale up what it keeps."""
    _, mask = aten.native_dropout(x, p, train)
    return x * mask * (0 if p == 1 else 1 / (1 - p)), mask


@correction("bucketize.Tensor", when=lambda case: case.named["self"].is_floating_point())
def bucketize(x: Any, boundaries: Tensor, **options: Any) -> Tensor:
    """PyTorch puts a NaN beyond the last boundary."""
    return torch.where(x.isnan(), boundaries.shape[0], torch.bucketize(x, boundaries, **options))


@correction("_log_softmax", when=lambda case: not case.result.dim())
def log_softmax_of_one(x: Tensor, *_: object) -> Tensor:
    """The kernel gives 0 for a scalar, even if that is not finite."""
    return x - x
