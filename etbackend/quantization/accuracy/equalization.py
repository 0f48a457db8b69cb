"""Equalization: channels of very different sizes are brought closer, by the weights around them.

What the activations gain, the weights that read them may lose. So each stretch of channels gets
the degree of it that is predicted to leave the least noise, which may be none. Half of it is
SmoothQuant (Xiao and others, 2023).
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, fx

from etbackend.quantization import weight_scales
from etbackend.quantization.accuracy.channels import Spread, Stretch
from etbackend.quantization.accuracy.sensitivity import Sensitivity
from etbackend.quantization.places import Places
from etbackend.quantization.scales import Computed, Tensors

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
    stretches: Iterable[Stretch], places: Places, stored: Tensors, known: Sensitivity
) -> Equalized:
    seen = [each for each in stretches if known.channels.keys() >= each.axes.keys()]
    options = {each: _candidates(each, places, known) for each in seen}
    # Two stretches may meet at a constant, which suits either only if the other is equalized too.
    chosen = {each: candidates[-1] for each, candidates in options.items()}
    meeting: dict[fx.Node, list[tuple[Stretch, Spread]]] = defaultdict(list)
    for stretch in seen:
        for node, spread in stretch.constants:
            meeting[node].append((stretch, spread))

    def factor(node: fx.Node) -> Tensor:
        return functools.reduce(torch.mul, (spread(chosen[each]) for each, spread in meeting[node]))

    def scaled(node: fx.Node) -> Callable[[], Tensor]:
        factors = [spread(chosen[each]) for each, spread in meeting[node]]
        return functools.partial(functools.reduce, torch.mul, factors, stored[node])

    def noise(stretch: Stretch, sizes: Tensor) -> float:
        chosen[stretch] = sizes
        constants = (
            _noise_of_constant(x, factor(x), places, stored, known) for x, _ in stretch.constants
        )
        return _noise_of_activations(stretch, sizes, places, known) + sum(constants)

    gains = {}
    entangled = [each for each in seen if any(meeting[x][1:] for x, _ in each.constants)]
    for stretch in seen + entangled:
        noises = [noise(stretch, sizes) for sizes in options[stretch]]
        best = noises.index(min(noises)) if min(noises) < _WORTH_IT * noises[0] else 0
        chosen[stretch], gains[stretch] = options[stretch][best], noises[0] - noises[best]
    changed = list(filter(gains.get, seen))
    makers = {x: scaled(x) for each in changed for x, _ in each.constants}
    divisors = {
        node: chosen[each].view(-1, *[1] * (-1 - axis))
        for each in changed
        for node, axis in each.axes.items()
    }
    return Equalized(Computed(stored, makers), divisors, sum(gains.values()))


def _candidates(stretch: Stretch, places: Places, known: Sensitivity) -> list[Tensor]:
    """Return the divisors to try. The first changes nothing, and the last makes all sizes equal."""
    rounded = stretch.axes.keys() & places.groups.of_place or stretch.axes.keys()
    sizes = {n: known.channels[n].high.maximum(-known.channels[n].low) for n in stretch.axes}
    scaled = (size if node in rounded else size * _UNSEEN for node, size in sizes.items())
    largest = torch.stack(list(scaled)).amax(0)
    if not 0 < largest.max() < torch.inf:
        return [torch.ones_like(largest)]
    size = (largest / largest.max()).clamp(min=_LEAST_SIZE)
    worth = sum(known.channels[node].weight for node in sorted(rounded)) * size**2
    worth = (worth / worth.mean()).nan_to_num(1).clamp(min=_LEAST_WORTH)
    smoothed = [size * worth**power for power in (-1 / 8, -1 / 4, -1 / 2)]
    return [each / each.max() for each in (size**0, size**0.25, size**0.5, *smoothed, size)]


def _noise_of_activations(
    stretch: Stretch, sizes: Tensor, places: Places, known: Sensitivity
) -> float:
    total = 0.0
    for node in filter(places.groups.of_place.__contains__, stretch.axes):
        channels, integers = known.channels[node], places.groups.of_place[node].integers
        low, high = float((channels.low / sizes).min()), float((channels.high / sizes).max())
        span = 2 * max(-low, high) if integers.symmetric else high - low
        total += (span / 2**integers.bits) ** 2 / 12 * float(channels.weight @ sizes**2)
    return total


def _noise_of_constant(
    node: fx.Node, factor: Tensor, places: Places, stored: Tensors, known: Sensitivity
) -> float:
    if node not in known.constants:  # A bias has 32 bits.
        return 0
    place = node, next(iter(node.users))
    both = (stored[node] * factor).abs(), known.constants[node] / factor**2
    if weight := places.weights.get(place):
        bits = weight.encoding.integers.bits
        magnitudes, weights = (weight_scales.grouped(x, weight.form) for x in both)
    else:
        bits = places.groups.of_place[place].integers.bits
        magnitudes, weights = (x.flatten() for x in both)
    steps = magnitudes.amax(-1) / 2 ** (bits - 1)
    return float((steps**2 * weights.sum(-1)).sum()) / 12
