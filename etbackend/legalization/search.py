"""Finds the cheapest chain of rules from a refused call to operators that the backend accepts."""

import functools
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from etbackend._ir import graphs, meta, tables
from etbackend.errors import EtBackendError, summary
from etbackend.forms.width import changes_width
from etbackend.legalization import checking, rounding
from etbackend.legalization.answers import Answer, Blocked, Solution
from etbackend.legalization.asking import Asker
from etbackend.legalization.calls import Call, Role
from etbackend.legalization.tracing import Body, trace
from etbackend.rewrites import forms, integers, rules_for
from etbackend.rewrites.rule import Declined, Rule
from etbackend.target import Target, integer_rules

_log = logging.getLogger("etbackend.legalization")
_DEPTH = 10  # Rules in a chain. This is what ends a cycle, which never costs less than its way out.
_WEIGHED_DEPTH = 4  # A longer chain seldom beats the host, and takes long to rule out.
_ON_THE_HOST = 1.0  # What a conversion costs on top, in case none cancels it.
_BYTES = 256  # Of new constants, that cost as much as a launch.


class Search:
    """The search for one program. Equal calls, as in the layers of a model, are solved once.

    With `bits`, the backend is asked about the operators as they would be once quantized, and a
    rule also costs for how badly it rounds at that width.
    """

    def __init__(self, target: Target, mode: Any, allowance: int, bits: int | None = None) -> None:
        self._target, self._in_integers = target, bits is not None
        self._depth = _WEIGHED_DEPTH if target.rewriting.is_weighed else _DEPTH
        self._trace = functools.partial(trace, target.rewriting, mode, allowance)
        self._bodies: dict[tuple[str, Rule], Body | Blocked] = {}
        self._answers: dict[tuple[str, int], tuple[Answer, float]] = {}  # With the limit.
        self._roots: dict[object, Answer] = {}
        self._price = functools.cache(functools.partial(_price, target, bits))
        self._asker = Asker(target, mode, self._in_integers)

    def solve(
        self, call: Call, origin: fx.Node, idiom: Rule | None = None, limit: float = math.inf
    ) -> Answer:
        """Solve a call that ends in the node `origin`, by an idiom's rule or by its operator's.

        Args:
            limit: The cost from which a solution is of no use.
        """
        self._asker.move_to(origin)
        is_faint = meta.FAINT.is_on(origin)
        answer = self._roots.get(key := (call.key, call.fits_int32, is_faint, idiom, limit))
        body = answer.refused_in if isinstance(answer, Blocked) else None
        if body and self._asker.changes_its_mind(body):  # A yes is put to the test by the plan.
            self._answers, self._roots = {}, {}
        if key not in self._roots:
            if idiom:
                self._roots[key] = self._deepening(call, [[idiom]], limit)
            else:
                self._roots[key] = self._root(call, is_faint, limit)
        return self._roots[key]

    def _root(self, call: Call, is_faint: bool, limit: float) -> Answer:
        """Only an operator of the model's may get a lossy rule, so that no loss is magnified."""
        authors, ours, lossy = self._rules(call)
        below_a_step = self._in_integers and not is_faint
        named = self._target.rewriting.lossy
        allowed = [rule for rule in lossy if rule in named or (rule.in_integers and below_a_step)]
        answer = self._deepening(call, [authors, [*ours, *allowed]], limit)
        if isinstance(answer, Blocked):
            found = self._deepening(call, [[rule for rule in lossy if rule not in allowed]], limit)
            if isinstance(found, Solution):
                name, loss = found.rule.name, found.rule.limit
                reason = f"lossy_rules=[{name!r}] would rewrite it, but {loss}"
                return Blocked(reasons=(reason,)) | answer
        return answer

    def body(self, call: Call, rule: Rule) -> Body | Blocked:
        if (key := (call.key, rule)) not in self._bodies:
            try:
                self._bodies[key] = self._trace(rule, call)
                if rule.is_authors:
                    checking.check(rule, call, self._in_integers)
            except Declined as declined:
                self._bodies[key] = Blocked(reasons=tuple(filter(None, declined.args)))
            except EtBackendError:
                raise
            except Exception as error:
                if rule.is_authors:
                    raise checking.wrong(rule, call, error) from error
                _log.debug("%s fails on %s: %s", rule.name, call.key, summary(error))
                self._bodies[key] = Blocked()  # Such as an operand that is empty.
        return self._bodies[key]

    def _rules(self, call: Call) -> list[list[Rule]]:
        """Return the author's rules, those of ours that are right here, and the lossy ones."""
        assert call.op is not None
        ours = [*rules_for(call.op), forms.in_int32] if call.fits_int32 else [*rules_for(call.op)]
        ours = [rule for rule in ours if not rule.adapts or self._target.declares(str(call.op))]
        authors = [rule for rule in self._target.rewriting.rules if str(call.op) in rule.operators]
        right = list(filter(self._is_right, ours))
        return [authors, right, [rule for rule in ours if rule.limit and rule not in right]]

    def _is_right(self, rule: Rule) -> bool:
        if rule is integers.as_table and not self._target.declares(tables.NAME):
            return False
        if rule.needs_nan and self._target.rewriting.is_weighed:
            return False
        if rule.in_integers:
            return self._in_integers and not rule.adds_an_offset
        return not rule.limit

    def _deepening(self, call: Call, ranks: Sequence[Sequence[Rule]], limit: float) -> Answer:
        """Try short chains first: what they cost then cuts off most of the longer ones."""
        blocked = Blocked()
        for rules in ranks:
            best = None
            for depth in range(1, self._depth + 1):
                answer = self._cheapest(call, rules, depth, best.cost if best else limit)
                best = answer if isinstance(answer, Solution) else best
            if best:
                return best
            assert isinstance(answer, Blocked)
            blocked |= answer
        return blocked

    def _solve(self, call: Call, depth: int, limit: float) -> Answer:
        """Return the cheapest solution for a part, with no lossy rule."""
        answer, searched = self._answers.get((call.key, depth), (Blocked(), -math.inf))
        if isinstance(answer, Blocked) and searched < limit and depth:
            authors, ours, _ = self._rules(call)
            answer = self._cheapest(call, authors, depth, math.inf)
            if isinstance(answer, Blocked):
                found = self._cheapest(call, ours, depth, limit)
                answer = answer | found if isinstance(found, Blocked) else found
            self._answers[call.key, depth] = answer, limit
        return answer

    def _cheapest(self, call: Call, rules: Sequence[Rule], depth: int, limit: float) -> Answer:
        """Return the cheapest solution that costs less than `limit`, in chains of up to `depth`."""
        blocked, traced = Blocked(), []
        for rule in rules:
            if isinstance(body := self.body(call, rule), Blocked):
                blocked |= body
            else:
                traced.append(Solution(rule, body, cost=self._price(body)))
        best = None
        self._asker.foresee(candidate.body for candidate in traced if candidate.cost < limit)
        for candidate in sorted(traced, key=lambda candidate: candidate.cost):
            if candidate.cost >= limit:  # To rewrite its parts can only add to that.
                break
            answer = self._complete(call, candidate, depth, limit)
            if isinstance(answer, Blocked):
                blocked |= answer
            elif answer.cost < limit:
                best, limit = answer, answer.cost
        return best or blocked

    def _complete(self, call: Call, candidate: Solution, depth: int, limit: float) -> Answer:
        """Find a way for each part that the backend refuses."""
        body, cost = candidate.body, candidate.cost
        parts, on_host = {}, set()
        for node, refusal in self._asker.refusals(body).items():
            inner = body.call(node)
            if inner.key == call.key:
                return Blocked(refused_in=body if refusal.kind == meta.Kind.AUTHOR else None)
            if self._may_stay(node, call, candidate):
                on_host.add(node)
                cost += _ON_THE_HOST
                continue
            cost -= self._target.cost(node)
            dtype = next(result for result in inner.results if result is not None).dtype
            has_hope = meta.is_rewritable(refusal) and not self._asker.lacks(dtype)
            answer = self._solve(inner, depth - 1, limit - cost) if has_hope else Blocked()
            if isinstance(answer, Blocked):
                return _because(refusal, call, body) | replace(answer, missing=())
            parts[node] = answer
            cost += answer.cost - sum(answer.constants.values()) / _BYTES
        solution = replace(candidate, parts=parts, on_host=frozenset(on_host))
        return replace(solution, cost=cost + sum(solution.constants.values()) / _BYTES)

    def _may_stay(self, node: fx.Node, call: Call, candidate: Solution) -> bool:
        """Whether a refused part can be left to the host without cutting the delegate in two."""
        if changes_width(node):
            return not candidate.rule.is_authors
        val = node.meta["val"]
        if node.target is graphs.VIEW and self._asker.has_views(val.dtype):
            ranks = val.dim(), node.all_input_nodes[0].meta["val"].dim()
            if not all(self._asker.holds(val.dtype, rank) for rank in ranks):
                return True
        is_index = isinstance(val, Tensor) and not val.is_floating_point()
        if self._in_integers and node.target is graphs.CAST:  # Zeros and ones, to multiply by.
            is_index = is_index or node.all_input_nodes[0].meta["val"].dtype == torch.bool
        is_early = is_index and candidate.body.facts[node].role is Role.PRELUDE
        has_data = not all(fact.is_prelude for fact in call.operands.values())
        return is_early and has_data and not candidate.rule.is_authors


def _price(target: Target, bits: int | None, body: Body) -> float:
    """Return the least that a rule can cost. A new table counts as a launch, and a number not."""
    made = (body.facts[node].value for node in body.facts.keys() - body.inputs if node.users)
    made_tables = sum(value is not None and value.numel() > 1 for value in made)
    work = made_tables + sum(map(target.cost, filter(graphs.is_operator, body.graph.nodes)))
    declared = integer_rules(target)
    return work * rounding.factor(body, bits, declared) if bits and declared else work


def _because(refusal: meta.Refusal, call: Call, body: Body) -> Blocked:
    if refusal.kind == meta.Kind.UNDECLARED:
        return Blocked(missing=(refusal.operator,) if refusal.operator != str(call.op) else ())
    reason = f"a rewrite's {refusal.operator} is refused, since {refusal.reason}"
    return Blocked((), (reason,), body if refusal.kind == meta.Kind.AUTHOR else None)
