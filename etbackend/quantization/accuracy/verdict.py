"""Sums up a search. If it fell short, it names the layers at fault and measures what would help."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from torch import fx

from etbackend import numerics
from etbackend._ir import costs, graphs, meta
from etbackend.backend import schemes
from etbackend.backend.rules import Rules
from etbackend.errors import EtBackendError, warn
from etbackend.quantization.accuracy import widening
from etbackend.quantization.accuracy.findings import Findings, Gain, Point, Wide
from etbackend.quantization.accuracy.frontier import frontier
from etbackend.quantization.accuracy.points import label
from etbackend.quantization.accuracy.search import GOAL, Planner, Search
from etbackend.quantization.places import Plan
from etbackend.quantization.selecting import modules_of

_NO_HELP = "Nothing was found to help, short of leaving the whole model in float."
_NAMED = 3  # Layers at fault.
_HELPS = 3  # Decibels, for a change that does not reach the goal.


def findings_of(search: Search, declared: Rules, unpinned: Planner) -> Findings:
    """`unpinned` plans as if no `prefer` had been given."""
    best, start, judge = search.best, search.plain.plan, search.trials.judge
    score, shares = best.score, _shares(start)
    wide: dict[tuple[str, str], float] = defaultdict(float)
    for node in _widened(start, best.plan):
        wide[label(node), _name(best.plan[node].scheme)] += shares[node]
    curve: dict[float, float] = {}
    for trial in (best, *search.curve):
        curve.setdefault(sum(shares[n] for n in _widened(start, trial.plan)), trial.score.figure)
    found = Findings(
        figure=score.figure,
        goal=search.goal,
        plain=search.plain.score.figure,
        has_metric=score.metric is not None,
        decibels=score.decibels,
        parts=score.parts,
        samples=len(score.samples),
        held_out=len(score.samples.keys() & judge.held_out),
        odd_samples=tuple(search.trials.odd),
        without_odd=score.without(search.trials.odd) if search.trials.odd else score.decibels,
        has_choices=judge.points.has_choices,
        methods=tuple(Gain(str(m), e.gain, e.is_kept) for m, e in search.effects.items()),
        wide=tuple(Wide(*key, share) for key, share in wide.items()),
        wide_share=sum(wide.values()),
        curve=tuple(Point(*each) for each in sorted(curve.items())),
        verdict="",
    )
    if search.meets(score):
        return found
    return replace(found, verdict=" ".join(_Adviser(search, found, declared, unpinned).sentences()))


def pronounce(found: Findings) -> None:
    """Warn of a goal that was missed, and refuse noise unless the caller is content with less."""
    if not found.verdict:
        return
    is_noise = max(found.decibels, found.without_odd) < numerics.MOSTLY_NOISE
    state = "is mostly noise" if is_noise else "falls short"
    figures = f"{found.shown(found.figure)}, where the goal is {found.shown(found.goal)}"
    text = f"The quantized model {state}: it reaches {figures}. {found.verdict}"
    if is_noise and (found.has_metric or found.goal >= GOAL):
        raise EtBackendError(f"{text} A lower `goal` accepts it as it is.")
    warn(text)


class _Adviser:
    def __init__(self, search: Search, found: Findings, declared: Rules, unpinned: Planner) -> None:
        self._search, self._found = search, found
        self._declared, self._unpinned = declared, unpinned
        self._best, self._trials = search.best, search.trials
        self._noise = self._trials.noise(self._best.recipe, self._best.plan)

    def sentences(self) -> Iterator[str]:
        found = self._found
        if len(found.parts) > 1:
            yield f"The worst is {min(found.parts, key=found.parts.__getitem__)}."
        if (odd := list(found.odd_samples)) and found.without_odd > found.decibels + 1:
            yield (
                f"The calibration calls {odd} have far larger values than the rest, which reach "
                f"{found.without_odd:.1f} dB. Leave them out if real inputs are not like them."
            )
        if faults := self._faults():
            yield f"Most of the noise comes from {faults}."
        yield self._wider() or self._in_float() or _NO_HELP

    def _faults(self) -> str:
        by_layer: dict[str, float] = defaultdict(float)
        for (value, reader), noise in self._noise.items():
            by_layer[label(value if graphs.producer(value) in self._best.plan else reader)] += noise
        total = sum(by_layer.values())
        worst = sorted(by_layer.items(), key=lambda item: -item[1])[:_NAMED]
        return ", ".join(f"{name} with {x / total:.0%}" for name, x in worst if x > total / 100)

    def _wider(self) -> str | None:
        """`prefer` may have kept the search from a scheme that would do."""
        plan = self._best.plan
        for scheme in widening.wider_schemes(self._declared, plan):
            wide = widening.widened(plan, self._unpinned(scheme))
            score = self._trials(self._search.with_every_method(self._best), wide).score
            if self._search.meets(score):
                return (
                    f"With prefer={_name(scheme)} it reaches {self._found.shown(score.figure)}. "
                    "With no `prefer`, only what needs that is widened."
                )
        return None

    def _in_float(self) -> str | None:
        """The names are what a caller can give, so each takes all the operators that it covers."""
        plan, noise = self._best.plan, self._noise

        def crossing(value: fx.Node, reader: fx.Node, *are_in_float: bool) -> float:
            return costs.elements(value) if are_in_float[0] != are_in_float[1] else 0

        sets = frontier(widening.blocks_of([plan]), noise, crossing, self._search.finest)
        names = [{_nameable(node) for node in each} for each in sets]
        plans = [{n: c for n, c in plan.items() if not _is_named(n, each)} for each in names]
        if not (plans := list(filter(None, plans))):
            return None
        recipe = self._search.with_every_method(self._best)
        trial = self._search.first(plans, recipe, self._search.surely_meets)
        gain = trial.score.decibels - self._best.score.decibels
        if not self._search.meets(trial.score) and gain < _HELPS:
            return None
        share = sum(x for node, x in _shares(plan).items() if node not in trial.plan)
        besides = " as well" if any(map(meta.PINNED.is_on, self._trials.net.steps)) else ""
        where = "in float" if self._declared.has_floats else "on the host, as the chip has no float"
        return (
            f"With in_float={_fewest(plan, trial.plan)}{besides} it reaches "
            f"{self._found.shown(trial.score.figure)}. That runs {share:.0%} of the "
            f"multiplications {where}."
        )


def _widened(start: Plan, plan: Plan) -> list[fx.Node]:
    return [node for node in start if plan[node].scheme != start[node].scheme]


def _shares(plan: Plan) -> Mapping[fx.Node, float]:
    counts = {node: costs.multiplications(node) for node in plan}
    total = sum(counts.values()) or 1
    return {node: count / total for node, count in counts.items()}


def _name(scheme: schemes.Scheme) -> str:
    plain = schemes.plain(scheme)
    described = "Scheme({}-bit activations, {}-bit weights)".format(*widening.bits(scheme))
    return next((name for name, each in vars(schemes).items() if each == plain), described)


def _nameable(node: fx.Node) -> str:
    """An operator in the model's own `forward` has only its own name."""
    return graphs.module_path(node) or graphs.users_call(node)[0]


def _is_named(node: fx.Node, names: Collection[str]) -> bool:
    return graphs.users_call(node)[0] in names or not modules_of(node).isdisjoint(names)


def _fewest(before: Plan, after: Plan) -> list[str]:
    """Name the outermost submodules of which nothing is left in integers."""
    kept = {module for node in after for module in modules_of(node)}
    outermost = (
        min(modules_of(node) - kept - {""}, key=len, default=graphs.users_call(node)[0])
        for node in before
        if node not in after
    )
    return list(dict.fromkeys(outermost))
