"""How far each tensor reaches in each sample, and which samples are unlike the rest."""

import array
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from etbackend._ir import graphs, meta
from etbackend.quantization import calibration
from etbackend.quantization.accuracy.running import Net, Run, Sample
from etbackend.quantization.places import Places, results_of
from etbackend.quantization.scales import Extent, Tensors

_FAR = 5  # Times as large.
_HELD = 32  # Samples to fit to.
_FEW_KEPT = (1, 2, 4) * 4  # The scores that a mask keeps of a row, in each further call.


class Extents:
    """It holds three numbers for each tensor and sample."""

    def __init__(self, net: Net, places: Places, stored: Tensors) -> None:
        touched = (x for node in places.plan for x in (*node.all_input_nodes, *results_of(node)))
        watched = set(filter(graphs.is_float, touched))
        self._watched = watched - net.tensors.keys()
        groups = set(places.groups.of_place.values())
        fine = (each for each in groups if any(span.reach or span.rough for span in each.spans))
        self._with_least = {value for group in fine for value in group.values}
        self._seen: dict[fx.Node, array.array[float]] = defaultdict(lambda: array.array("f"))
        weights = {weight.node for weight in places.weights.values()}
        rounded = {value for group in groups for value in group.values}
        constants = (watched & net.tensors.keys()) - (weights - rounded)
        self._constants = {node: self._of(node, stored[node]) for node in constants}
        self.samples: dict[int, Sample] = {}
        """Some of them by number, each with the state that it starts from."""
        self.hiding: list[tuple[int, Sample]] = []
        """The first few again, with a mask at work that calibration hardly uses."""

    def watch(self, run: Run) -> Iterator[fx.Node]:
        """Yield the steps of a run, and note what it sees."""
        for node in self._watched & run.values.keys():
            self._seen[node].extend(self._of(node, run.values[node]))
        for node in run.steps():
            if node in self._watched:
                self._seen[node].extend(self._of(node, run.values[node]))
            yield node

    def of(self, values: Iterable[fx.Node], without: Collection[int] = ()) -> Extent:
        """Return the extent of several tensors together, in all the samples but some."""
        rows = []
        for node in values:
            if node in self._constants:
                rows.append(torch.tensor([self._constants[node]]))
            elif without:
                rows.append(self._table(node)[[n not in without for n in range(self._count)]])
            else:
                rows.append(self._table(node))
        lowest, highest = (each.tolist() for each in torch.cat(rows).aminmax(dim=0))
        return Extent(lowest[0], highest[1], lowest[2])

    def larger(self, values: Iterable[fx.Node], count: int, quantile: float) -> list[int]:
        """Return which of the first `count` samples have one of these far above its quantile."""
        is_larger = torch.zeros(count, dtype=torch.bool)
        for node in self._watched.intersection(values):
            sizes = self._table(node)[:count, :2].abs().amax(1)
            if usual := sizes.quantile(quantile, interpolation="lower"):
                is_larger |= sizes > _FAR * usual
        return is_larger.nonzero().flatten().tolist()

    @property
    def _count(self) -> int:
        return len(next(iter(self._seen.values()))) // len(Extent._fields)

    def _table(self, node: fx.Node) -> Tensor:
        return torch.frombuffer(self._seen[node], dtype=torch.float32).view(-1, 3).clone()

    def _of(self, node: fx.Node, x: Tensor) -> Extent:
        """It passes over infinities, such as the padding of a max pool, which saturate anyway."""
        if not x.numel():
            return Extent(0.0, 0.0, math.inf)
        low, high = map(float, x.aminmax())
        if not math.isfinite(low - high):
            x = x.nan_to_num(0.0, 0.0, 0.0)
            low, high = map(float, x.aminmax())
        wants_least = node in self._with_least and (low or high)
        return Extent(low, high, float(x[x != 0].abs().min()) if wants_least else math.inf)


def observe(
    net: Net,
    places: Places,
    stored: Tensors,
    calls: Sequence[Sequence[Any]],
    held_out: Collection[int] = (),
    follow: Callable[[Run, Iterator[fx.Node]], object] = lambda run, steps: list(steps),
) -> Extents:
    """Make every call in float, each from the state that the one before has left.

    Args:
        held_out: The calls that are not to be among the `samples`.
        follow: Takes each run through its steps.
    """
    extents, state = Extents(net, places, stored), net.state
    first: list[Sample] = []
    held = set(evenly(sorted(set(range(len(calls))) - set(held_out)), _HELD))

    def call(number: int, inputs: Sequence[Any]) -> None:
        nonlocal state
        run = Run(net, stored, sample := Sample(inputs, state))
        if number in held:
            extents.samples[number] = sample
        if number < len(_FEW_KEPT):
            first.append(sample)
        follow(run, extents.watch(run))
        state = run.state

    calibration.run(call, calls, "calibrating on sample")
    if any(meta.KEPT in node.meta for node in net.steps):
        for count, (number, sample) in zip(_FEW_KEPT, itertools.cycle(enumerate(first))):
            extents.hiding.append((number, sample._replace(kept=count)))
            list(extents.watch(Run(net, stored, extents.hiding[-1][1])))
    return extents


def evenly(numbers: Sequence[int], most: int) -> list[int]:
    count = min(len(numbers), most)
    return [numbers[index * len(numbers) // count] for index in range(count)]
