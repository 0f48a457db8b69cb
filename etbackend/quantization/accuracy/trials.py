"""Puts methods and widths together, and has the judge score the result."""

import functools
import operator
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum

from torch import fx

from etbackend import _memory, _progress
from etbackend._ir import costs, meta
from etbackend.quantization.accuracy import channels, error_feedback, joins, ranges
from etbackend.quantization.accuracy.biases import BiasCorrection, correctable
from etbackend.quantization.accuracy.equalization import Equalized, equalize
from etbackend.quantization.accuracy.extents import Extents, observe
from etbackend.quantization.accuracy.judge import Judge, Metric, Score
from etbackend.quantization.accuracy.layers import layer_at
from etbackend.quantization.accuracy.points import Points
from etbackend.quantization.accuracy.running import Net, Rounding, Sample
from etbackend.quantization.accuracy.sensitivity import Sensitivity
from etbackend.quantization.groups import Group, Operand
from etbackend.quantization.places import Places, Plan, Weight
from etbackend.quantization.scales import Extent, RoundedWeight, Scales, Tensors
from etbackend.quantization.sequences import Call, evenly, evenly_by_method

_WEIGHED, _ODD_WEIGHED = 12, 2  # Samples for the sensitivity. Each costs as much as four others.
_IN_STEP = 2**29  # Bytes that the samples may hold together, when they run in step.
_LIVE = 4  # Tensors that a run holds at a time, roughly.
_TRIALS_TO_A_COLLECTION = 6
_PROMISING = 0.05  # The share of the noise that an equalization must be predicted to remove.


class Method(StrEnum):
    """In the order in which they are tried."""

    JOINS = "joins on the host"
    ODD_SAMPLES = "ranges without odd samples"
    EQUALIZATION = "equalization"
    CLIPPING = "ranges by error"
    ERROR_FEEDBACK = "rounding with error feedback"
    BIASES = "bias correction"
    FEW_VALUES = "room where few values were seen"
    HEADROOM = "room for larger inputs"


Recipe = frozenset[Method]


@dataclass(frozen=True)
class Trial:
    recipe: Recipe
    plan: Plan
    score: Score


