"""The driver: proposes edits, writes them to a copy, plans that, and records what was refused."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch import fx
from torch.export import ExportedProgram

from etbackend._compat import fakes
from etbackend._ir import graphs, meta, programs
from etbackend.legalization import ranges, simplifying
from etbackend.legalization.answers import Solution
from etbackend.legalization.attempt import Attempt, Vetoes
from etbackend.legalization.budget import Budget, facts_of, untied
from etbackend.legalization.calls import Call, Fact
from etbackend.legalization.choosing import Job
from etbackend.legalization.search import Search
from etbackend.legalization.searches import Searches
from etbackend.legalization.weighing import DEAR, Account, Cut, is_a_gain, prices, room_for_tables
from etbackend.target import Target

Result = TypeVar("Result")
_FOLD = "fold"  # The step that replaces a weight by what is computed from it.


def until_accepted(attempt: Callable[[Any], tuple[Result, Mapping[Any, Any]]]) -> Result:
    """Repeat an attempt, leaving out all that earlier ones had refused, until nothing more is."""
    vetoes: dict[Any, Any] = {}
    while True:
        result, refused = attempt(vetoes)
        if refused.keys() <= vetoes.keys():
            return result
        vetoes = {**refused, **vetoes}


def fit(
    methods: Sequence[ExportedProgram],
    targets: Sequence[Target | None],
    folds_weights: bool = True,
    wraps: bool = True,
) -> list[ExportedProgram]:
    """Return the methods of a file, each fitted to its target if it has one. These change too.

    Args:
        folds_weights: Whether a rewrite may replace a weight by what is computed from it.
        wraps: Whether to give the operators their exact forms, which must follow quantization.
    """
    weighed = {n: each for n, each in enumerate(targets) if each and each.rewriting.is_weighed}
    before = [Account.of(methods[n], target) for n, target in weighed.items()]
    cuts = max(map(prices, weighed.values()), key=len, default=())
    for cut in cuts if any(account.host_operators for account in before) else ():
        copies = list(map(programs.copy_program, methods))
        budget = Budget(copies, room_for_tables(before))
        results = _fit(copies, targets, budget, folds_weights, wraps, cut)
        if is_a_gain(before, [Account.of(results[n], target) for n, target in weighed.items()]):
            return results
    # No weighed method is edited then, since they may share a weight that a rewrite replaces.
    others = [None if n in weighed else target for n, target in enumerate(targets)]
    return _fit(methods, others, Budget(methods), folds_weights, wraps)


def _fit(
    methods: Sequence[ExportedProgram],
    targets: Sequence[Target | None],
    budget: Budget,
    folds_weights: bool,
    wraps: bool,
    cut: Cut = DEAR,
) -> list[ExportedProgram]:
    jobs = {}
    for number, (program, target) in enumerate(zip(methods, targets, strict=True)):
        if target:
            searches = Searches(program, target, budget.allowance)
            own = budget.replaceable(by_one_reader=True) if folds_weights else set()
            simplifying.simplify(searches, budget, own)
            jobs[number] = Job(searches, budget, cut)
    replaceable, spent = budget.replaceable() if folds_weights else set(), budget.spent

    def attempt(vetoes: Vetoes) -> tuple[list[ExportedProgram], Vetoes]:
        budget.spent = dict(spent)
        own = {weight for weight in replaceable if (_FOLD, weight) not in vetoes}
        attempts = {number: Attempt(job, own, vetoes) for number, job in jobs.items()}
        results = [attempts[n].program if n in jobs else each for n, each in enumerate(methods)]
        uses = (rewrite.constants for each in attempts.values() for rewrite in each.rewrites)
        if lost := untied(results, uses) & own:
            return results, {(_FOLD, weight): meta.Reason("it is tied") for weight in lost}
        refused = (each.conclude(wraps) for each in attempts.values())
        return results, {key: reason for each in refused for key, reason in each.items()}

    results = until_accepted(attempt)
    for number in jobs:
        ranges.saturate_narrowings(results[number])
    return results


def has_authors_rule(program: ExportedProgram, target: Target) -> Callable[[fx.Node], bool]:
    """Return a test for whether a refused operator is worth keeping whole for an author's rule."""
    names = {name for rule in target.rewriting.rules for name in rule.operators}

    @functools.cache
    def tools() -> tuple[Search, dict[fx.Node, Fact]]:
        budget = Budget([program])
        facts = facts_of(program, budget.replaceable(), budget.allowance)
        return Search(target, fakes.fake_mode(program.graph), budget.allowance), facts

    def test(node: fx.Node) -> bool:
        if graphs.op_name(node) not in names:
            return False
        search, facts = tools()
        return isinstance(search.solve(Call.of(node, facts), node), Solution)

    return test


def within_reach(program: ExportedProgram, target: Target) -> Callable[[fx.Node], bool]:
    """Return a test for whether the target takes an operator, as it is or once it is rewritten."""
    refusals, budget = target.refusals(program), Budget([program])
    searches = Searches(program, target, budget.allowance)

    @functools.cache
    def facts() -> dict[fx.Node, Fact]:
        return facts_of(program, budget.replaceable(), budget.allowance)

    def test(node: fx.Node) -> bool:
        if not target.rewriting.is_enabled or not meta.is_rewritable(refusals.get(node)):
            return node not in refusals
        return isinstance(searches.at(node).solve(Call.of(node, facts()), node), Solution)

    return test
