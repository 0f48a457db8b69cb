"""Tries each method, and then widens until the goal is met."""

import bisect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from torch import fx

from etbackend.backend.rules import Rules
from etbackend.backend.schemes import Scheme
from etbackend.quantization.accuracy import widening
from etbackend.quantization.accuracy.judge import Score
from etbackend.quantization.accuracy.trials import Method, Recipe, Trial, Trials
from etbackend.quantization.places import Plan

GOAL = 20.0
_AMPLE = 10  # Decibels above the goal, from which the weights and the ranges are left as they are.
_LEAST_GAIN = 0.2  # Of the worst part's decibels and the typical ones together.
_AS_GOOD = 0.5  # Decibels. Where the goal is out of reach, no more is widened for less.

Planner = Callable[[Scheme], Plan]
"""Gives the plan in which every operator that is free to has this scheme."""


@dataclass(frozen=True)
class Effect:
    """What a method did, when it was last tried."""

    gain: float
    is_kept: bool


class Search:
    """
    Args:
        methods: Those that it may use.
        tied: Sets of operators that must have one width.
    """

    def __init__(
        self,
        trials: Trials,
        goal: float,
        methods: Sequence[Method],
        declared: Rules,
        planner: Planner,
        tied: Collection[Collection[fx.Node]],
    ) -> None:
        self.trials, self.goal, self._methods = trials, goal, methods
        self._declared, self._planner, self._tied = declared, planner, tied
        self.effects: dict[Method, Effect] = {}
        self.plain = trials(frozenset(), trials.places.plan)
        self.best = self.narrowest = self._with_the_best_methods(self.plain, self.effects)
        self.curve = [self.best]
        """The widths that were tried."""
        for scheme in widening.wider_schemes(declared, self.plain.plan):
            if not self.meets(self.best.score):
                self._widen(scheme)

    def meets(self, score: Score) -> bool:
        return score.figure >= self.goal

    def surely_meets(self, score: Score) -> bool:
        """A search that stopped just at the goal would leave half of all other data below it."""
        return score.figure - (score.doubt if score.metric is None else 0) >= self.goal

    def with_every_method(self, trial: Trial) -> Recipe:
        """In a model that is mostly noise, a method may have had no chance to show its use."""
        costless = {Method.EQUALIZATION, Method.CLIPPING, Method.ERROR_FEEDBACK, Method.BIASES}
        usable = filter(self.trials.applies, costless.intersection(self._methods))
        return trial.recipe.union(usable)

    def first(
        self, plans: Sequence[Plan], recipe: Recipe, is_enough: Callable[[Score], bool]
    ) -> Trial:
        """Return the first of some ever wider plans that is good enough, or else the last."""

        def passes(plan: Plan) -> bool:
            return is_enough(self.trials(recipe, plan).score)

        return self.trials(
            recipe, plans[bisect.bisect(plans, False, hi=len(plans) - 1, key=passes)]
        )

    def _with_the_best_methods(self, trial: Trial, effects: dict[Method, Effect]) -> Trial:
        """Add or drop each method in turn, if that measures better."""
        for method in self._methods:
            is_in, score = method in trial.recipe, trial.score
            ample = (GOAL if score.metric is not None else max(GOAL, self.goal)) + _AMPLE
            is_needless = self.meets(score) and (method is Method.JOINS or score.decibels >= ample)
            if not is_in and (is_needless or not self.trials.applies(method)):
                continue
            other = self.trials(trial.recipe ^ {method}, trial.plan)
            using, without = (trial, other) if is_in else (other, trial)
            trial = using if _is_better(using.score, without.score) else without
            if not self.meets(trial.score) and self.meets(using.score):
                trial = using
            effects[method] = Effect(using.score.figure - without.score.figure, trial is using)
        return trial

    def _widen(self, scheme: Scheme) -> None:
        start, wanted = self.best, self._planner(scheme)
        wide = {
            node: wanted[node]
            if node in wanted and widening.is_wider(wanted[node].scheme, now.scheme)
            else now
            for node, now in start.plan.items()
        }
        if wide == start.plan:
            return
        recipe = self.with_every_method(start) - {Method.ODD_SAMPLES}
        before, after = (self.trials.noise(recipe, plan) for plan in (start.plan, wide))
        gains = {place: noise - after.get(place, 0) for place, noise in before.items()}
        plans = widening.widenings(start.plan, wide, gains, self._declared, self._tied)
        if not plans:
            return
        effects: dict[Method, Effect] = {}
        found = self.first(plans, recipe, self.surely_meets)
        tuned = self._with_the_best_methods(found, effects)
        if tuned is not found or not self.surely_meets(tuned.score):
            plans = [start.plan, *plans[: plans.index(tuned.plan) + 1]]
            found = self._cut_back(plans, tuned)
        self.curve += self.trials.tried(found.recipe, plans) + self.trials.tried(recipe, plans)
        if not self._is_as_good(start.score, found.score):
            self.best, self.effects = found, effects

    def _cut_back(self, plans: Sequence[Plan], last: Trial) -> Trial:
        """Return the first plan that is as good as the last. It is seldom far from that."""

        def is_enough(score: Score) -> bool:
            return self._is_as_good(score, last.score)

        back = 1
        while back < len(plans) and is_enough(self.trials(last.recipe, plans[-1 - back]).score):
            plans, back = plans[:-back], back * 4
        return self.first(plans[-back:], last.recipe, is_enough)

    def _is_as_good(self, score: Score, best: Score) -> bool:
        if self.surely_meets(best):
            return self.surely_meets(score)
        if self.meets(best):
            return self.meets(score)
        has_its_metric = score.metric is None or score.figure >= best.figure
        return has_its_metric and score.decibels > best.decibels - _AS_GOOD


def _is_better(score: Score, than: Score) -> bool:
    if score.metric is not None and score.metric != than.metric:
        return score.figure > than.figure
    gain = score.decibels - than.decibels
    return gain >= 0 and gain + score.typical - than.typical > _LEAST_GAIN
