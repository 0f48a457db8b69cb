"""Ranges by error: cut where finer steps are worth it, and widened where those are not needed.

Other data goes further than calibration's, and what saturates then does more harm than all the
rounding. So no range is cut for a small gain.
"""

import math
from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor, fx

from etbackend.quantization.accuracy.sensitivity import MIDDLES, Sensitivity
from etbackend.quantization.groups import Group
from etbackend.quantization.scales import Extent

_SHARES = 2 ** -torch.arange(0, 8, 1 / 6, dtype=torch.float64)  # Of an end, to try.
_CLIPPING = 8  # Its errors have one sign and lie together, so they add up worse than rounding's.
_ROOMS = (2, 1.5, 1.25)
_ENOUGH = 4096  # Numbers. Those beyond their range then cost less than rounding to 8 bits does.
_LEAST_ROOM = 1.1
_WORTH_A_CUT, _PRICE_OF_ROOM = 3e-3, 1e-3  # Shares of the noise that the goal allows.
_MOST_BITS = 12  # With more, no range is cut.


def is_free(group: Group) -> bool:
    """Whether neither the chip nor a rule has a say in its range."""
    return not group.fixed and not group.spans


def may_be_cut(group: Group) -> bool:
    return is_free(group) and group.integers.bits <= _MOST_BITS


def room_for_unseen(group: Group, count: int) -> float:
    """Return how much further a range should go, if it was seen in only so many numbers.

    The largest of n normal numbers grows as the root of log n.
    """
    room = math.sqrt(math.log(_ENOUGH) / math.log(max(count, 2)))
    return min(room, max(_ROOMS)) if is_free(group) and room > _LEAST_ROOM else 1


def beyond(extent: Extent, room: float) -> Extent:
    """Return a range that is `room` times as wide. An end at 0 stays, as a `relu`'s does."""
    low, high, least = extent
    more = (room - 1) * (high - low) / (2 if low and high else 1)
    return Extent(low and low - more, high and high + more, least)


class Ranges:
    """It goes by histograms in which each element counts by its effect on the answers.

    Args:
        spared: The model's answers, whose largest elements matter the most.
        allowed: The ratio of noise to signal at the goal.
    """

    def __init__(
        self, sensitivity: Sensitivity, spared: Collection[fx.Node], allowed: float
    ) -> None:
        self._spared, self._allowed = spared, allowed
        self._histograms: dict[fx.Node, list[Tensor]] = defaultdict(list)
        for (value, _), histogram in sensitivity.histograms.items():
            self._histograms[value].append(histogram)

    def cut(self, group: Group, extent: Extent) -> Extent:
        if not may_be_cut(group) or any(value in self._spared for value in group.values):
            return extent
        histogram = self._histogram(group)
        weights, values = histogram[histogram > 0], MIDDLES[histogram > 0].clamp(*extent[:2])
        lows, highs = min(extent.low, 0) * _SHARES[:, None], max(extent.high, 0) * _SHARES
        below = (lows - values).clamp(min=0).square() @ weights
        above = (values - highs[:, None]).clamp(min=0).square() @ weights
        errors = self._rounding(group, lows, highs) + _CLIPPING * (below[:, None] + above)
        if errors[0, 0] - errors.min() < _WORTH_A_CUT * self._allowed:
            return extent
        low, high = divmod(int(errors.argmin()), len(_SHARES))
        return Extent(float(lows[low]), float(highs[high]), extent.least)

    def with_cheap_room(self, group: Group, extent: Extent) -> Extent:
        """Return as large a multiple of a range as adds almost no noise."""
        noise = float(self._rounding(group, *torch.tensor(extent[:2])))
        cheap = (x for x in _ROOMS if noise * (x**2 - 1) < _PRICE_OF_ROOM * self._allowed)
        room = next(cheap, 1) if is_free(group) and noise else 1
        return Extent(extent.low * room, extent.high * room, extent.least)

    def _histogram(self, group: Group) -> Tensor:
        total = torch.zeros(len(MIDDLES))
        for histogram in (each for value in group.values for each in self._histograms[value]):
            total += histogram
        return total.double().where(MIDDLES != 0, 0)

    def _rounding(self, group: Group, low: Tensor, high: Tensor) -> Tensor:
        integers, low, high = group.integers, low.clamp(max=0), high.clamp(min=0)
        span = 2 * torch.maximum(-low, high) if integers.symmetric else high - low
        return self._histogram(group).sum() * (span / (integers.max - integers.min)) ** 2 / 12
