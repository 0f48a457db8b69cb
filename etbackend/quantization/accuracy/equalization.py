"""Equalization: channels of very different sizes are brought closer, by the weights around them.

What the activations gain, the weights that read them may lose. So each stretch of channels gets
the degree of it that is predicted to leave the least noise, which may be none. Half of it is
SmoothQuant (Xiao and others, 2023).
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from etbackend.quantization import weight_scales
from etbackend.quantization.accuracy.channels import Stretch
from etbackend.quantization.accuracy.sensitivity import Sensitivity
from etbackend.quantization.places import Places
from etbackend.quantization.scales import Tensors

_UNSEEN = 1 / 8  # Of its size before a `relu`, which a channel that seems dead may yet reach.
_LEAST_SIZE, _LEAST_WORTH = 1e-5, 1e-3  # Of a channel, over the largest and over the mean.
_WORTH_IT = 0.8  # The most of its noise that a stretch may be left with.


class Equalized(NamedTuple):
    tensors: Tensors
    divisors: dict[fx.Node, Tensor]
    """By which each activation has been divided, in a shape that broadcasts."""
    gain: float
    """The predicted fall in the ratio of noise to signal."""


def equalize(
    stretches: Iterable[Stretch], places: Places, stored: Tensors, sensitivity: Sensitivity
) -> Equalized:
    tensors, divisors, gain = dict(stored), dict[fx.Node, Tensor](), 0.0
    for stretch in stretches:
        rounded = [node for node in stretch.axes if node in places.groups.of_place]
        if not sensitivity.channels.keys() >= stretch.axes.keys():
            continue
        candidates = _candidates(stretch, rounded or list(stretch.axes), sensitivity)
        noises = [
            _noise_of_activations(rounded, sizes, places, sensitivity)
            + _noise_of_constants(stretch, sizes, places, stored, sensitivity)
            for sizes in candidates
        ]
        if min(noises) < _WORTH_IT * noises[0]:
            sizes, gain = candidates[noises.index(min(noises))], gain + noises[0] - min(noises)
            for node, spread in stretch.constants:
                tensors[node] = tensors[node] * spread(sizes)
            divisors |= {n: sizes.view(-1, *[1] * (-1 - axis)) for n, axis in stretch.axes.items()}
    return Equalized(tensors, divisors, gain)


def _candidates(stretch: Stretch, rounded: Sequence[fx.Node], known: Sensitivity) -> list[Tensor]:
    """Return the divisors to try. The first changes nothing."""
    sizes = {n: known.channels[n].high.maximum(-known.channels[n].low) for n in stretch.axes}
    scaled = (size if node in rounded else size * _UNSEEN for node, size in sizes.items())
    largest = torch.stack(list(scaled)).amax(0)
    if not 0 < largest.max() < torch.inf:
        return [torch.ones_like(largest)]
    size = (largest / largest.max()).clamp(min=_LEAST_SIZE)
    worth = sum(known.channels[node].weight for node in rounded) * size**2
    worth = (worth / worth.mean()).nan_to_num(1).clamp(min=_LEAST_WORTH)
    smoothed = [size * worth**power for power in (-1 / 8, -1 / 4, -1 / 2)]
    return [each / each.max() for each in (size**0, size**0.25, size**0.5, size, *smoothed)]


def _noise_of_activations(
    nodes: Iterable[fx.Node], sizes: Tensor, places: Places, known: Sensitivity
) -> float:
    total = 0.0
    for node in nodes:
        channels, integers = known.channels[node], places.groups.of_place[node].integers
        low, high = float((channels.low / sizes).min()), float((channels.high / sizes).max())
        span = 2 * max(-low, high) if integers.symmetric else high - low
        total += (span / 2**integers.bits) ** 2 / 12 * float(channels.weight @ sizes**2)
    return total


def _noise_of_constants(
    stretch: Stretch, sizes: Tensor, places: Places, stored: Tensors, known: Sensitivity
) -> float:
    total = 0.0
    for node, spread in stretch.constants:
        if node not in known.constants:  # A bias has 32 bits.
            continue
        place, factor = (node, next(iter(node.users))), spread(sizes)
        magnitudes, weights = (stored[node] * factor).abs(), known.constants[node] / factor**2
        if weight := places.weights.get(place):
            bits = weight.encoding.integers.bits
            magnitudes, weights = (
                weight_scales.grouped(x, weight.form) for x in (magnitudes, weights)
            )
        else:
            bits = places.groups.of_place[place].integers.bits
            magnitudes, weights = magnitudes.flatten(), weights.flatten()
        steps = magnitudes.amax(-1) / 2 ** (bits - 1)
        total += float((steps**2 * weights.sum(-1)).sum()) / 12
    return total
