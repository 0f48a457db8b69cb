"""The cheapest sets of operators to widen, from none to all.

A tensor loses its noise only if what makes it and what reads it are both wide, and it must be
requantized if only one is. At any price of noise, the best set is therefore a minimum cut. The
sets grow with the price, and each is found between two that are known.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import networkx
from torch import fx

from etbackend._ir import costs, graphs
from etbackend.quantization.groups import Operand

_WIDE, _NARROW = "wide", "narrow"
_NEVER = 1 << 100  # The cost of what the chip cannot do.

Block = frozenset[fx.Node]
"""Operators that are widened together."""
Crossing = Callable[[fx.Node, fx.Node, bool, bool], float]
"""The cost of a value's way to a reader, given whether each end is wide."""


class _Link(NamedTuple):
    first: Block
    second: Block
    noise: float
    """What is left unless both are wide."""
    forwards: float
    """The cost if only the first is wide."""
    backwards: float


def frontier(
    blocks: Collection[Block], gains: Mapping[Operand, float], crossing: Crossing, finest: float = 0
) -> list[Block]:
    """Return ever larger unions of the blocks. The last has all that can be wide.

    Args:
        gains: The noise that each operand loses when all is wide.
        finest: The share of the whole cost by which two sets need differ, to look between them.
    """
    block_of = {node: block for block in blocks for node in block}
    prices: dict[Block, float] = {block: sum(map(costs.work, block)) for block in blocks}
    links = []
    readings = {(x, node) for node in block_of for x in node.all_input_nodes}
    readings |= {(x, u) for node in block_of for x in graphs.tensor_results(node) for u in x.users}
    for value, reader in sorted(readings | gains.keys()):
        first, second = block_of.get(graphs.producer(value)), block_of.get(reader)
        gain, now = max(gains.get((value, reader), 0), 0), crossing(value, reader, False, False)
        forwards, backwards = (crossing(value, reader, x, not x) for x in (True, False))
        if first and second and first is not second:
            links.append(_Link(first, second, gain, forwards, backwards))
        elif block := first or second:
            links.append(_Link(block, block, gain, 0, 0))
            if first is not second and now < math.inf:
                prices[block] += max((forwards if first else backwards) - now, 0)
    search = _Search(prices, links)
    everything = search.cut(set(), set(blocks), None)
    sets = [*search.between(set(), everything, finest), everything]
    return [frozenset().union(*each) for each in sets if each]


class _Search:
    def __init__(self, prices: Mapping[Block, float], links: list[_Link]) -> None:
        self._prices, self._links = prices, links

    def between(self, low: set[Block], high: set[Block], finest: float) -> Iterable[set[Block]]:
        """Look at the price at which the two are equally good, and then on either side."""
        found, waiting = [], [(low, high)]
        least = finest * (self._measure(high)[0] - self._measure(low)[0])
        while waiting:
            low, high = waiting.pop()
            (cheap, noisy), (dear, quiet) = self._measure(low), self._measure(high)
            if len(high - low) > 1 and noisy > quiet and dear > cheap + least:
                middle = self.cut(low, high, (dear - cheap) / (noisy - quiet))
                if low < middle < high:
                    found.append(middle)
                    waiting += [(low, middle), (middle, high)]
        return sorted(found, key=len)

    def cut(self, low: set[Block], high: set[Block], price: float | None) -> set[Block]:
        """Return the best set from `low` up to `high`. With no price, it is the largest."""
        capacities: dict[tuple[object, object], int] = defaultdict(int)

        def add(first: object, second: object, cost: float) -> None:
            if first != second and first != _NARROW and second != _WIDE:
                is_counted = price is not None or cost == math.inf
                capacities[first, second] += round(min(cost * 1024, _NEVER)) if is_counted else 0

        side = {b: _WIDE if b in low else b if b in high else _NARROW for b in self._prices}
        for block in (block for block in self._prices if side[block] is block):
            capacities[_WIDE, block] += price is None
            add(block, _NARROW, self._prices[block])
        for link in self._links:
            first, second, noise = side[link.first], side[link.second], link.noise * (price or 0)
            add(_WIDE, first, noise)
            add(first, second, noise + link.forwards)
            add(second, first, link.backwards)
        network = networkx.DiGraph()
        network.add_nodes_from((_WIDE, _NARROW))
        network.add_weighted_edges_from(((*ends, x) for ends, x in capacities.items()), "capacity")
        wide, _ = networkx.minimum_cut(network, _WIDE, _NARROW)[1]
        return low | (wide - {_WIDE})

    def _measure(self, wide: set[Block]) -> tuple[float, float]:
        """Return the cost and the noise."""
        cost, noise = math.fsum(self._prices[block] for block in wide), 0.0
        for link in self._links:
            first, second = link.first in wide, link.second in wide
            noise += 0 if first and second else link.noise
            if first != second:
                cost += link.forwards if first else link.backwards
        return cost, noise
