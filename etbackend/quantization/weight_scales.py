"""The scales of a weight, from the range of each channel or block."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from etbackend._ir.integers import Quantization

LEAST_SCALE = 1e-15  # The product of two is still a normal float32.
_EMPTY_CHANNEL = 2**-12  # The scale of a channel of zeros, over that of the strongest.
_LARGEST_BIAS = 2**30  # Half of int32, which leaves room for the sum of the products.


def grouped(weight: Tensor, form: Quantization) -> Tensor:
    """Return the elements that share each scale, along a last dimension."""
    if form.block_size:
        (rows, columns), (height, width) = form.scale.shape, form.block_size
        return weight.reshape(rows, height, columns, width).transpose(1, 2).flatten(2)
    if form.axis is None:
        return weight.flatten()
    return weight.movedim(form.axis, 0).reshape(weight.shape[form.axis], -1)


def ranges(weight: Tensor, form: Quantization) -> tuple[Tensor, Tensor]:
    groups = grouped(weight.detach(), form)
    return groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)


def integers(weight: Tensor, form: Quantization) -> Tensor:
    shape, scale, zero_point = _by_block(weight, form)
    steps = (weight.reshape(shape) / scale).round_().add_(zero_point)
    return steps.clamp_(form.min, form.max).to(form.dtype).reshape(weight.shape)


def real(held: Tensor, form: Quantization) -> Tensor:
    """Return what a weight's integers stand for. It is quicker than `form.dequantize`."""
    shape, scale, zero_point = _by_block(held, form)
    steps = held.reshape(shape).float()
    steps = steps.sub_(zero_point) if form.zero_point.any() else steps
    return steps.mul_(scale).reshape(held.shape)


def _by_block(weight: Tensor, form: Quantization) -> tuple[Sequence[int], Tensor, Tensor]:
    """Return a shape for the weight, against which its scales and zero points broadcast."""
    if not form.block_size:
        scale, zero_point = form.spread(weight.dim())
        return weight.shape, scale.float(), zero_point.float()
    (rows, columns), (height, width) = form.scale.shape, form.block_size
    scale, zero_point = (x.float()[:, None, :, None] for x in (form.scale, form.zero_point))
    return (rows, height, columns, width), scale, zero_point


def spanning(
    form: Quantization,
    is_symmetric: bool,
    low: Tensor,
    high: Tensor,
    biases: Iterable[tuple[Tensor, Tensor | float]] = (),
) -> Quantization:
    """Return `form` with scales that span these ranges, and that let the biases fit in int32.

    Args:
        biases: Each with the scale of its layer's operand.
    """
    least, most, zero_point = form.min, form.max, form.zero_point.to(low.device, copy=True)
    if is_symmetric:
        scale = torch.maximum(low / (least - zero_point), high / (most - zero_point))
    else:
        scale = (high - low) / (most - least)
    strongest = torch.where(scale.max() > 0, scale.max(), 1 / most)
    scale = torch.where(scale > 0, scale, strongest * _EMPTY_CHANNEL).clamp(min=LEAST_SCALE)
    for bias, operand in biases:
        needed = bias.detach().to(scale.device).abs() / (operand * _LARGEST_BIAS)
        # The groups of a transposed convolution have their scales in common.
        scale = torch.maximum(scale, needed.reshape(-1, *scale.shape).amax(0))
    if not is_symmetric:
        zero_point = (least - low / scale).round().clamp(least, most).long()
    return replace(form, scale=scale, zero_point=zero_point)
