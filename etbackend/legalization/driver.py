"""Legalizes the methods of a file: simplify, then rewrite and plan until nothing is regretted."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from torch import fx
from torch.export import ExportedProgram

from etbackend._compat import exir
from etbackend._ir import graphs, meta, programs
from etbackend.backend.units import Assume
from etbackend.legalization import conversions, fusing, integers, ranges, simplifying
from etbackend.legalization.answers import Solution
from etbackend.legalization.calls import Call, Fact
from etbackend.legalization.choosing import Chooser
from etbackend.legalization.constants import Constants, Weight, facts_of, untied
from etbackend.legalization.editing import sweep
from etbackend.legalization.regrets import Outcome
from etbackend.legalization.search import Search
from etbackend.legalization.searches import Searches
from etbackend.legalization.tables import fold_tables
from etbackend.legalization.target import Target, is_open
from etbackend.legalization.writing import Writer, Written
from etbackend.rewrites.rule import Declined


def legalize(
    methods: Sequence[ExportedProgram], targets: Sequence[Target | None], fold_weights: bool = True
) -> list[ExportedProgram]:
    """Return the programs, each rewritten for its target if it has one. The given ones change too.

    Args:
        fold_weights: Whether a weight may be replaced by what is computed from it.
    """
    constants = Constants(methods)
    pairs = enumerate(zip(methods, targets, strict=True))
    jobs = {n: _Job(program, target, constants) for n, (program, target) in pairs if target}
    for job in jobs.values():
        job.simplify(constants.replaceable(by_one_reader=True) if fold_weights else ())
    own, spent = constants.replaceable() if fold_weights else set(), constants.spent
    while True:
        constants.spent = dict(spent)
        attempts = {n: job.attempt(own) for n, job in jobs.items()}
        results = [attempts[n].program if n in jobs else p for n, p in enumerate(methods)]
        uses = (each.constants for attempt in attempts.values() for each in attempt.rewrites)
        if lost := untied(results, uses):
            own -= lost
        elif sum(job.reconsider(attempts[n]) for n, job in jobs.items()) == 0:
            for number in jobs:
                ranges.saturate_narrowings(results[number])
            return results


def has_authors_rule(program: ExportedProgram, target: Target) -> Callable[[fx.Node], bool]:
    """Return a test for whether a refused operator is worth keeping whole for an author's rule."""
    names = {name for rule in target.rules for name in rule.operators}

    @functools.cache
    def tools() -> tuple[Search, dict[fx.Node, Fact]]:
        constants = Constants([program])
        facts = facts_of(program, constants.replaceable(), constants.allowance)
        return Search(target, exir.fake_mode(program.graph), constants.allowance), facts

    def test(node: fx.Node) -> bool:
        if graphs.op_name(node) not in names:
            return False
        search, facts = tools()
        return isinstance(search.solve(Call.of(node, facts), node), Solution)

    return test


@dataclass(frozen=True)
class _Attempt:
    program: ExportedProgram
    rewrites: dict[Written, fx.Node]
    """Each with the node of the job's own program that it stands for."""
    activations: dict[fx.Node, fx.Node]
    """Those that were left for a pattern to take, likewise."""


