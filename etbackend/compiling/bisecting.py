"""Finds what a compiler refuses in a partition, when it does not say."""

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from etbackend.backend.graph import Graph, Node
from etbackend.backend.pieces import Pieces
from etbackend.compiling.outcomes import Outcome, Rejected, operators


class Finding(NamedTuple):
    nodes: Sequence[Node]
    reason: str
    is_cut: bool = False
    """Whether they compile, and so does what comes before them, but not the two together."""


def findings(
    graph: Graph, refusal: Rejected, compile: Callable[[Graph], Outcome]
) -> Iterator[Finding]:
    """Yield the nodes that the compiler named, or else search for them from the first onwards.

    Each takes a number of compiles that is logarithmic in its distance from the one before.
    """
    if refusal.places:
        yield _named(graph, refusal)
        return
    pieces = Pieces(graph)

    @functools.cache
    def refused(start: int, end: int) -> Rejected | None:
        outcome = refusal if end - start == len(pieces) else compile(pieces.graph(start, end))
        return outcome if isinstance(outcome, Rejected) else None

    start, stride = 0, len(pieces)
    while start < len(pieces) and refused(start, len(pieces)):
        end = _shortest_refused(start, len(pieces), stride, refused)
        together = refused(start, end)
        assert together is not None
        stride = end - start
        if together.places:
            yield _named(pieces.graph(start, end), together)
        elif alone := refused(end - 1, end):
            yield _named(pieces.graph(end - 1, end), alone)
        else:
            end -= 1
            yield Finding(pieces.steps[end], together.reason, is_cut=True)
        start = end


def _shortest_refused(
    start: int, last: int, stride: int, refused: Callable[[int, int], object]
) -> int:
    """Return the end of the shortest refused range. The next is often as near as the last was."""
    accepted = start
    while start + stride < last and not refused(start, start + stride):
        accepted, stride = start + stride, 2 * stride
    ends = range(min(start + stride, last))
    return bisect.bisect_left(ends, True, accepted + 1, key=lambda end: bool(refused(start, end)))


def _named(graph: Graph, refusal: Rejected) -> Finding:
    every = operators(graph)
    return Finding([every[place] for place in refusal.places] or every, refusal.reason)
