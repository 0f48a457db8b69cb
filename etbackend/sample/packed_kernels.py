"""The Python runtime's kernels for packed weights. They unpack only the rows that are in use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from etbackend.quantization import unpack
from etbackend.sample.packed import PANEL

_AT_A_TIME = 1 << 20  # Weights that are in float at one time.


@dataclass(frozen=True)
class _Matrix:
    weight: Tensor
    scales: Tensor
    zero_points: Tensor | None
    rows: int
    bits: int
    block_size: int
    factor: float
    dtype: torch.dtype

    def __post_init__(self) -> None:
        panels, blocks, _ = self.scales.shape
        words = blocks * -(-self.block_size // 8) * self.bits // 4
        is_whole = self.weight.shape == (panels, words, PANEL) and panels == -(-self.rows // PANEL)
        if self.bits not in (4, 8) or self.block_size < 1 or not is_whole:
            raise ValueError("its packed weight does not have the shape that it states")

    def dequantize(self, rows: Tensor) -> Tensor:
        def of_rows(panels: Tensor) -> Tensor:
            return panels[rows // PANEL, :, rows % PANEL].contiguous()

        words = of_rows(self.weight)
        length = words.shape[1] * 32 // self.bits
        unsigned = unpack(words.view(torch.uint8), self.bits, length, torch.uint8)
        if self.bits == 4:
            unsigned = unsigned.unflatten(1, (-1, 4, 2)).mT.flatten(1)
        blocks = unsigned.unflatten(1, (self.scales.shape[1], -1))[..., : self.block_size]
        steps = blocks.float() - (1 << self.bits - 1)
        if self.zero_points is not None:
            steps -= of_rows(self.zero_points)[..., None]
        scales = of_rows(self.scales)
        scales = scales.view(torch.bfloat16) if scales.dtype == torch.int16 else scales
        return (
            (steps * (scales.double() * self.factor).float()[..., None]).flatten(1).to(self.dtype)
        )


def _embedding(indices: Tensor, **weight: Any) -> Tensor:
    table = _Matrix(**weight)
    if not indices.is_meta and not ((indices >= 0) & (indices < table.rows)).all():
        raise IndexError(f"an index is out of range for the {table.rows} rows of its table")
    width = table.scales.shape[1] * table.block_size
    return table.dequantize(indices.flatten()).view(*indices.shape, width)


def _linear(input: Tensor, bias: Tensor | None, dynamic: bool, **weight: Any) -> Tensor:
    matrix, x = _Matrix(**weight), _round_tokens(input) if dynamic else input
    result = x.new_empty(*x.shape[:-1], matrix.rows)
    if not x.is_meta:
        for rows in torch.arange(matrix.rows).split(max(_AT_A_TIME // x.shape[-1], 1)):
            own_bias = None if bias is None else bias[rows]
            result[..., rows] = F.linear(x, matrix.dequantize(rows), own_bias)
    return result


def _round_tokens(x: Tensor) -> Tensor:
    """Return each token at the nearest of 256 steps that span it and zero."""
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    scale = ((high - low) / 255).clamp(min=torch.finfo(x.dtype).smallest_normal)
    zero_point = (-128 - (low / scale).round()).clamp(-128, 127)
    return (((x * scale.reciprocal()).round() + zero_point).clamp(-128, 127) - zero_point) * scale


KERNELS: dict[str, Callable[..., Tensor]] = {
    "etbackend.packed_embedding.default": _embedding,
    "etbackend.packed_linear.default": _linear,
}
