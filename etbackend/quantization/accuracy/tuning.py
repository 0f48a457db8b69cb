"""The way from a planned module and its calibration data to its scales."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from etbackend._ir import graphs, tensors
from etbackend.backend.rules import Rules
from etbackend.backend.schemes import Scheme
from etbackend.errors import EtBackendError, summary
from etbackend.quantization.accuracy import verdict, widening
from etbackend.quantization.accuracy.extents import observe
from etbackend.quantization.accuracy.findings import Findings
from etbackend.quantization.accuracy.judge import Metric
from etbackend.quantization.accuracy.running import Net
from etbackend.quantization.accuracy.search import GOAL, Search
from etbackend.quantization.accuracy.trials import Method, Trials
from etbackend.quantization.places import Places, Plan, plan_in
from etbackend.quantization.scales import Scales, Tensors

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
    scales: Scales
    divisors: Tensors
    findings: Findings | None


@torch.no_grad()
def tune(
    module: fx.GraphModule,
    calls: Sequence[Sequence[Any]],
    aim: Aim,
    declared: Rules,
    planner: Callable[[Scheme, bool], Plan],
    tied_lookups: Collection[fx.Node],
) -> Tuned:
    """Return the best scales that were found, with what was measured on the way.

    Args:
        planner: Gives the plan for a scheme, and is told whether to keep what `prefer` pins.
    """
    net, plan = Net(module), plan_in(module)
    if aim.goal is None or not plan:
        extents = observe(net, places := Places(plan), net.tensors, calls)
        return Tuned(Scales.of(places, lambda g: extents.of(g.values), net.tensors, {}), {}, None)
    decibels = GOAL if aim.metric else min(max(aim.goal, GOAL), _FINEST)
    trials = Trials(net, plan, calls, tied_lookups, _flattened(aim.metric, module), decibels)
    if aim.metric and (best := trials.judge.best_metric()) < aim.goal:
        best = best if best > -_LARGEST / len(calls) / 2 else math.nan
        raise EtBackendError(
            f"The float model itself scores {best:.4g} by `metric`, and the goal is {aim.goal:g}. "
            "Give a `goal` in the metric's units, of a metric for which higher is better."
        )
    left_out = set(_OF_RANGES) if aim.observer == "minmax" else set()
    if aim.integer_io and widening.wider_schemes(declared, plan):
        left_out.add(Method.JOINS)  # The output would be in float.
    methods = [method for method in Method if method not in left_out]
    # An integer input has one scale for all its readers.
    readers = [x.users for x in net.inputs if aim.integer_io and graphs.is_float(x)]
    search = Search(trials, aim.goal, methods, declared, lambda s: planner(s, True), readers)
    found = verdict.findings_of(search, declared, lambda scheme: planner(scheme, False))
    recipe = search.best.recipe
    return Tuned(trials.scales(recipe, search.best.plan), trials.divisors(recipe), found)


def _flattened(metric: Callable[[Any, Any], Any] | None, module: fx.GraphModule) -> Metric | None:
    def score(got: list[Any], want: list[Any]) -> float:
        assert metric is not None
        outputs = (module.graph.process_outputs(tensors.clones(each)) for each in (got, want))
        try:
            result = float(metric(*outputs))
        except Exception as error:
            raise EtBackendError(
                f"`metric` failed ({summary(error)}). It is given the quantized model's output "
                "and the float model's, for one sample, and must return one number."
            ) from error
        return max(-_LARGEST, min(result, _LARGEST)) if not math.isnan(result) else -_LARGEST

    return metric and score
