"""How far each tensor reaches in each sample, and which samples are unlike the rest."""

import array
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import numpy as np
from torch import Tensor, fx

from etbackend._ir import costs, graphs, meta
from etbackend.quantization import calibration
from etbackend.quantization.accuracy.running import Net, Run, Sample
from etbackend.quantization.places import Places, results_of
from etbackend.quantization.scales import Extent, Tensors
from etbackend.quantization.sequences import Call, evenly_by_method

_FAR = 5  # Times as large.
_HELD = 32  # Samples of each method to fit to.
_STATES, _FEW_HELD = 2**26, 6  # Bytes of their state, beyond which small calls are held fewer.
_FEW_KEPT = (1, 2, 4) * 4  # The scores that a mask keeps of a row, in each further call.


class Extents:
    """It holds an extent for each tensor and sample, with that sample's number."""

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

    def watch(self, run: Run, number: int = -1) -> Iterator[fx.Node]:
        """Yield the steps of a run, and note what it sees."""
        for node in self._watched & run.values.keys():
            self._seen[node].extend((*self._of(node, run.values[node]), number))
        for node in run.steps():
            if node in self._watched:
                self._seen[node].extend((*self._of(node, run.values[node]), number))
            yield node

    def of(self, values: Iterable[fx.Node], without: Collection[int] = ()) -> Extent:
        """Return the extent of several tensors together, in all the samples but some."""
        rows = []
        for node in values:
            if node in self._constants:
                rows.append(np.array([self._constants[node]]))
            else:
                table = self._table(node)
                rest = table[~np.isin(table[:, -1], list(without))] if without else table
                rows.append((rest if len(rest) else table)[:, :-1])
        low, high, least = np.concatenate(rows).T
        return Extent(float(low.min()), float(high.max()), float(least.min()))

    def larger(self, values: Iterable[fx.Node], quantile: float) -> list[int]:
        """Return the samples that have one of these far above its quantile."""
        found: set[int] = set()
        for table in map(self._table, self._watched.intersection(values)):
            table = table[table[:, -1] >= 0]
            sizes = np.abs(table[:, :2]).max(1)
            if usual := np.quantile(sizes, quantile, method="lower"):
                found.update(map(int, table[sizes > _FAR * usual, -1]))
        return sorted(found)

    def _table(self, node: fx.Node) -> np.ndarray:
        return np.array(self._seen[node]).reshape(-1, len(Extent._fields) + 1)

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
    calls: Sequence[Call],
    held_out: Collection[int] = (),
    follow: Callable[[Run, Iterator[fx.Node]], object] = lambda run, steps: list(steps),
) -> Extents:
    """Make every call in float, each from the state that the one before it in its sequence left.

    Args:
        held_out: The calls that are not to be among the `samples`.
        follow: Takes each run through its steps.
    """
    extents, state = Extents(net, places, stored), net.state
    first: dict[str, list[tuple[int, Sample]]] = defaultdict(list)
    fitted = sorted(set(range(len(calls))) - set(held_out))
    held = _to_hold(net, calls, fitted)

    def make(number: int, call: Call) -> None:
        nonlocal state
        sample = Sample(call.method, call.inputs, net.state if call.is_first else state)
        if number in held:
            extents.samples[number] = sample
        if len(first[call.method]) < len(_FEW_KEPT):
            first[call.method].append((number, sample))
        follow(run := Run(net, stored, sample), extents.watch(run, number))
        state = run.state

    calibration.run(make, calls, "calibrating on sample")
    for method, samples in first.items():
        if any(meta.KEPT in node.meta for node in net.methods[method]):
            for count, (number, sample) in zip(_FEW_KEPT, itertools.cycle(samples)):
                extents.hiding.append((number, sample._replace(kept=count)))
                list(extents.watch(Run(net, stored, extents.hiding[-1][1])))
    return extents


def _to_hold(net: Net, calls: Sequence[Call], numbers: Sequence[int]) -> set[int]:
    """A decode shows a layer one token, and holds as large a cache as a prefill does."""
    held = set(evenly_by_method(calls, numbers, _HELD))
    if len(held) * sum(x.nbytes for x in net.state.values()) <= _STATES:
        return held
    largest = max(net.methods, key=lambda name: sum(map(costs.multiplications, net.methods[name])))
    few = evenly_by_method(calls, numbers, _FEW_HELD)
    return {*few, *(number for number in held if calls[number].method == largest)}
