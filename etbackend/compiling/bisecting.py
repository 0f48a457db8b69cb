"""Finds what a compiler refuses in a partition, when it does not say."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from etbackend._ir import feedback
from etbackend.backend.base import Backend
from etbackend.backend.graph import Graph, Node
from etbackend.backend.pieces import Pieces, why_too_large
from etbackend.compiling.outcomes import Outcome, Rejected


class Finding(NamedTuple):
    nodes: Sequence[Node]
    reason: str
    is_cut: bool = False
    """Whether they compile, and so does what comes before them, but not the two together."""


@dataclass(frozen=True)
class Bisection:
    """It compiles only graphs that `partition_fits` admits, as the backend may count on that."""

    backend: Backend
    compile: Callable[[Graph], Outcome]

    def findings(self, graph: Graph, refusal: Rejected) -> list[Finding]:
        """Return the nodes that the compiler named, or else search for them."""
        if refusal.places:
            return [_named(graph, refusal)]
        return list(self._among_suspects(graph)) or list(self._search(graph, refusal))

    def unnamed(self, graph: Graph, refusal: Rejected) -> Iterator[Finding]:
        """Find what else a compiler refuses, if it stops at its first error.

        To compile all the rest again for each would take quadratic time. So each stretch between
        the named nodes is compiled from its start, in ranges that double until one is refused.
        """
        pieces = Pieces(graph)
        steps = enumerate(pieces.steps)
        places = {part.fx: n for n, step in steps for node in step for part in node.operators}
        named = sorted({places[node.fx] for node in refusal.blamed(graph)})
        for before, last in itertools.pairwise([-1, *named, len(pieces)]):
            start, stride = before + 1, 2
            while start < last:
                end = min(start + stride, last)
                found = self._refusal(part := pieces.graph(start, end))
                if found and found.places:
                    yield (finding := _named(part, found))
                    after = max(places[node.fx] for node in finding.nodes) + 1
                    start, stride = after, max(after - start, 2)
                elif found or end == last:
                    break
                else:
                    stride *= 2

    def _refusal(self, graph: Graph) -> Rejected | None:
        outcome = None if why_too_large(self.backend, graph) else self.compile(graph)
        return outcome if isinstance(outcome, Rejected) else None

    def _among_suspects(self, graph: Graph) -> Iterator[Finding]:
        """Search what legalization has made of the operators that were refused before."""
        pieces, start = Pieces(graph), 0
        marks = (any(feedback.was_refused(node.fx) for node in step) for step in pieces.steps)
        for is_suspect, run in itertools.groupby(marks):
            end = start + len(list(run))
            if is_suspect and end - start < len(pieces):
                part = pieces.graph(start, end)
                if refusal := self._refusal(part):
                    yield from self.findings(part, refusal)
            start = end

    def _search(self, graph: Graph, refusal: Rejected) -> Iterator[Finding]:
        """Find the refused steps in order, each by bisecting for the shortest refused range.

        The number of compiles for each is logarithmic in its distance from the one before.
        """
        pieces = self._where_both_sides_fit(Pieces(graph))

        @functools.cache
        def refused(start: int, end: int) -> Rejected | None:
            is_whole = end - start == len(pieces)
            return refusal if is_whole else self._refusal(pieces.graph(start, end))

        start, stride = 0, len(pieces)
        for count in itertools.count():
            # One compile of the rest may end the search, but one for each finding is quadratic.
            if start == len(pieces) or (count.bit_count() < 2 and not refused(start, len(pieces))):
                return
            end = _shortest_refused(start, len(pieces), stride, refused)
            if not (together := refused(start, end)):
                return
            stride = end - start
            if together.places:
                yield _named(pieces.graph(start, end), together)
            elif alone := refused(end - 1, end):
                yield from self._within(pieces.graph(end - 1, end), alone)
            else:
                end -= 1
                yield Finding(pieces.steps[end], together.reason, is_cut=True)
            start = end

    def _where_both_sides_fit(self, pieces: Pieces) -> Pieces:
        if getattr(self.backend.partition_fits, "__func__", None) is Backend.partition_fits:
            return pieces

        def can_cut(place: int) -> bool:
            sides = pieces.graph(0, place), pieces.graph(place, len(pieces))
            return not any(why_too_large(self.backend, side) for side in sides)

        return pieces.only_at([0, *filter(can_cut, range(1, len(pieces))), len(pieces)])

    def _within(self, graph: Graph, refusal: Rejected) -> list[Finding]:
        """In a stretch that cannot be halved, try each step alone."""
        pieces, found = Pieces(graph), []
        if len(pieces) > 1 and not refusal.places:
            parts = (pieces.graph(place, place + 1) for place in range(len(pieces)))
            found = [_named(part, own) for part in parts if (own := self._refusal(part))]
        return found or [_named(graph, refusal)]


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
    return Finding(refusal.blamed(graph), refusal.reason)
