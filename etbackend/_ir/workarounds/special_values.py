"""Operators whose kernels treat a NaN or an infinity in another way than PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def floor_divide(x: Tensor, divisor: Tensor, **_: object) -> Tensor:
    """Where the divisor is zero, the kernel ignores its sign, and never gives NaN."""
    return torch.where(divisor == 0, x / divisor, x // divisor)


def divide(x: Tensor, divisor: Tensor, **_: object) -> Tensor:
    """By a single element, the kernel multiplies by the reciprocal, which can overflow."""
    x, divisor = torch.broadcast_tensors(x, divisor)
    if isinstance(x.numel(), int) and x.numel() == 1:
        return (torch.stack([x, x]) / torch.stack([divisor, divisor]))[0]
    return x / divisor


def sign(x: Tensor) -> Tensor:
    """The kernel keeps a NaN, which PyTorch makes 0."""
    return torch.where(x.isnan(), 0, x).sign()


def max_pool(x: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
    """The kernel passes over a NaN. PyTorch gives it, with the index of the window's last one."""
    values, indices = aten.max_pool2d_with_indices(x, *window)
    height, width = x.shape[-2:]
    is_large = not isinstance(area := height * width, int) or area > 2**24
    places = torch.arange(1, area + 1, dtype=torch.float64 if is_large else torch.float32)
    marks = torch.where(x.isnan(), places.view(height, width), 0)
    last, _ = aten.max_pool2d_with_indices(marks, *window)
    return torch.where(last > 0, math.nan, values), torch.where(last > 0, last.long() - 1, indices)


def pdist(x: Tensor, p: float) -> Tensor:
    """For a `p` of 0 or infinity, the kernel passes over a NaN."""
    return _with_nans(aten._pdist_forward(x, p), aten._pdist_forward(x, 1))


def cdist(x: Tensor, other: Tensor, p: float, mode: int | None) -> Tensor:
    return _with_nans(*(aten._cdist_forward(x, other, each, mode) for each in (p, 1)))


def _with_nans(distances: Tensor, sums: Tensor) -> Tensor:
    return torch.where(sums.isnan(), sums, distances)


def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The kernel makes 0 of a NaN that it drops, and does not scale up what it keeps."""
    _, mask = aten.native_dropout(x, p, train)
    return x * mask * (0 if p == 1 else 1 / (1 - p)), mask


def bucketize(x: Any, boundaries: Tensor, **options: Any) -> Tensor:
    """PyTorch puts a NaN beyond the last boundary."""
    return torch.where(x.isnan(), boundaries.shape[0], torch.bucketize(x, boundaries, **options))


def log_softmax_of_one(x: Tensor, *_: object) -> Tensor:
    """The kernel gives 0 for a scalar, even if that is not finite."""
    return x - x
