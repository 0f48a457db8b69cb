"""From the ranges that were seen to the scale of every place."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from etbackend._ir.integers import Quantization
from etbackend.backend.schemes import Integers
from etbackend.quantization import observers, weight_scales
from etbackend.quantization.flatness import Flatness
from etbackend.quantization.groups import Group, Groups
from etbackend.quantization.places import Places, Weight

Tensors = Mapping[fx.Node, Tensor]


class Extent(NamedTuple):
    low: float
    high: float
    least: float
    """The smallest magnitude but for 0, where a `Span` asks for that. Otherwise infinity."""


class Grid(NamedTuple):
    """The numbers that an activation's integers stand for."""

    scale: float
    zero_point: int
    integers: Integers

    def rounded(self, x: Tensor) -> Tensor:
        low, high = self.integers.min - self.zero_point, self.integers.max - self.zero_point
        return x.mul(1 / self.scale).round_().clamp_(low, high).mul_(self.scale)


class RoundedWeight(NamedTuple):
    """A weight that is not simply rounded to the nearest, with the ranges of its rounding."""

    integers: Tensor
    form: Quantization
    low: Tensor
    high: Tensor

    def values(self) -> Tensor:
        return weight_scales.real(self.integers, self.form)


class Computed(Mapping[fx.Node, Tensor]):
    """Stored tensors, of which some are computed whenever they are wanted.

    A large model has no room for each version of its weights.
    """

    def __init__(self, base: Tensors, makers: Mapping[fx.Node, Callable[[], Tensor]]) -> None:
        self._base, self._makers = base, makers

    def __getitem__(self, node: fx.Node) -> Tensor:
        return self._makers[node]() if node in self._makers else self._base[node]

    def __contains__(self, node: object) -> bool:
        return node in self._base

    def __iter__(self) -> Iterator[fx.Node]:
        return iter(self._base)

    def __len__(self) -> int:
        return len(self._base)


@dataclass(frozen=True)
class Scales:
    """All the numbers of a quantized model."""

    places: Places
    activations: Mapping[Group, Grid]
    weights: Mapping[Weight, Quantization]
    tensors: Tensors
    """What the module stores, in float."""

    @classmethod
    def of(
        cls,
        places: Places,
        extent: Callable[[Group], Extent],
        tensors: Tensors,
        rounded: Mapping[Weight, RoundedWeight],
    ) -> "Scales":
        grids, weights, makers = _grids(places.groups, extent), {}, {}
        for weight in dict.fromkeys(places.weights.values()):
            form, is_symmetric = weight.form, weight.encoding.integers.symmetric
            if weight in rounded:
                makers[weight.node], (*_, low, high) = rounded[weight].values, rounded[weight]
            else:
                low, high = weight_scales.ranges(tensors[weight.node], form)
            biases = [(tensors[bias], grids[group].scale) for bias, group in places.biases[weight]]
            weights[weight] = weight_scales.spanning(form, is_symmetric, low, high, biases)
        return cls(places, grids, weights, Computed(tensors, makers))

    def with_tensors(self, changed: Tensors) -> "Scales":
        return replace(self, tensors=ChainMap(changed, self.tensors))  # type: ignore[arg-type]


def observers_for(groups: Groups, kind: Any) -> dict[Group, observers.Made]:
    made = {group: observers.Made() for group in groups.of_place.values()}
    for group, each in made.items():
        limit: observers.Limit | None = None
        if covered := groups.covered(group):
            limit = observers.Covering(made[covered[0]], covered[1])
        elif reader := groups.only_function(group):
            result = groups.of_place[reader]
            limit = Flatness.of(reader, result.fixed[0] if result.fixed else made[result])
        least = weight_scales.LEAST_SCALE
        each.constructor = kind.with_args(spans=group.spans, limit=limit, eps=least)
    return made


def qscheme(integers: Integers, axis: int | None = None) -> torch.qscheme:
    if axis is None:
        return torch.per_tensor_symmetric if integers.symmetric else torch.per_tensor_affine
    return torch.per_channel_symmetric if integers.symmetric else torch.per_channel_affine


def _grids(groups: Groups, extent: Callable[[Group], Extent]) -> dict[Group, Grid]:
    """The observers are those of training, each told what it would have seen."""
    made, grids = observers_for(groups, observers.MinMax), {}
    for group, each in made.items():
        form = group.integers
        each(dtype=form.dtype, quant_min=form.min, quant_max=form.max, qscheme=qscheme(form))
        low, high, each.observer.least = extent(group)
        each.observer.min_val.fill_(low)
        each.observer.max_val.fill_(high)
    for group, each in made.items():
        scale, zero_point = group.fixed or each.observer.calculate_qparams()
        grids[group] = Grid(float(scale), int(zero_point), group.integers)
    return grids