class _Job:
    """One method. Each attempt rewrites a copy of it, so that none has to be undone."""

    def __init__(self, program: ExportedProgram, target: Target, constants: Constants) -> None:
        self._program, self._target, self._constants = program, target, constants
        self._searches = Searches(program, target, constants.allowance)
        self._logs = meta.rewrites(graphs.operators(program.graph_module))
        self._records = self._logs.get(target.name, [])
        self._given_up: dict[fx.Node, str] = {}
        self._unfused: set[fx.Node] = set()

    def simplify(self, own: Collection[Weight]) -> None:
        """Without `legalize`, this is all that is done for integers or another layout."""
        program, constants = self._program, self._constants
        target, searches = self._target, self._searches
        refusals = target.refusals(program)
        records = simplifying.drop_idle(program, refusals)
        if target.is_on:
            records += fold_tables(program, refusals, constants)
        sweep(program.graph_module)
        records += simplifying.absorb(program, refusals, searches, constants, own, target)
        self._records += _true_of_the_whole(records, program)
        if target.has_integers:
            integers.attach(program, target, None)
        _tidy(program)
        self._refusals = target.refusals(program) if target.is_on else {}
        self._chooser = Chooser(program, self._refusals, searches, constants)

    def attempt(self, own: Collection[Weight]) -> _Attempt:
        facts = facts_of(self._program, own, self._constants.allowance)
        facts |= self._searches.integer_weights()
        chosen, blocked = self._chooser.choose(facts, self._given_up)
        activations = self._activations(chosen)
        chosen = {node: choice for node, choice in chosen.items() if node not in activations}
        blocked = {node: why for node, why in blocked.items() if node not in activations}
        program = programs.copy_program(self._program)
        both = (graphs.host_nodes(each.graph_module) for each in (self._program, program))
        copies = dict(zip(*both, strict=True))
        writer, rewrites = Writer(program, self._constants), {}
        for node, choice in chosen.items():
            operands = {copies[operand]: fact for operand, fact in choice.call.operands.items()}
            meta.merge_handles(copies[node], choice.covered)
            try:
                rewrites[writer.replace(copies[node], operands, choice.solution)] = node
            except Declined as declined:
                blocked[node] = str(declined)
        for node in activations:
            fusing.hoist(copies[node])
        writer.finish()
        for node, reason in blocked.items():
            if reason and is_open(self._refusals.get(node)):
                meta.mark_blocked(copies[node], reason)
        refused = {copies[node] for node, refusal in self._refusals.items() if is_open(refusal)}
        excluded = {copies[node] for node in self._refusals} - refused
        made = {part for rewrite in rewrites for part in rewrite.parts}
        conversions.cancel(program.graph_module, made | refused, excluded)
        if (rewrites or activations) and self._target.has_integers:
            integers.attach(program, self._target, self._constants)
        _tidy(program)
        left = set(graphs.host_nodes(program.graph_module))
        for rewrite in rewrites:
            rewrite.parts = [part for part in rewrite.parts if part in left]
        records = _true_of_the_whole([rewrite.as_record() for rewrite in rewrites], program)
        _log(program, self._logs | {self._target.name: [*self._records, *records]})
        return _Attempt(program, rewrites, {copies[node]: node for node in activations})

    def _activations(self, chosen: Collection[fx.Node]) -> list[fx.Node]:
        if not self._target.is_on:
            return []
        module = self._program.graph_module
        found = fusing.candidates(module, self._target, self._refusals, chosen)
        return [node for node in found if node not in self._unfused]

    def reconsider(self, attempt: _Attempt) -> int:
        """Give up the rewrites that did not pay, and return their number."""
        if attempt.activations:
            units, _ = self._target.units(attempt.program, Assume.EITHER)
            fused = {part.fx for unit in units for part in unit.parts[1:]}
            if alone := [own for copy, own in attempt.activations.items() if copy not in fused]:
                self._unfused.update(alone)
                return len(alone)
        if not attempt.rewrites:
            return 0
        plan = self._target.plan(attempt.program)
        regrets = Outcome(attempt.program, list(attempt.rewrites), *plan).regrets()
        self._given_up |= {attempt.rewrites[rewrite]: why for rewrite, why in regrets.items()}
        return len(regrets)


def _true_of_the_whole(records: list[meta.Rewrite], program: ExportedProgram) -> list[meta.Rewrite]:
    """A record names the model's operator. That has not gone, if only a part of it has."""
    left = set(map(graphs.users_call, graphs.operators(program.graph_module)))
    return [each for each in records if each.into or (each.operator, each.node) not in left]


def _log(program: ExportedProgram, logs: dict[str, list[meta.Rewrite]]) -> None:
    """Put the log of rewrites on the first and the last operator that are likely to stay.

    Only a node's metadata survives every route, and a pass may remove one of the two.
    """
    operators = graphs.operators(program.graph_module)
    lasting = [node for node in operators if not graphs.family(node).endswith("_copy")] or operators
    holders = [node for node in operators if meta.rewrites([node])]
    for node in (*holders, *lasting[:1], *lasting[-1:]):
        meta.set_rewrites(node, logs)


def _tidy(program: ExportedProgram) -> None:
    programs.drop_unread(program)
    programs.restore_invariants(program)
