"""Decides which nodes of a program to rewrite, and how. It changes nothing."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import fx
from torch.fx.node import map_arg

from etbackend._compat import exir
from etbackend._ir import graphs, meta, prelude, traits
from etbackend._ir.meta import is_rewritable
from etbackend.legalization import idiom_matching, ranges
from etbackend.legalization.answers import Blocked, Choice
from etbackend.legalization.budget import Budget
from etbackend.legalization.calls import Call, Fact, Role
from etbackend.legalization.searches import Searches
from etbackend.legalization.tracing import GROWS
from etbackend.legalization.weighing import Cut, Scales
from etbackend.rewrites import idioms, integer_idioms
from etbackend.rewrites.tools import DYNAMIC
from etbackend.target import integer_rules

_SLOWER = "no rewrite that it takes would be quicker than the host's own kernel"


class Job:
    """One method and its target: what all the attempts at it have in common."""

    def __init__(self, searches: Searches, budget: Budget, cut: Cut) -> None:
        program, target = searches.program, searches.target
        self.program, self.target, self.searches, self.budget = program, target, searches, budget
        self.refusals = target.refusals(program) if target.rewriting.is_enabled else {}
        self._narrow = ranges.fitting_int32(program)
        self._prelude = prelude.nodes(program)
        if self._prelude.issuperset(graphs.operators(program.graph_module)):
            self._prelude = set()  # There is no other work for them to come before.
        is_weighed = target.rewriting.is_weighed
        self._scales = Scales(program, target, self.refusals, cut) if is_weighed else None
        self._quantized = searches.beyond_help(self.refusals)

    def choose(
        self, facts: Mapping[fx.Node, Fact], given_up: Mapping[fx.Node, str]
    ) -> tuple[dict[fx.Node, Choice], dict[fx.Node, str]]:
        """Return the rewrites, in the order of the graph, and what blocked the others."""
        spent = dict(self.budget.spent)
        chosen, blocked = self._possible(facts, given_up)
        if slow := self._scales and self._scales.unprofitable(chosen):
            self.budget.spent = spent
            return self.choose(facts, {**given_up, **dict.fromkeys(slow, _SLOWER)})
        return chosen, blocked

    def _possible(
        self, facts: Mapping[fx.Node, Fact], given_up: Mapping[fx.Node, str]
    ) -> tuple[dict[fx.Node, Choice], dict[fx.Node, str]]:
        chosen: dict[fx.Node, Choice] = {}
        blocked = self._quantized | dict(given_up)
        staying: set[fx.Node] = set()
        inside_idioms: set[fx.Node] = set()
        for node in reversed(list(graphs.host_nodes(self.program.graph_module))):
            if node in self._prelude and not staying.isdisjoint(node.users):
                staying.add(node)  # A part of a mask would only be a delegate of its own.
                continue
            if node in inside_idioms and inside_idioms.issuperset(node.users):
                continue
            inside_idioms.discard(node)
            if graphs.is_operator(node) and node not in blocked:
                answer, covered = self._answer(node, facts)
                if isinstance(answer, Choice):
                    chosen[node] = replace(answer, covered=covered)
                    inside_idioms.update(covered)
                elif answer:
                    blocked[node] = answer
            if node in self.refusals and node not in chosen:
                staying.add(node)
        return dict(reversed(chosen.items())), blocked

    def _answer(
        self, node: fx.Node, facts: Mapping[fx.Node, Fact]
    ) -> tuple[Choice | str | None, list[fx.Node]]:
        for match in self._idioms(node):
            refused = [self.refusals[each] for each in match.nodes if each in self.refusals]
            is_free = self._quantized.keys().isdisjoint(match.nodes)
            if all(map(is_rewritable, refused)) and is_free:
                call = Call.of(node, facts, match.arguments)
                if isinstance(answer := self._solve(call, match.nodes, match.idiom), Choice):
                    return answer, match.nodes
        if expands := self._needless_expands(node):
            arguments = map_arg(Call.of(node, {}).arguments, lambda arg: expands.get(arg, arg))
            call = replace(Call.of(node, facts, arguments), op=exir.unwrap(node.target))
            if isinstance(answer := self._solve(call, [node, *expands]), Choice):
                return answer, [node, *expands]
        if not is_rewritable(self.refusals.get(node)):
            return None, []
        call = replace(Call.of(node, facts), fits_int32=node in self._narrow)
        return self._solve(call, [node]), []

    def _idioms(self, node: fx.Node) -> Iterator[idiom_matching.Match]:
        """Yield those that end in `node`, and that would round badly or have a refused part."""
        declared = integer_rules(self.target) if self.target.rewriting.is_enabled else None
        if declared and declared.rounds("aten.mul.Tensor") and meta.TO_QUANTIZE.is_on(node):
            found = idiom_matching.matches(node, integer_idioms.ALL)
            yield from (match for match in found if all(map(meta.TO_QUANTIZE.is_on, match.nodes)))
        for match in idiom_matching.matches(node, idioms.RECOVERED):
            if not self.refusals.keys().isdisjoint(match.nodes):
                yield match

    def _needless_expands(self, node: fx.Node) -> dict[fx.Node, fx.Node]:
        """Map each refused expansion that an elementwise `node` would do itself to its source."""
        refusal = self.refusals.get(node)
        if not traits.has(node, traits.Trait.POINTWISE) or (refusal and not is_rewritable(refusal)):
            return {}
        expands = [a for a in node.all_input_nodes if graphs.family(a) == "expand_copy"]
        others = [a.meta["val"] for a in node.all_input_nodes if a not in expands]
        kinds = {(str(x.shape), x.dtype) for x in others if isinstance(x, torch.Tensor)}
        found = {}
        for expand in expands:
            val = expand.meta["val"]
            if is_rewritable(self.refusals.get(expand)) and (str(val.shape), val.dtype) in kinds:
                found[expand] = expand.all_input_nodes[0]
        return found

    def _solve(
        self, call: Call, covered: Sequence[fx.Node], idiom: idioms.Idiom | None = None
    ) -> Choice | str:
        node, rule = max(covered), idiom.rule if idiom else None
        search = self.searches.at(node)
        limit = self._scales.worth(set(covered)) if self._scales else math.inf
        answer = search.solve(call, node, rule, limit)
        shared = [each for each, fact in call.operands.items() if fact.role is Role.SHARED]
        if isinstance(answer, Blocked) and shared:
            # Named data holds the same bytes once, but a backend may keep them in its blob.
            operands = {**call.operands, **dict.fromkeys(shared, Fact(Role.RESHAPABLE))}
            answer = search.solve(call := replace(call, operands=operands), node, rule, limit)
        if isinstance(answer, Blocked):
            return _SLOWER if self._scales and DYNAMIC not in answer.reasons else str(answer)
        return Choice(call, answer) if self.budget.afford(answer.constants) else GROWS
