"""Splits a partition that does not fit: into the fewest pieces, where the fewest bytes cross."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from etbackend._ir import feedback
from etbackend.backend.base import Backend
from etbackend.backend.graph import Graph, Node
from etbackend.backend.pieces import Pieces, why_too_large

Objection = Callable[[Graph], str | None]
_NEIGHBOURHOODS = 4  # On each side of a step that does not fit alone.


class Piece(NamedTuple):
    nodes: Sequence[Node]
    reason: str
    """Why it is not a part of something larger, or why it does not fit."""
    fits: bool = True


class _Way(NamedTuple):
    ranges: list[tuple[int, int]]
    nbytes: float


def split(partition: Graph, backend: Backend, reason: str = "") -> Iterator[Piece]:
    """Yield the pieces in running order, or else the nodes that do not fit even alone."""

    objection = functools.partial(why_too_large, backend)
    too_large = objection(partition)
    if not too_large:
        yield from _as_the_compiler_wants(partition, backend, reason)
        return
    pieces, misfits = _in_company(Pieces(partition), objection)
    if misfits:
        yield from misfits
        return
    orders = {tuple(order.steps): order for order in (pieces, pieces.depth_first())}
    ways = {order: _cheapest(order, objection) for order in orders.values()}
    best = min(ways, key=lambda order: (len(ways[order].ranges), ways[order].nbytes))
    reason = f"the whole does not fit: {too_large}"
    for start, end in ways[best].ranges:
        yield from _as_the_compiler_wants(best.graph(start, end), backend, reason)


def _in_company(pieces: Pieces, objection: Objection) -> tuple[Pieces, list[Piece]]:
    """Return steps that each fit, and those that do not.

    Under a limit on inputs and outputs, a step may fit only with its neighbours, as the sum of a
    residual block does. It is joined with them, up to places where fewer bytes cross.
    """
    earlier, later, sizes = _hops(pieces)
    crossing = [sizes[(earlier < at) & (later >= at)].sum() for at in range(len(pieces) + 1)]
    cuts, misfits = [0], dict[int, Piece]()
    while (here := cuts[-1]) < len(pieces):
        if not (reason := objection(pieces.graph(here, here + 1))):
            cuts.append(here + 1)
            continue
        starts = _ever_narrower(reversed(cuts), crossing)
        ends = _ever_narrower(range(here + 1, len(pieces) + 1), crossing)
        wider = sorted(itertools.product(starts, ends), key=lambda each: each[1] - each[0])[1:]
        if found := next((each for each in wider if not objection(pieces.graph(*each))), None):
            start, end = found
            cuts[cuts.index(start) + 1 :] = [end]
            misfits = {place: piece for place, piece in misfits.items() if place < start}
        else:
            cuts.append(here + 1)
            misfits[here] = Piece(pieces.steps[here], reason, fits=False)
    return pieces.only_at(cuts), list(misfits.values())


def _ever_narrower(places: Iterable[int], crossing: Sequence[float]) -> list[int]:
    """Return the first place, and the next few at which fewer bytes cross than at any before."""
    found: list[int] = []
    for place in places:
        if not found or crossing[place] < crossing[found[-1]]:
            found.append(place)
    return found[:_NEIGHBOURHOODS]


def _as_the_compiler_wants(partition: Graph, backend: Backend, reason: str) -> Iterator[Piece]:
    """Cut where bisection has found that the compiler takes both sides, but not together."""
    wanted = {node: why for node in partition.nodes if (why := feedback.cut(node.fx, backend.id))}
    if wanted:
        pieces = Pieces(partition)
        cuts = [n for n, step in enumerate(pieces.steps) if n and wanted.keys() & set(step)]
        if cuts:
            for start, end in itertools.pairwise([0, *cuts, len(pieces)]):
                yield from split(pieces.graph(start, end), backend, next(iter(wanted.values())))
            return
    yield Piece(partition.nodes, reason)


def _cheapest(pieces: Pieces, objection: Objection) -> _Way:
    """Take the best way that is not known to fail, ask about its pieces, and learn from each no.

    What contains a range that does not fit is taken not to fit either, which saves most questions.
    """

    @functools.cache
    def fails(start: int, end: int) -> bool:
        return objection(pieces.graph(start, end)) is not None

    reach, hops = np.full(len(pieces), len(pieces)), _hops(pieces)
    while True:
        way = _shortest_path(reach, *hops)
        failed = [each for each in way.ranges if fails(*each)]
        if not failed:
            return way
        for start, end in failed:
            start, end = _narrowed(start, end, fails)
            reach[: start + 1] = np.minimum(reach[: start + 1], end - 1)


def _narrowed(start: int, end: int, fails: Callable[[int, int], bool]) -> tuple[int, int]:
    """Return a range within a failing one that fails too, and cannot lose its first step."""
    end = bisect.bisect_left(range(end), True, start + 2, key=lambda stop: fails(start, stop))
    first = bisect.bisect_left(range(end - 1), True, start + 1, key=lambda at: not fails(at, end))
    return first - 1, end


def _hops(pieces: Pieces) -> list[np.ndarray]:
    """Return each pair of steps that use a value one after the other, and its size.

    The value enters a piece that holds the second step and not the first.
    """
    hops = [
        (earlier, later, value.nbytes)
        for value, places in pieces.places.items()
        if not value.is_constant
        for earlier, later in itertools.pairwise(places)
    ]
    earlier, later, sizes = np.array(hops, float).reshape(-1, 3).T
    return [earlier.astype(int), later.astype(int), sizes]


def _shortest_path(
    reach: np.ndarray, earlier: np.ndarray, later: np.ndarray, sizes: np.ndarray
) -> _Way:
    """Return the best ranges, where one that begins at `start` may end at up to `reach[start]`."""
    total = len(reach)
    count, nbytes = np.full(total + 1, total + 1), np.zeros(total + 1)
    begins = np.zeros(total + 1, int)  # Of the last range on the best way to each end.
    count[0] = 0
    for start in range(total):
        ends = np.arange(start + 1, reach[start] + 1)
        crossing = (earlier < start) & (later >= start)
        entering = np.bincount(later[crossing] - start, sizes[crossing], len(ends))
        cost, more = nbytes[start] + entering[: len(ends)].cumsum(), count[start] + 1
        better = (more < count[ends]) | ((more == count[ends]) & (cost < nbytes[ends]))
        ends = ends[better]
        count[ends], nbytes[ends], begins[ends] = more, cost[better], start
    cuts = [total]
    while cuts[-1]:
        cuts.append(int(begins[cuts[-1]]))
    return _Way(list(itertools.pairwise(reversed(cuts))), float(nbytes[total]))
