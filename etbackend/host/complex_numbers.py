"""Complex arithmetic on real and imaginary parts, where the host has no kernel or a wrong one."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from etbackend.host.correction import correction

_on_complex = functools.partial(correction, when=lambda case: case.is_complex, needs_kernel=False)


def from_parts(real: Tensor, imaginary: Tensor) -> Tensor:
    """No kernel makes a complex number of two floats.

    So the imaginary part is divided by -i. That would make NaN of an infinity, which is looked up.
    """
    dtype = real.dtype.to_complex()
    real, imaginary = torch.broadcast_tensors(real, imaginary)
    table = [complex(0, each) for each in (0, math.inf, -math.inf, math.nan, -1)]
    values, flat = torch.tensor(table, dtype=dtype), imaginary.flatten()
    kind = (flat == math.inf) * 1 + (flat == -math.inf) * 2 + flat.isnan() * 3
    turned = torch.where(kind == 0, flat, 0).to(dtype) / values[torch.full_like(kind, 4)]
    return torch.stack([real.flatten().to(dtype), turned, values[kind]]).sum(0).view(real.shape)


@_on_complex("view_as_complex")
def from_pairs(pairs: Tensor) -> Tensor:
    return from_parts(*pairs.unbind(-1))


def _polar(size: Tensor, angle: Tensor) -> Tensor:
    return from_parts(size * angle.cos(), size * angle.sin())


@_on_complex("exp")
def exp(z: Tensor) -> Tensor:
    real, imaginary = _parts(z)
    return _polar(real.exp(), imaginary)


@_on_complex("abs")
def magnitude(z: Tensor) -> Tensor:
    """The kernel squares both parts, which overflows."""
    real, imaginary = (part.abs() for part in _parts(z))
    large, small = real.maximum(imaginary), real.minimum(imaginary)
    size = large * (1 + torch.where(large == small, 1, small / large).square()).sqrt()
    return torch.where((real == math.inf) | (imaginary == math.inf), math.inf, size)


@_on_complex("add")
def add(z: Any, other: Any, *, alpha: complex = 1) -> Tensor:
    """The kernels for arithmetic refuse an operand of another dtype, and of some shapes."""
    (a, b), (c, d) = _both(z, other if alpha == 1 else _product(other, complex(alpha)))
    return from_parts(a + c, b + d)


@_on_complex("sub")
def sub(z: Any, other: Any, *, alpha: complex = 1) -> Tensor:
    (a, b), (c, d) = _both(z, other if alpha == 1 else _product(other, complex(alpha)))
    return from_parts(a - c, b - d)


def _product(z: Any, other: Any) -> Tensor:
    (a, b), (c, d) = _both(z, other)
    return from_parts(a * c - b * d, a * d + b * c)


@_on_complex("div.Tensor", "div.Scalar")
def div(z: Any, other: Any) -> Tensor:
    """Smith's method. The kernel squares the divisor's parts, and does not broadcast."""
    (a, b), (c, d) = _both(z, other)
    is_flat = c.abs() >= d.abs()
    large, small = torch.where(is_flat, c, d), torch.where(is_flat, d, c)
    ratio = torch.where(large == 0, 0, small / large)
    size = torch.where(large == 0, 0, large + small * ratio)
    real = torch.where(is_flat, a + b * ratio, a * ratio + b)
    imaginary = torch.where(is_flat, b - a * ratio, b * ratio - a)
    return from_parts(real / size, imaginary / size)


def _both(z: Any, other: Any) -> list[tuple[Tensor, ...]]:
    dtype = torch.result_type(z, other)
    return [_parts(torch.as_tensor(each, dtype=dtype)) for each in (z, other)]


def _parts(z: Tensor) -> tuple[Tensor, ...]:
    return torch.view_as_real(z).unbind(-1)


join = _on_complex("complex")(from_parts)
polar = _on_complex("polar")(_polar)
mul = _on_complex("mul")(_product)
