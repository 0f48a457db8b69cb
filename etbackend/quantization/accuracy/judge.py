"""How close a rounded model is to the float one, on every sample and in every part."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from etbackend import numerics
from etbackend.quantization import sequences
from etbackend.quantization.accuracy import tokens
from etbackend.quantization.accuracy.points import Points
from etbackend.quantization.accuracy.running import Net, RoundedRun, Rounding, Run, Sample
from etbackend.quantization.scales import Tensors
from etbackend.quantization.sequences import Call

Metric = Callable[[str, list[Any], list[Any]], float]
"""Of a method's name, the rounded model's flattened results for one call, and the float model's."""

_REMEMBERED = 2**27  # Bytes of the float model's answers. If they take more, it is run again.
_FEW, _FLOOR = 4, 1e-3  # See `Judge.signals`.
_WORST, _BEST = 1e6, 1e-8  # Ratios of noise to signal. Beyond them nothing counts.
_ERRORS, _MOST_DOUBT = 3, 2.0  # Standard errors of the mean, and the most decibels for those.


@dataclass
class Answer:
    """What the float model has for one sample."""

    values: dict[fx.Node, Tensor] = field(default_factory=dict)
    """At the points and the choices."""
    parts: dict[fx.Node, Tensor] = field(default_factory=dict)
    results: list[Any] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        held = [*self.values.values(), *self.parts.values(), *self.results]
        return sum(x.nbytes for x in set(held) if isinstance(x, Tensor))


@dataclass(frozen=True)
class Score:
    decibels: float
    """Of the worst part."""
    parts: dict[str, float]
    samples: dict[int, float]
    """Each that was judged, by its worst part."""
    typical: float
    """The mean decibels of all parts and samples, in which no one of them hides the others."""
    metric: float | None
    doubt: float
    """The decibels by which the figure of as many other samples may well be lower."""

    @property
    def figure(self) -> float:
        return self.decibels if self.metric is None else self.metric

    def without(self, samples: Sequence[int]) -> float:
        """Return about what `decibels` would be if these were left out."""
        others = [each for n, each in self.samples.items() if n not in samples]
        return numerics.ratio(len(others), sum(10 ** (-each / 10) for each in others))


