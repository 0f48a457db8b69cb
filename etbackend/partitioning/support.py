"""Which operators a partitioner takes, and the reason for each one that it does not."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import fx

from etbackend._ir import decomposition, feedback, graphs, meta, traits
from etbackend._ir.meta import Kind, Refusal
from etbackend.backend.base import Backend, rules
from etbackend.backend.declarations import Check, reason_in
from etbackend.backend.graph import Node, members
from etbackend.backend.operators import is_decomposed, overload, spellings
from etbackend.forms.form import Form, Misfit
from etbackend.forms.units import Units
from etbackend.matching import Matcher
from etbackend.partitioning import conversions
from etbackend.target import Rewriting

_UNDECLARED = "the backend does not declare it"


@dataclass(frozen=True)
class Policy:
    """What a partitioner was told, with every operator under its canonical name."""

    name: str
    backend: Backend | None
    ops: frozenset[str] | None
    exclude: frozenset[str]
    rewriting: Rewriting
    forms: Sequence[Form]

    def names(self, op: str) -> bool:
        """Whether the operator is among those that it was told to take."""
        if self.ops is not None:
            return op in self.ops
        return self.backend is None or op in rules(self.backend).operators

    def refuse(self, node: fx.Node, kind: Kind, reason: str) -> Refusal:
        return Refusal(self.name, kind, reason, graphs.op_name(node), node.name)


Verdicts = dict[fx.Node, Node | Refusal]
"""For each operator, the unit that it belongs to, or why it stays on the host."""


class SupportChecker:
    """Applies a policy to the operators of one program, and changes nothing."""

    def __init__(
        self, policy: Policy, supports: Check, units: Units, refused: meta.Refusals | None = None
    ) -> None:
        self._refused = refused or {}
        self._policy, self._supports, self._views = policy, supports, units.views
        self._matcher = Matcher(policy.backend or Backend(), units)
        self._composites = {name for name in policy.exclude if is_decomposed(overload(name))}
        self._parts: dict[str, set[str]] = {}

    def check(self, graph: fx.Graph, only: Collection[str] | None = None) -> Verdicts:
        """Decide on the operators of `graph`: all of them, or at least those named in `only`."""
        policy, operators = self._policy, list(filter(graphs.is_operator, graph.nodes))
        verdicts: Verdicts = {}
        lost_patterns: dict[fx.Node, Misfit] = {}
        for chain, answer in self._matcher.patterns(operators, self._veto):
            if isinstance(answer, Node):
                verdicts |= dict.fromkeys(members(answer), answer)
            else:  # The first is in the scheme that fits best.
                lost_patterns |= {node: answer for node in chain if node not in lost_patterns}
        for node in self._matcher.absorbers_first(operators):
            if node not in verdicts and (only is None or graphs.op_name(node) in only):
                verdicts[node] = verdict = self._single(node)
                if isinstance(verdict, Node):
                    verdicts |= dict.fromkeys(verdict.absorbed, verdict)
                elif (lost := lost_patterns.get(node)) and _says_more(lost, verdict):
                    reason = f"its pattern was refused: {lost}"
                    verdicts[node] = policy.refuse(node, lost.kind, reason)
        return {node: verdicts[node] for node in operators if node in verdicts}

    def _single(self, fx_node: fx.Node) -> Node | Refusal:
        policy, backend = self._policy, self._policy.backend
        if reason := traits.obstacle(fx_node):
            return policy.refuse(fx_node, Kind.HOST_ONLY, reason)
        node = self._views.node(fx_node)
        if refusal := self._ruled_out(node):
            return refusal
        is_named = policy.names(node.op)
        if backend and (left := conversions.why_left(fx_node, backend, is_named, self._matcher)):
            return policy.refuse(fx_node, left.kind, left.text)
        if backend and node.op in rules(backend).singles:
            answer = self._matcher.single(fx_node, self._ask_supports)
            if isinstance(answer, Misfit):
                return policy.refuse(fx_node, answer.kind, str(answer))
            return answer
        if backend and node.op in rules(backend).operators:
            reason = meta.why_in_float(fx_node) or "the backend takes it only as part of a pattern"
        elif backend and policy.ops is None:
            left_in_float = meta.why_in_float(fx_node)
            if left_in_float not in (None, _UNDECLARED) and not rules(backend).has_floats:
                return policy.refuse(
                    fx_node, Kind.FORM, str(left_in_float)
                )  # It is no use to declare it.
            return policy.refuse(fx_node, Kind.UNDECLARED, _UNDECLARED)
        reason = reason or self._ask_supports(node)
        return policy.refuse(fx_node, Kind.AUTHOR, reason) if reason else node

    def _veto(self, part: Node) -> str | None:
        refusal = self._ruled_out(part)
        return refusal.reason if refusal else self._ask_supports(part)

    def _ask_supports(self, node: Node) -> str | None:
        return reason_in(self._supports(node), f"{self._policy.name}.supports()", node)

    def _ruled_out(self, node: Node) -> Refusal | None:
        """Apply `exclude`, `ops`, and what the plan and the compiler have already refused."""
        policy = self._policy
        refuse = functools.partial(policy.refuse, node.fx)
        if node.fx in self._refused:
            return self._refused[node.fx]
        if node.op in policy.exclude:
            return refuse(Kind.EXCLUDED, "it is excluded")
        if self._composites and (whole := self._composites.intersection(graphs.origins(node.fx))):
            return refuse(Kind.EXCLUDED, f"it is part of {min(whole)}, which is excluded")
        if policy.ops is not None and node.op not in policy.ops:
            return refuse(Kind.UNDECLARED, "it is not among the partitioner's `ops`")
        if policy.exclude and node.op in policy.rewriting.whole:
            if (key := decomposition.call_key(node.fx)) not in self._parts:
                parts = decomposition.parts(node.fx)
                self._parts[key] = {name for part in parts for name in spellings(part)}
            if inside := self._parts[key] & policy.exclude:
                return refuse(Kind.EXCLUDED, f"it contains {min(inside)}, which is excluded")
        if policy.backend and (reason := feedback.refusal(node.fx, policy.backend.id)):
            return refuse(Kind.AUTHOR, reason)
        return None


def _says_more(pattern: Misfit, alone: Refusal) -> bool:
    """Whether a pattern's reason is worth giving in place of that of one of its operators."""
    return alone.kind != Kind.EXCLUDED and str(pattern) != alone.reason
