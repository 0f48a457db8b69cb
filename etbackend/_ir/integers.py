"""`Quantization`: what the integers of one tensor stand for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from etbackend.errors import EtBackendError


@dataclass(frozen=True, eq=False)
class Quantization:
    """How a tensor's integers stand for real numbers: `real = (integer - zero_point) * scale`.

    Two are equal if all their fields are.
    """

    dtype: torch.dtype
    scale: Tensor
    """In float64. It has no dimensions for a whole tensor, one for channels, or one entry for each
    block."""
    zero_point: Tensor
    """In int64, and of the same shape."""
    min: int
    max: int
    axis: int | None = None
    """The dimension of the channels, if each has its own scale."""
    block_size: tuple[int, ...] | None = None
    """The size of a block along each dimension, if each block has its own scale."""

    @property
    def bits(self) -> int:
        """How many bits the integers need. Each is still held in a whole `dtype`."""
        return (self.max - self.min).bit_length()

    def quantize(self, real: Tensor | float) -> Tensor:
        """Return the nearest integers, saturated to `min` and `max`. A tie goes to the even one."""
        real = torch.as_tensor(real, dtype=torch.float64)
        scale, zero_point = self.spread(real.dim())
        return ((real / scale).round() + zero_point).clamp(self.min, self.max).to(self.dtype)

    def dequantize(self, integers: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the real numbers."""
        scale, zero_point = self.spread(integers.dim())
        return integers.double().sub(zero_point).mul_(scale).to(dtype)

    def rounded(self, real: Tensor) -> Tensor:
        """Return the real numbers that the nearest integers stand for, in the dtype of `real`."""
        scale, zero_point = (each.to(real.dtype) for each in self.spread(real.dim()))
        return (real / scale).round_().clamp_(self.min - zero_point, self.max - zero_point) * scale

    def blocks(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return how many elements along each dimension share a scale, in a tensor of this shape.

        Unlike `block_size`, it also answers for a scale per channel or per tensor.
        """
        sizes = (1 if dim == self.axis else max(size, 1) for dim, size in enumerate(shape))
        return self.block_size or tuple(sizes)

    def per_block(self, shape: Sequence[int], size: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return a scale and a zero point for each block of a `size` that divides `blocks`."""
        own = self.blocks(shape)
        if len(size) != len(own) or any(s < 1 or n % s for n, s in zip(own, size, strict=True)):
            raise EtBackendError(
                f"The scales are for blocks of {list(own)}, which {list(size)} does not divide. "
                "Refuse such a weight in a check, which can ask blocks()."
            )
        counts = [max(whole // part, 1) for whole, part in zip(shape, own, strict=True)]
        scale, zero_point = self.scale.reshape(counts), self.zero_point.reshape(counts)
        for dim, (whole, large, small) in enumerate(zip(shape, own, size, strict=True)):
            index = torch.arange(0, whole, small) // large
            scale, zero_point = scale.index_select(dim, index), zero_point.index_select(dim, index)
        return scale, zero_point

    def spread(self, rank: int) -> list[Tensor]:
        """Return the scale and the zero point in a shape that broadcasts against the tensor."""
        both = [self.scale, self.zero_point]
        if self.axis is not None:
            return [each.reshape(-1, *[1] * (rank - 1 - self.axis)) for each in both]
        for dim, size in enumerate(self.block_size or ()):
            both = [each.repeat_interleave(size, dim) for each in both]
        return both

    def _key(self) -> tuple[object, ...]:
        return self.dtype, self.min, self.max, self.axis, self.block_size

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Quantization)
            and self._key() == other._key()
            and torch.equal(self.scale, other.scale)
            and torch.equal(self.zero_point, other.zero_point)
        )

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        if self.block_size:
            return f"{self.bits} bits in blocks of {list(self.block_size)}"
        if self.axis is not None:
            return f"{self.bits} bits, with a scale for each channel of axis {self.axis}"
        return f"{self.bits} bits, scale {float(self.scale):.6g}, zero point {int(self.zero_point)}"


def permuted(quantization: Quantization, order: Sequence[int]) -> Quantization:
    """Return the quantization of a tensor after `permute(order)`."""
    if quantization.axis is not None:
        return replace(quantization, axis=list(order).index(quantization.axis))
    if not quantization.block_size:
        return quantization
    return replace(
        quantization,
        scale=quantization.scale.permute(*order).contiguous(),
        zero_point=quantization.zero_point.permute(*order).contiguous(),
        block_size=tuple(quantization.block_size[dim] for dim in order),
    )
