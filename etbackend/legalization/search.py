"""Finds the cheapest chain of rules from a refused call to operators that the backend accepts."""

import functools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import or_
from typing import Any

import torch
from torch import fx

from etbackend._compat import exir
from etbackend._ir import graphs, meta
from etbackend._ir.ahead import SMALL
from etbackend._ir.programs import Stored
from etbackend.backend.views import Views
from etbackend.errors import EtBackendError, summary
from etbackend.legalization import checking, conversions, costs
from etbackend.legalization.calls import Call, Role
from etbackend.legalization.target import Refusals, Target, is_open
from etbackend.legalization.tracing import Body, trace
from etbackend.rewrites import forms, rules_for, tools
from etbackend.rewrites.rule import FLOATS, Declined, Rule

_log = logging.getLogger("etbackend.legalization")
_DEPTH = 10  # Rules in a chain. This is what ends a cycle, which never costs less than its way out.
_ON_THE_HOST = 1.0  # What a conversion costs on top, in case none cancels it.
_BYTES = 256  # Of new constants, that cost as much as a launch.


@dataclass(frozen=True, eq=False)
class Solution:
    rule: Rule
    body: Body
    parts: Mapping[fx.Node, "Solution"] = field(default_factory=dict)
    """For each operator of the body that is itself rewritten."""
    on_host: frozenset[fx.Node] = frozenset()
    """The operators that need not be accepted: conversions, and indices that are made ahead."""
    cost: float = 0.0

    @functools.cached_property
    def read(self) -> set[fx.Node]:
        """The nodes of the body that something reads at run time."""
        found = set()
        for node in self.body.graph.nodes:
            if inner := self.parts.get(node):
                pairs = zip(inner.body.inputs, node.all_input_nodes, strict=True)
                found.update(operand for given, operand in pairs if given in inner.read)
            else:
                found.update(node.all_input_nodes)
        return found

    @functools.cached_property
    def constants(self) -> dict[object, int]:
        """The bytes of each large constant that it adds to the file."""
        facts = (self.body.facts[node] for node in self.read.difference(self.body.inputs))
        found = {fact.digest: fact.value.nbytes for fact in facts if fact.value is not None}
        for inner in self.parts.values():
            found |= inner.constants
        return {digest: size for digest, size in found.items() if size > SMALL}


@dataclass(frozen=True)
class Blocked:
    """Why no rule got through."""

    missing: tuple[str, ...] = ()
    """For each rule, the first operator that the backend lacks."""
    reasons: tuple[str, ...] = ()
    refused_in: Body | None = None
    """A body of which a check refused a part."""

    def __or__(self, other: "Blocked") -> "Blocked":
        missing = tuple(dict.fromkeys(self.missing + other.missing))
        reasons = tuple(dict.fromkeys(self.reasons + other.reasons))
        return Blocked(missing, reasons, self.refused_in or other.refused_in)

    def __str__(self) -> str:
        if tools.DYNAMIC in self.reasons:
            return tools.DYNAMIC
        needs = [f"a rewrite would need {' or '.join(self.missing[:3])}"] if self.missing else []
        return "; ".join([*self.reasons[:1], *needs]) or "no rule rewrites it"


Answer = Solution | Blocked


