"""The way from planned methods and their calibration data to their scales."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from etbackend._ir import graphs, tensors
from etbackend.backend.rules import Rules
from etbackend.backend.schemes import Scheme
from etbackend.errors import EtBackendError, summary
from etbackend.quantization import sequences
from etbackend.quantization.accuracy import rotation, verdict, widening
from etbackend.quantization.accuracy.extents import observe
from etbackend.quantization.accuracy.findings import Findings, Gain
from etbackend.quantization.accuracy.judge import Metric, Score
from etbackend.quantization.accuracy.running import Net
from etbackend.quantization.accuracy.search import GOAL, Search
from etbackend.quantization.accuracy.trials import Method, Trials
from etbackend.quantization.converting import tied_lookups
from etbackend.quantization.joint import Joint
from etbackend.quantization.places import Places, Plan, plan_in
from etbackend.quantization.scales import Scales, Tensors
from etbackend.quantization.sequences import Call

_OBSERVERS = ("histogram", "minmax")
_OF_RANGES = (Method.ODD_SAMPLES, Method.CLIPPING, Method.FEW_VALUES, Method.HEADROOM)
_FINEST = 200  # Decibels.
_LARGEST = 1e30  # Stands for a metric that is infinite, which JSON could not hold.


@dataclass(frozen=True)
class Aim:
    """The options of `quantize` that are about accuracy."""

    goal: float | None
    metric: Callable[[Any, Any], Any] | None
    observer: str
    integer_io: bool

    def __post_init__(self) -> None:
        goal = self.goal
        is_number = isinstance(goal, int | float) and not isinstance(goal, bool)
        if goal is not None and not (is_number and math.isfinite(goal)):
            raise EtBackendError(f"`goal` is {goal!r}. Give a number of decibels, such as 20.")
        if self.metric is not None and (not callable(self.metric) or goal is None):
            raise EtBackendError(
                "`metric` is a function of the quantized model's output and the float model's, "
                "and needs a `goal` in its own units."
            )
        if self.observer not in _OBSERVERS:
            raise EtBackendError(
                f"There is no observer {self.observer!r}. Choose from {', '.join(_OBSERVERS)}."
            )


class Tuned(NamedTuple):
    joint: Joint
    scales: Scales
    divisors: Tensors
    findings: Findings | None


Planner = Callable[[Joint, Scheme, bool], Plan]
"""Gives the plan for a scheme, and is told whether to keep what `prefer` pins."""


@torch.no_grad()
def tune(
    modules: Mapping[str, fx.GraphModule],
    calls: Sequence[Call],
    aim: Aim,
    declared: Rules,
    planner: Planner,
    may_rotate: bool,
) -> Tuned:
    """Return the methods in one graph, the best scales that were found, and what was measured."""
    joint = Joint(modules)
    net, plan = Net(joint), plan_in(joint.module)
    if aim.goal is None or not plan:
        extents = observe(net, places := Places(plan), net.tensors, calls)
        scales = Scales.of(places, lambda group: extents.of(group.values), net.tensors, {})
        return Tuned(joint, scales, {}, None)
    decibels = GOAL if aim.metric else min(max(aim.goal, GOAL), _FINEST)

    def trials_of(joint: Joint, calls: Sequence[Call]) -> Trials:
        plan, metric = plan_in(joint.module), _flattened(aim.metric, modules)
        return Trials(Net(joint), plan, calls, tied_lookups(joint.module, plan), metric, decibels)

    def plain_scores(joint: Joint) -> Iterator[Score]:
        """Yield what plain rounding gives in the narrowest schemes, and then in the widest."""
        few = sequences.thinned(calls, net.steps)
        trials = trials_of(joint, [calls[number] for number in few])
        yield trials(frozenset(), plan := trials.places.plan).score
        for scheme in widening.wider_schemes(declared, plan):
            plan = widening.widened(plan, planner(joint, scheme, True))
        yield trials(frozenset(), plan).score

    enough = aim.goal if aim.metric else decibels
    turned = rotation.tried(joint, calls, plain_scores, enough) if may_rotate else None
    joint = turned.joint if turned else joint
    trials = trials_of(joint, calls)
    _refuse_unreachable(aim, trials)
    left_out = set(_OF_RANGES) if aim.observer == "minmax" else set()
    if aim.integer_io and widening.wider_schemes(declared, plan):
        left_out.add(Method.JOINS)  # The output would be in float.
    if turned and turned.is_kept and trials.judge.is_sparing:
        left_out.add(Method.EQUALIZATION)  # It would be a third version of a large model's weights.
    methods = [method for method in Method if method not in left_out]
    # An integer input has one scale for all its readers.
    readers = [x.users for x in trials.net.inputs if aim.integer_io and graphs.is_float(x)]
    search = Search(trials, aim.goal, methods, declared, lambda s: planner(joint, s, True), readers)
    found = verdict.findings_of(search, declared, lambda scheme: planner(joint, scheme, False))
    if turned:
        gain = Gain(rotation.NAME, turned.gain, turned.is_kept)
        found = replace(found, plain=turned.plain, methods=(gain, *found.methods))
    recipe = search.best.recipe
    return Tuned(joint, trials.scales(recipe, search.best.plan), trials.divisors(recipe), found)


def _refuse_unreachable(aim: Aim, trials: Trials) -> None:
    if aim.metric and aim.goal is not None and (best := trials.judge.best_metric()) < aim.goal:
        best = best if best > -_LARGEST / len(trials.calls) / 2 else math.nan
        raise EtBackendError(
            f"The float model itself scores {best:.4g} by `metric`, and the goal is {aim.goal:g}. "
            "Give a `goal` in the metric's units, of a metric for which higher is better."
        )


def _flattened(
    metric: Callable[[Any, Any], Any] | None, modules: Mapping[str, fx.GraphModule]
) -> Metric | None:
    def score(method: str, got: list[Any], want: list[Any]) -> float:
        assert metric is not None
        nest = modules[method].graph.process_outputs
        try:
            result = float(metric(*(nest(tensors.clones(each)) for each in (got, want))))
        except Exception as error:
            raise EtBackendError(
                f"`metric` failed ({summary(error)}). It is given the quantized model's output "
                "and the float model's, for one sample, and must return one number."
            ) from error
        return max(-_LARGEST, min(result, _LARGEST)) if not math.isnan(result) else -_LARGEST

    return metric and score
