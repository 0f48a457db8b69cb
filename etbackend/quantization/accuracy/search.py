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
_COARSE = 1 / 24  # Where a trial takes long.
_MISLED = 1.5  # Decibels. A method that did more harm has spoilt the order of widening too.

Planner = Callable[[Scheme], Plan]
"""Gives the plan in which every operator that is free to has this scheme."""


@dataclass(frozen=True)
class Effect:
    """What a method did, when it was last tried."""

    gain: float
    is_kept: bool


class Search:
    """Once it is made, `best` is the trial to take.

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
        self.finest = _COARSE if trials.judge.is_sparing else 0
        """The share of the cost that it cares to tell apart."""
        self.effects: dict[Method, Effect] = {}
        self.plain = trials(frozenset(), trials.places.plan)
        self.best = self._with_the_best_methods(self.plain, self.effects)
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
        others = (m for m in self._methods if m not in (Method.JOINS, Method.ODD_SAMPLES))
        return trial.recipe.union(filter(self.trials.applies, others))

    def first(
        self, plans: Sequence[Plan], recipe: Recipe, is_enough: Callable[[Score], bool]
    ) -> Trial:
        """Return the first of some ever wider plans that is good enough, or else the last."""

        def passes(plan: Plan) -> bool:
            return is_enough(self.trials(recipe, plan).score)

        index = bisect.bisect(plans, False, hi=len(plans) - 1, key=passes)
        return self.trials(recipe, plans[index])

    def _with_the_best_methods(self, trial: Trial, effects: dict[Method, Effect]) -> Trial:
        """Add or drop each method in turn, if that measures better."""
        for method in self._methods:
            is_in = method in trial.recipe
            if not is_in and (
                self._is_needless(method, trial.score) or not self.trials.applies(method)
            ):
                continue
            other = self.trials(trial.recipe ^ {method}, trial.plan)
            using, without = (trial, other) if is_in else (other, trial)
            trial = using if self._is_worth_it(method, using.score, without.score) else without
            effects[method] = Effect(using.score.figure - without.score.figure, trial is using)
        return trial

    def _widen(self, scheme: Scheme) -> None:
        start = self.best
        wide = widening.widened(start.plan, self._planner(scheme))
        if wide == start.plan:
            return
        recipe = self.with_every_method(start) - {Method.ODD_SAMPLES}
        effects: dict[Method, Effect] = {}
        if not (plans := self._plans(start.plan, wide, recipe)):
            return
        first = self.first(plans, recipe, self.surely_meets)
        found = self._with_the_best_methods(first, effects)
        if found.score.decibels > first.score.decibels + _MISLED and self.surely_meets(found.score):
            plans = self._plans(start.plan, wide, recipe := found.recipe)
            again = self.first(plans, recipe, self.surely_meets)
            found = again if self.surely_meets(again.score) else found
        elif found is not first or not self.surely_meets(found.score):
            found = self._cut_back([start.plan, *plans[: plans.index(found.plan) + 1]], found)
        self.curve += self.trials.tried(found.recipe, plans) + self.trials.tried(recipe, plans)
        if not self._is_as_good(start.score, found.score):
            self.best, self.effects = found, effects

    def _plans(self, narrow: Plan, wide: Plan, recipe: Recipe) -> list[Plan]:
        before, after = (self.trials.noise(recipe, plan) for plan in (narrow, wide))
        gains = {place: noise - after.get(place, 0) for place, noise in before.items()}
        return widening.widenings(narrow, wide, gains, self._declared, self._tied, self.finest)

    def _cut_back(self, plans: Sequence[Plan], last: Trial) -> Trial:
        """Return the first plan that is as good as the last. It is seldom far from that."""

        def is_enough(score: Score) -> bool:
            return self._is_as_good(score, last.score)

        back = 1
        while back < len(plans) and is_enough(self.trials(last.recipe, plans[-1 - back]).score):
            plans, back = plans[:-back], back * 4
        return self.first(plans[-back:], last.recipe, is_enough)

    def _is_needless(self, method: Method, score: Score) -> bool:
        if method is Method.FEW_VALUES or not self.meets(score):
            return False
        if method is Method.HEADROOM and self.trials.has_steps_to_spare:
            return False
        goal = self.goal if score.metric is None else GOAL
        return method is Method.JOINS or score.decibels >= max(goal, GOAL) + _AMPLE

    def _is_worth_it(self, method: Method, score: Score, than: Score) -> bool:
        """Room is of use on other data, and on this it can only cost."""
        gain = score.decibels - than.decibels
        if self.meets(score) != self.meets(than):
            return self.meets(score)
        if method is Method.FEW_VALUES and self.surely_meets(score):
            return True
        if method in (Method.FEW_VALUES, Method.HEADROOM):
            return gain > -_AS_GOOD
        if score.metric != than.metric:
            return score.figure > than.figure
        return gain >= 0 and gain + score.typical - than.typical > _LEAST_GAIN

    def _is_as_good(self, score: Score, best: Score) -> bool:
        if self.surely_meets(best):
            return self.surely_meets(score)
        if self.meets(best):
            return self.meets(score)
        has_its_metric = score.metric is None or score.figure >= best.figure
        return has_its_metric and score.decibels > best.decibels - _AS_GOOD