class Judge:
    """It makes the calls of each sequence in their order, from the initial state."""

    def __init__(
        self, net: Net, points: Points, calls: Sequence[Call], metric: Metric | None
    ) -> None:
        self.net, self.points, self.metric, self._calls = net, points, metric, calls
        self.judged = sequences.thinned(calls, net.steps)
        """The calls that it makes."""
        self.is_sparing = len(self.judged) < len(calls)
        self.held_out = sequences.held_out(calls)
        """The samples to which nothing is fitted."""
        self.loud: Collection[int] = ()
        """Those whose size says nothing of the others'."""
        self._answers: list[Answer] = []
        self._room = _REMEMBERED
        self._signals: list[Tensor] = []
        self._sizes: list[Tensor] = []
        self._names = [
            name if points.count(node) == 1 else f"part {index} of {name}"
            for node, name in points.names.items()
            for index in range(points.count(node))
        ]
        self._names += (f"the probabilities of {points.names[node]}" for node in points.logits)

    def answer(self, run: Run, steps: Iterable[fx.Node]) -> Answer:
        """Follow a run in float."""
        answer, points = Answer(), self.points
        for node in steps:
            if node in points.names or node in points.choices:
                answer.values[node] = run.values[node]
            if node in points.joined:
                answer.parts[node] = points.parts(node, run.values, answer.parts)
        answer.parts = {node: each for node, each in answer.parts.items() if node in points.names}
        answer.results = run.results() if self.metric else []
        return answer

    def learn(self, run: Run, steps: Iterable[fx.Node]) -> None:
        """Take the answer to the next call."""
        answer = self.answer(run, steps)
        if len(self._signals) in self.judged:
            self._room -= answer.nbytes
            self._answers = [*self._answers, answer] if self._room > 0 else []

        def signal(node: fx.Node) -> Tensor:
            x = answer.values[node]
            return x - x[x.isfinite()].mean() if node in self.points.ranked and x.numel() > 1 else x

        def ones(node: fx.Node) -> Tensor:
            return torch.ones_like(answer.values[node])

        def of_rows(node: fx.Node) -> Tensor:
            return torch.full_like(answer.values[node][..., 0], math.sqrt(tokens.SIGNAL))

        self._signals.append(self._energies(answer, signal, of_rows))
        self._sizes.append(self._energies(answer, ones, ones))

    @functools.cached_property
    def signals(self) -> Tensor:
        """The energy that each sample's noise is measured against, in each part.

        A few numbers may be near 0 by chance, and a rare class is so in most samples. So a share
        of it is the mean of all the usual samples, the more the fewer numbers there are.
        """
        signals, sizes = torch.stack(self._signals), torch.stack(self._sizes)
        usual = [number for number in range(len(signals)) if number not in self.loud]
        mean = signals[usual].sum(0) / sizes[usual].sum(0)
        mean = mean.where(mean.isfinite(), signals.sum(0) / sizes.sum(0))
        share = _FEW / (_FEW + sizes**2) + _FLOOR
        has_signal = (signals.sum(0) > 0) & (sizes > 0)  # Another method's parts have no size.
        return signals.lerp(mean * sizes, share).where(has_signal, math.nan)

    def score(self, rounding: Rounding) -> Score:
        noises, metrics = [], []
        state = own_state = self.net.state
        for number, answer in zip(self.judged, self._all_answers(), strict=True):
            run, errors = RoundedRun(self.net, rounding, self._sample(number, state)), {}
            for node in run.steps():
                if node in self.points.names:
                    errors[node] = run.values[node] - answer.values[node]
                if node in self.points.choices:
                    run.values[node] = answer.values[node]
            noises.append(self._noises(answer, errors))
            state = run.state
            if self.metric:
                if self.points.choices:  # A metric sees the model's own.
                    run = RoundedRun(self.net, rounding, self._sample(number, own_state))
                    list(run.steps())
                metrics.append(self.metric(run.method, run.results(), answer.results))
                own_state = run.state
        return self._summed(torch.stack(noises) / self.signals[self.judged], metrics)

    def best_metric(self) -> float:
        """Return the metric of the float model itself."""
        assert self.metric is not None
        answers = zip(self.judged, self._all_answers(), strict=True)
        scores = [self.metric(self._calls[n].method, x.results, x.results) for n, x in answers]
        return sum(scores) / len(scores)

    def _sample(self, number: int, state: Tensors) -> Sample:
        method, inputs, is_first = self._calls[number]
        return Sample(method, inputs, self.net.state if is_first else state)

    def _all_answers(self) -> Iterator[Answer]:
        if len(self._answers) == len(self.judged):
            yield from self._answers
            return
        state = self.net.state
        for number in self.judged:
            run = Run(self.net, self.net.tensors, self._sample(number, state))
            yield self.answer(run, run.steps())
            state = run.state

    def _noises(self, answer: Answer, errors: Tensors) -> Tensor:
        def in_probabilities(node: fx.Node) -> Tensor:
            return tokens.as_it_counts(errors[node], answer.values[node])

        return self._energies(answer, errors.__getitem__, in_probabilities)

    def _energies(
        self,
        answer: Answer,
        tensor_at: Callable[[fx.Node], Tensor],
        for_logits: Callable[[fx.Node], Tensor],
    ) -> Tensor:
        """Return the sum of the squares in each part, where the float model is finite."""
        sums = [torch.zeros(0, dtype=torch.float64)]
        for node in self.points.names:
            if node not in answer.values:  # It is another method's.
                sums.append(torch.zeros(self.points.count(node), dtype=torch.float64))
                continue
            x = tensor_at(node).detach().double().where(answer.values[node].isfinite(), 0)
            squares = x.nan_to_num(math.inf).square().flatten()
            if node in answer.parts:
                sums.append(answer.parts[node].flatten().bincount(squares, self.points.count(node)))
            else:
                sums.append(squares.sum()[None])
        for node in self.points.logits:
            x = for_logits(node) if node in answer.values else torch.zeros(1)
            sums.append(x.nan_to_num(math.inf).norm().double().square()[None])
        return torch.cat(sums)

    def _summed(self, ratios: Tensor, metrics: list[float]) -> Score:
        """A sample that is all noise counts much the same however large that noise is."""
        has_signal = ~ratios.isnan().all(0)
        names = itertools.compress(self._names, has_signal.tolist())
        ratios = ratios[:, has_signal] if has_signal.any() else torch.zeros(len(ratios), 1)
        ratios = ratios.clamp(max=_WORST)
        ratios = ratios.where(ratios < 1, 1 + ratios.log())
        means = ratios.nanmean(0)
        if held_out := [row for row, n in enumerate(self.judged) if n in self.held_out]:
            means = means.fmax(ratios[held_out].nanmedian(0).values)  # What was fitted may flatter.
        parts, worst = _decibels(means), ratios[:, means.argmax()]
        worst = worst[~worst.isnan()]
        error = worst.std(correction=0) / worst.mean().clamp(min=_BEST) / math.sqrt(len(worst))
        return Score(
            decibels=min(parts),
            parts=dict(zip(names, parts, strict=False)),
            samples=dict(zip(self.judged, _decibels(ratios.nan_to_num(0).amax(1)), strict=True)),
            typical=float(-10 * ratios.clamp(min=_BEST).log10().nanmean()),
            metric=sum(metrics) / len(metrics) if metrics else None,
            doubt=min(numerics.ratio(1 + _ERRORS * float(error), 1), _MOST_DOUBT),
        )


def _decibels(ratios: Tensor) -> list[float]:
    return [numerics.ratio(1, each) for each in ratios.tolist()]