class Trials:
    """Call it with a recipe and a plan. What a method has learnt serves all later trials.

    Args:
        plan: The narrowest. Those that are tried have the same operators, or fewer.
        tied: As for `Rounding`.
        decibels: Those that are aimed at.
    """

    def __init__(
        self,
        net: Net,
        plan: Plan,
        calls: Sequence[Call],
        tied: Collection[fx.Node],
        metric: Metric | None,
        decibels: float,
    ) -> None:
        self.allowed = 10 ** (-decibels / 10)
        self.net, self.places, self.calls, self.tied = net, Places(plan), calls, tied
        self.judge = judge = Judge(net, Points(net, plan), calls, metric)
        extents = observe(net, self.places, net.tensors, calls, judge.held_out, judge.learn)
        operands = [layer.operand for layer in filter(None, map(layer_at, plan))]
        odd = extents.larger([*net.inputs, *operands], 3 / 4)
        self.odd = odd if len(odd) <= len(calls) / 4 else []
        """The few calls that have far larger values than the rest."""
        loud = {*self.odd, *extents.larger(net.inputs, 1 / 4)}
        self.judge.loud = loud if len(loud) < len(calls) else self.odd
        usual = [number for number in extents.samples if number not in self.odd]
        self._usual, self._hiding = usual or list(extents.samples), extents.hiding
        self._samples, self._counts = extents.samples, Counter[object](c.method for c in calls)
        self._stretches = channels.stretches(net, plan, self.judge.points)
        self.joins = joins.for_the_host(net, plan, extents)
        self._plain = _Stage(self, net.tensors, extents)
        self._last: tuple[Recipe, Plan, Scales] | None = None
        self._tried: list[Trial] = []

    def applies(self, method: Method) -> bool:
        """Whether it could change anything. What is fitted needs other samples to be judged on."""
        plan, can_fit = self.places.plan, bool(self.judge.held_out)
        groups = self.places.groups.of_place.values()
        match method:
            case Method.JOINS:
                return bool(self.joins)
            case Method.ODD_SAMPLES:
                return bool(self.odd and groups)
            case Method.EQUALIZATION:
                return bool(self._stretches) and self._is_promising
            case Method.CLIPPING:
                return can_fit and any(map(ranges.may_be_cut, groups))
            case Method.FEW_VALUES:
                return can_fit and any(self._room(group) > 1 for group in groups)
            case Method.HEADROOM:
                return can_fit and any(map(ranges.is_free, groups))
            case Method.ERROR_FEEDBACK:
                return can_fit and bool(error_feedback.roundable(self.net, self.places))
            case Method.BIASES:
                return can_fit and bool(correctable(self.net, plan))

    @property
    def has_steps_to_spare(self) -> bool:
        """Whether some ranges have so many that saturation is their only loss."""
        free = filter(ranges.is_free, self.places.groups.of_place.values())
        return not all(map(ranges.may_be_cut, free))

    def __call__(self, recipe: Recipe, plan: Plan) -> Trial:
        if known := next((t for t in self._tried if (t.recipe, t.plan) == (recipe, plan)), None):
            return known
        scales = self.scales(recipe, plan)
        _progress.report(f"judging trial {len(self._tried) + 1}")
        if self.net.is_large:
            _memory.release(collects=len(self._tried) % _TRIALS_TO_A_COLLECTION == 0)
        self._tried.append(Trial(recipe, plan, self.judge.score(Rounding(scales, self.tied))))
        return self._tried[-1]

    def tried(self, recipe: Recipe, plans: Sequence[Plan]) -> list[Trial]:
        return [trial for trial in self._tried if trial.recipe == recipe and trial.plan in plans]

    def scales(self, recipe: Recipe, plan: Plan, corrects: bool = True) -> Scales:
        """Build a trial. Without `corrects`, the biases stay as they are, which saves a pass."""
        if self._last and self._last[:2] == (recipe, plan):
            return self._last[2]
        stage, left_out = self._stage(recipe), self.joins if Method.JOINS in recipe else ()
        places = Places({node: chosen for node, chosen in plan.items() if node not in left_out})

        def extent(group: Group) -> Extent:
            seen = stage.extents.of(group.values, self.odd if Method.ODD_SAMPLES in recipe else ())
            if Method.CLIPPING in recipe and (cut := stage.ranges.cut(group, seen)) != seen:
                return cut
            roomy = [seen]
            if Method.FEW_VALUES in recipe:
                roomy.append(ranges.beyond(seen, self._room(group)))
            if Method.HEADROOM in recipe:
                roomy.append(stage.ranges.with_cheap_room(group, seen))
            return Extent(min(x.low for x in roomy), max(x.high for x in roomy), seen.least)

        rounded = stage.rounded(places) if Method.ERROR_FEEDBACK in recipe else {}
        scales = Scales.of(places, extent, stage.tensors, rounded)
        if Method.BIASES in recipe and corrects:
            _progress.report("correcting the biases")
            scales = scales.with_tensors(stage.correction(Rounding(scales, self.tied)))
            self._last = recipe, plan, scales
        return scales

    def noise(self, recipe: Recipe, plan: Plan) -> dict[Operand, float]:
        """Predict what each operand's rounding adds to the ratio of noise to signal."""
        scales = self.scales(recipe - {Method.ERROR_FEEDBACK}, plan, corrects=False)
        return self._stage(recipe).sensitivity.noise(scales)

    def divisors(self, recipe: Recipe) -> Tensors:
        return self._equalized.divisors if Method.EQUALIZATION in recipe else {}

    def sensitivity(self, tensors: Tensors) -> Sensitivity:
        signals, count = self.judge.signals, max(_WEIGHED // len(self.net.methods), 2)
        numbers = evenly_by_method(self.calls, self._usual, count)
        samples = [(self._samples[number], signals[number]) for number in numbers]
        samples += [(sample, signals[number]) for number, sample in self._hiding[:3]]
        odd = evenly([number for number in self.odd if number in self._samples], _ODD_WEIGHED)
        unusual = [(self._samples[number], signals[number]) for number in odd]
        axes = {node: axis for each in self._stretches for node, axis in each.axes.items()}
        return Sensitivity(self.judge, self.places, tensors, samples, unusual, axes)

    @property
    def fitted(self) -> list[Sample]:
        """As many samples as can run in step."""
        largest = max(map(costs.nbytes, self.net.steps)) or 1
        numbers = evenly_by_method(self.calls, self._usual, max(_IN_STEP // (_LIVE * largest), 2))
        return [self._samples[number] for number in numbers]

    def _room(self, group: Group) -> float:
        varying = [value for value in group.values if value not in self.net.tensors]
        calls = (self._counts.get(x.meta.get(meta.METHOD), len(self.calls)) for x in varying)
        count = max(map(operator.mul, map(costs.elements, varying), calls), default=0)
        return ranges.room_for_unseen(group, count) if count else 1

    def _stage(self, recipe: Recipe) -> "_Stage":
        return self._equalized_stage if Method.EQUALIZATION in recipe else self._plain

    @functools.cached_property
    def _equalized(self) -> Equalized:
        return equalize(self._stretches, self.places, self.net.tensors, self._plain.sensitivity)

    @functools.cached_property
    def _is_promising(self) -> bool:
        noise = sum(self.noise(frozenset(), self.places.plan).values())
        return self._equalized.gain > _PROMISING * noise

    @functools.cached_property
    def _equalized_stage(self) -> "_Stage":
        tensors = self._equalized.tensors
        return _Stage(self, tensors, observe(self.net, self.places, tensors, self.calls))


class _Stage:
    """What the methods have learnt of the model, with its own weights or with equalized ones."""

    def __init__(self, trials: Trials, tensors: Tensors, extents: Extents) -> None:
        self._trials, self.tensors, self.extents = trials, tensors, extents
        self._rounded: dict[Weight, RoundedWeight] = {}

    @functools.cached_property
    def sensitivity(self) -> Sensitivity:
        return self._trials.sensitivity(self.tensors)

    @functools.cached_property
    def ranges(self) -> ranges.Ranges:
        trials = self._trials
        return ranges.Ranges(self.sensitivity, trials.judge.points.names, trials.allowed)

    @functools.cached_property
    def correction(self) -> BiasCorrection:
        trials = self._trials
        return BiasCorrection(trials.net, trials.places.plan, self.tensors, trials.fitted)

    def rounded(self, places: Places) -> dict[Weight, RoundedWeight]:
        net, samples = self._trials.net, self._trials.fitted
        layers = error_feedback.roundable(net, places)
        if new := {key: each for key, each in layers.items() if key not in self._rounded}:
            self._rounded |= error_feedback.round_weights(net, new, self.tensors, samples)
        return self._rounded
