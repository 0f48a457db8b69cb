"""What a compiler has refused, kept on the operators for the next attempt at lowering.

Each attempt starts from the same graph. Its operators are numbered, and whatever a pass makes of
one inherits the number, and the feedback with it. A call's key tells those parts from each other.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import fx

from etbackend._ir import decomposition, graphs, meta

_TRIES = 3  # An operator, and two rewrites of it. Each costs a run of the compiler.


class Complaint(NamedTuple):
    backend: str
    operator: str
    call: str
    reason: str
    is_cut: bool = False
    """Whether the call is fine if a partition starts with it."""


class Feedback(NamedTuple):
    number: int
    complaints: tuple[Complaint, ...] = ()
    refusals: int = 0
    """The attempts in which the operator, or something made of it, was refused."""


Blame = tuple[int, Complaint]
"""A complaint, and the number of the operator that it is traced to."""


def number_operators(modules: Iterable[fx.GraphModule]) -> None:
    for number, node in enumerate(itertools.chain(*map(graphs.operators, modules))):
        node.meta[meta.FEEDBACK] = Feedback(number)


def number(node: fx.Node) -> int | None:
    return node.meta[meta.FEEDBACK].number if meta.FEEDBACK in node.meta else None


def blame(nodes: Iterable[fx.Node], backend: str, reason: str, is_cut: bool = False) -> list[Blame]:
    """Return a complaint about each node, unless it has no number or has used up its tries."""
    blames = []
    for node in nodes:
        if (found := node.meta.get(meta.FEEDBACK)) and found.refusals < _TRIES:
            call = graphs.op_name(node), decomposition.call_key(node)
            blames.append((found.number, Complaint(backend, *call, reason, is_cut)))
    return blames


def record(modules: Iterable[fx.GraphModule], blames: Sequence[Blame]) -> None:
    """Put the complaints of one attempt on the graphs from which the next one starts."""
    by_number = defaultdict(list)
    for origin, complaint in blames:
        by_number[origin].append(complaint)
    for node in itertools.chain(*map(graphs.operators, modules)):
        if new := by_number.get(number(node)):  # type: ignore[arg-type]
            old, own = node.meta[meta.FEEDBACK], decomposition.call_key(node)
            # In another layout it is still the operator itself that was refused.
            same = [each for each in new if each.operator == graphs.op_name(node)]
            new = [*new, *(each._replace(call=own) for each in same if not each.is_cut)]
            is_refused = any(not each.is_cut or each in old.complaints for each in new)
            node.meta[meta.FEEDBACK] = Feedback(
                old.number, (*old.complaints, *new), old.refusals + is_refused
            )


def was_refused(node: fx.Node) -> bool:
    return meta.FEEDBACK in node.meta and node.meta[meta.FEEDBACK].refusals > 0


def make_final(module: fx.GraphModule) -> None:
    """Rule out every rewrite of what was refused, where the compiler cannot be asked."""
    for node in graphs.operators(module):
        if was_refused(node):
            node.meta[meta.FEEDBACK] = node.meta[meta.FEEDBACK]._replace(refusals=_TRIES)


def refusal(node: fx.Node, backend: str) -> str | None:
    """Return why this backend's compiler does not take the node, if it has said so."""
    found = _complaints(node, backend)
    if found and node.meta[meta.FEEDBACK].refusals < _TRIES:
        key = decomposition.call_key(node)
        found = [each for each in found if each.call == key and not each.is_cut]
    return f"the compiler refused it: {found[0].reason}" if found else None


def cut(node: fx.Node, backend: str) -> str | None:
    """Return why a partition has to start with this node, if it has to."""
    for each in _complaints(node, backend):
        if each.is_cut and each.call == decomposition.call_key(node):
            return f"the compiler refused the whole: {each.reason}"
    return None


def _complaints(node: fx.Node, backend: str) -> list[Complaint]:
    found = node.meta.get(meta.FEEDBACK)
    return [each for each in found.complaints if each.backend == backend] if found else []
