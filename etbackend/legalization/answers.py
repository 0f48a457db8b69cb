"""What the search finds for a call: a tree of rules, or why there is none."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import fx

from etbackend._ir.prelude import SMALL
from etbackend.legalization.calls import Call
from etbackend.legalization.tracing import Body
from etbackend.rewrites import tools
from etbackend.rewrites.rule import Rule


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
        found: set[fx.Node] = set()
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
class Choice:
    call: Call
    solution: Solution
    covered: Sequence[fx.Node] = ()
    """For an idiom, all the nodes that it stands for."""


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