class Search:
    """The search for one program. Equal calls, as in the layers of a model, are solved once."""

    def __init__(self, target: Target, mode: Any, allowance: int) -> None:
        self._target, self._mode, self._allowance = target, mode, allowance
        self._bodies: dict[tuple[str, Rule], Body | Blocked] = {}
        self._refusals: dict[Body, Refusals] = {}
        self._answers: dict[tuple[str, int], tuple[Answer, float]] = {}  # With the limit.
        self._roots: dict[object, Answer] = {}
        self._price = functools.cache(_price)
        self._ranks: dict[torch.dtype, dict[int, bool]] = {}
        self._origin: Mapping[str, Any] = {}

    def solve(self, call: Call, origin: fx.Node, idiom: Rule | None = None) -> Answer:
        """Solve a call that ends in the node `origin`, by an idiom's rule or by its operator's."""
        self._origin = {key: origin.meta[key] for key in origin.meta.keys() - meta.RESULT}
        answer = self._roots.get(key := (call.key, call.fits_int32, idiom))
        # A check may go by the module. One that said no elsewhere is asked again here.
        body = answer.refused_in if isinstance(answer, Blocked) else None
        if body and self._ask(body) != self._refusals.get(body):
            self._refusals, self._answers, self._roots, self._ranks = {}, {}, {}, {}
        if key not in self._roots:
            self._roots[key] = self._deepening(call, [[idiom]] if idiom else self._rules(call))
        return self._roots[key]

    def body(self, call: Call, rule: Rule) -> Body | Blocked:
        if (key := (call.key, rule)) not in self._bodies:
            try:
                self._bodies[key] = trace(rule, call, self._target, self._mode, self._allowance)
                if rule.is_authors:
                    checking.check(rule, call)
            except Declined as declined:
                self._bodies[key] = Blocked(reasons=tuple(filter(None, declined.args)))
            except EtBackendError:
                raise
            except Exception as error:
                if rule.is_authors and not isinstance(error, Warning):
                    raise checking.wrong(rule, call, error) from error
                if rule.is_authors:
                    raise
                _log.debug("%s fails on %s: %s", rule.name, call.key, summary(error))
                self._bodies[key] = Blocked()  # Such as an operand that is empty.
        return self._bodies[key]

    def _rules(self, call: Call) -> list[list[Rule]]:
        """Return the author's rules, ours, and ours of last resort."""
        assert call.op is not None
        ours = [*rules_for(call.op), *[forms.in_int32] * call.fits_int32]
        ours = [rule for rule in ours if not rule.adapts or self._target.declares(str(call.op))]
        authors = [rule for rule in self._target.rules if str(call.op) in rule.operators]
        return [authors, [r for r in ours if not r.limit], [r for r in ours if r.limit]]

    def _deepening(self, call: Call, ranks: Sequence[Sequence[Rule]]) -> Answer:
        """Try short chains first: what they cost then cuts off most of the longer ones."""
        blocked = Blocked()
        for rules in ranks:
            best = None
            for depth in range(1, _DEPTH + 1):
                answer = self._cheapest(call, rules, depth, best.cost if best else math.inf)
                best = answer if isinstance(answer, Solution) else best
            if best:
                return best
            assert isinstance(answer, Blocked)
            blocked |= answer
        return blocked

    def _solve(self, call: Call, depth: int, limit: float) -> Answer:
        """Return the cheapest solution for a part, with no rule of last resort."""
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
        bodies = {rule: self.body(call, rule) for rule in rules}
        traced = [
            Solution(r, b, cost=self._price(b)) for r, b in bodies.items() if isinstance(b, Body)
        ]
        blocked = functools.reduce(
            or_, (b for b in bodies.values() if isinstance(b, Blocked)), Blocked()
        )
        best = None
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
        if body not in self._refusals:
            self._refusals[body] = self._ask(body)
        parts, on_host = {}, set()
        for node, refusal in self._refusals[body].items():
            inner = body.call(node)
            if inner.key == call.key:
                return Blocked(refused_in=body if refusal.kind == meta.Kind.AUTHOR else None)
            if self._may_stay(node, call, candidate):
                on_host.add(node)
                cost += _ON_THE_HOST
                continue
            cost -= costs.price(node)
            has_hope = is_open(refusal) and not self._lacks_the_dtype(inner)
            answer = self._solve(inner, depth - 1, limit - cost) if has_hope else Blocked()
            if isinstance(answer, Blocked):
                return _because(refusal, call, body) | replace(answer, missing=())
            parts[node] = answer
            cost += answer.cost - sum(answer.constants.values()) / _BYTES
        solution = replace(candidate, parts=parts, on_host=frozenset(on_host))
        return replace(solution, cost=cost + sum(solution.constants.values()) / _BYTES)

    def _may_stay(self, node: fx.Node, call: Call, candidate: Solution) -> bool:
        """Whether a refused part can be left to the host without cutting the delegate in two."""
        if conversions.changes_width(node):
            return not candidate.rule.is_authors
        val = node.meta["val"]
        if conversions.is_view(node) and self._has_views(val.dtype):
            ranks = val.dim(), node.all_input_nodes[0].meta["val"].dim()
            if not all(self._holds(rank, val.dtype) for rank in ranks):
                return True
        is_index = isinstance(val, torch.Tensor) and not val.is_floating_point()
        is_ahead = candidate.body.facts[node].role is Role.AHEAD and not candidate.rule.is_authors
        return is_index and is_ahead and not all(f.is_ahead for f in call.operands.values())

    def _lacks_the_dtype(self, call: Call) -> bool:
        """Whether it can view floats, and not this type. To try every chain then only takes long."""
        dtype = next(result for result in call.results if result is not None).dtype
        return not self._has_views(dtype) and any(map(self._has_views, FLOATS))

    def _has_views(self, dtype: torch.dtype) -> bool:
        return any(self._holds(rank, dtype) for rank in (4, 3, 2))

    def _holds(self, rank: int, dtype: torch.dtype) -> bool:
        """Whether the backend can view a tensor of this rank."""
        if rank not in (known := self._ranks.setdefault(dtype, {})):
            graph = fx.Graph()
            x = graph.placeholder("x")
            view = graph.call_function(conversions.VIEW, (x, [1] * rank))
            graph.output(view)
            like = torch.empty([1] * rank, dtype=dtype)
            x.meta["val"] = view.meta["val"] = exir.fake_empty(self._mode, like)
            known[rank] = not self._ask(Body(graph, (x,), (view,), {}, {}))
        return known[rank]

    def _ask(self, body: Body) -> Refusals:
        """Put the body to the backend's own checks, as if it stood where the call does."""
        operators = list(filter(graphs.is_operator, body.graph.nodes))
        for node in operators:
            node.meta = {**self._origin, "val": node.meta["val"]}
        constants = (node for node, fact in body.facts.items() if fact.is_constant)
        views = Views({node: Stored(node, node.name, node.meta["val"]) for node in constants})
        try:
            verdicts = self._target.check(body.graph, views)
        except EtBackendError:
            raise
        except Exception as error:  # A check need not foresee a node that no model has.
            reason, first = f"its check failed ({summary(error)})", operators[0]
            refusal = meta.Refusal("", meta.Kind.HOST_ONLY, reason, graphs.op_name(first), "")
            return {first: refusal}
        refused = ((node, verdicts[node]) for node in operators)
        return {node: verdict for node, verdict in refused if isinstance(verdict, meta.Refusal)}


def _price(body: Body) -> float:
    """Return the least that a rule can cost. A new table counts as a launch, and a number not."""
    made = (
        fact.value for node, fact in body.facts.items() if node not in body.inputs and node.users
    )
    tables = sum(value is not None and value.numel() > 1 for value in made)
    return tables + sum(map(costs.price, filter(graphs.is_operator, body.graph.nodes)))


def _because(refusal: meta.Refusal, call: Call, body: Body) -> Blocked:
    if refusal.kind == meta.Kind.UNDECLARED:
        return Blocked(missing=(refusal.operator,) if refusal.operator != str(call.op) else ())
    reason = f"a rewrite's {refusal.operator} is refused, since {refusal.reason}"
    return Blocked((), (reason,), body if refusal.kind == meta.Kind.AUTHOR else None)
