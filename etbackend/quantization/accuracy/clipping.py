"""Ranges by error: a range is cut where finer steps gain more than its clipped ends lose."""

from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor, fx

from etbackend.quantization.accuracy.sensitivity import MIDDLES, Sensitivity
from etbackend.quantization.groups import Group
from etbackend.quantization.scales import Extent

_SHARES = 2 ** -torch.arange(0, 8, 1 / 6, dtype=torch.float64)  # Of an end, to try.
_CLIPPING = 8  # Its errors have one sign and lie together, so they add up worse than rounding's.
_MOST_BITS = 12  # With more, the steps are too fine to be worth a risk.


class Clipping:
    """
    Args:
        spared: The model's answers, whose largest elements matter the most.
    """

    def __init__(self, sensitivity: Sensitivity, spared: Collection[fx.Node]) -> None:
        self._spared = spared
        self._histograms: dict[fx.Node, Tensor | int] = defaultdict(int)
        for (value, _), histogram in sensitivity.histograms.items():
            self._histograms[value] += histogram

    @staticmethod
    def suits(group: Group) -> bool:
        return group.integers.bits <= _MOST_BITS and not group.fixed and not group.spans

    def __call__(self, group: Group, extent: Extent) -> Extent:
        is_spared = any(value in self._spared for value in group.values)
        histogram = sum(self._histograms[value] for value in group.values)
        if is_spared or not self.suits(group) or not isinstance(histogram, Tensor):
            return extent
        counted = (histogram > 0) & (MIDDLES != 0)
        weights, values = histogram[counted].double(), MIDDLES[counted].clamp(*extent[:2])
        lows, highs = min(extent.low, 0) * _SHARES[:, None], max(extent.high, 0) * _SHARES
        below = (lows - values).clamp(min=0).square() @ weights
        above = (values - highs[:, None]).clamp(min=0).square() @ weights
        spans = 2 * torch.maximum(-lows, highs) if group.integers.symmetric else highs - lows
        steps = spans / (group.integers.max - group.integers.min)
        errors = weights.sum() * steps**2 / 12 + _CLIPPING * (below[:, None] + above)
        low, high = divmod(int(errors.argmin()), len(_SHARES))
        return Extent(float(lows[low]), float(highs[high]), extent.least)
