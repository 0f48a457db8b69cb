"""Mixed precision: which operators can take a wider scheme, and in what order they should."""

import math
from collections.abc import Iterable, Mapping

import networkx
from torch import fx

from etbackend._ir import binding, costs, graphs, meta, traits
from etbackend.backend.rules import Rules
from etbackend.backend.schemes import RESCALE, Integers, Scheme, plain
from etbackend.quantization.accuracy.frontier import Block, frontier
from etbackend.quantization.groups import Operand
from etbackend.quantization.places import Plan, same_scale


def bits(scheme: Scheme) -> tuple[int, int]:
    """Return those of its activations and of its weights, or 0 for what it does not round."""
    activations, weights = scheme.activations, scheme.weights
    return activations.bits if activations else 0, weights.bits if weights else 0


def is_wider(scheme: Scheme, than: Scheme) -> bool:
    """Whether it is of the same kind, with more bits somewhere and fewer nowhere."""
    is_alike = (scheme.is_static, scheme.dynamic) == (than.is_static, than.dynamic)
    pairs = [pair for pair in zip(bits(scheme), bits(than), strict=True) if all(pair)]
    return is_alike and all(a >= b for a, b in pairs) and any(a > b for a, b in pairs)


def wider_schemes(declared: Rules, plan: Plan) -> list[Scheme]:
    """Return the schemes that are wider than one of a plan's, the narrowest first."""
    used = {chosen.scheme for chosen in plan.values()}
    schemes = dict.fromkeys(plain(each) for each in declared.schemes if not each.operand)
    return sorted((s for s in schemes if any(is_wider(s, than) for than in used)), key=bits)


def widened(plan: Plan, other: Plan) -> Plan:
    """Return a plan with each operator as the other has it, where that is wider."""
    wider = {node: x for node, x in other.items() if is_wider(x.scheme, plan[node].scheme)}
    return {**plan, **wider}


def blocks_of(plans: Iterable[Plan], tied: Iterable[Iterable[fx.Node]] = ()) -> list[Block]:
    """Return the sets of operators that have one width, as a pattern or a layer and its moves."""
    network = networkx.Graph()
    for plan in plans:
        network.add_nodes_from(plan)
        for node, chosen in plan.items():
            sources = [graphs.producer(x) for x in node.all_input_nodes if graphs.is_float(x)]
            keeps_scale = chosen.scheme.shares_scale and not traits.has(node, traits.Trait.JOIN)
            for source in filter(plan.__contains__, sources):
                if keeps_scale or meta.MASKING in node.meta or not plan[source].is_last:
                    network.add_edge(source, node)
        for places in same_scale(plan):
            ends = (x[1] if isinstance(x, tuple) else graphs.producer(x) for x in places)
            networkx.add_path(network, [node for node in ends if node in plan])
    for nodes in tied:
        networkx.add_path(network, [node for node in nodes if node in network])
    return sorted(map(frozenset, networkx.connected_components(network)), key=min)


def widenings(
    narrow: Plan,
    wide: Plan,
    gains: Mapping[Operand, float],
    declared: Rules,
    tied: Iterable[Iterable[fx.Node]],
    finest: float,
) -> list[Plan]:
    """Return plans from one to the other, each of which loses the most noise for its cost.

    Args:
        tied: More sets of operators that must have one width.
        finest: As for `frontier`.
    """
    rescales = [rule.scheme for rule in declared.singles.get(RESCALE, ()) if rule.scheme]
    ways = {(scheme.operand, scheme.activations) for scheme in rescales}

    def integers(node: fx.Node, is_wide: bool) -> Integers | None:
        chosen = (wide if is_wide else narrow).get(node)
        return chosen.scheme.activations if chosen and chosen.scheme.is_static else None

    def crossing(value: fx.Node, reader: fx.Node, *are_wide: bool) -> float:
        way = tuple(map(integers, (graphs.producer(value), reader), are_wide))
        if not graphs.is_float(value) or None in way or way[0] == way[1]:
            return 0
        return costs.elements(value) if way in ways else math.inf

    blocks = blocks_of([narrow, wide], [*tied, *_sharing_a_weight(narrow, wide)])
    free = [block for block in blocks if any(wide[node] != narrow[node] for node in block)]
    # What is fixed at a narrow width keeps the noise of its tensors.
    fixed = narrow.keys() - frozenset().union(*free)
    most = max((bits(chosen.scheme)[0] for chosen in wide.values()), default=0)
    coarse = {node for node in fixed if 0 < bits(narrow[node].scheme)[0] < most}
    gains = {(x, u): g for (x, u), g in gains.items() if coarse.isdisjoint({graphs.producer(x), u})}
    sets = frontier(free, gains, crossing, finest)
    return [{node: (wide if node in each else narrow)[node] for node in narrow} for each in sets]


def _sharing_a_weight(narrow: Plan, wide: Plan) -> list[Iterable[fx.Node]]:
    """A tied table would be stored twice if only one of its readers had more bits of it."""
    changing = (n for n in narrow if narrow[n].scheme.weights != wide[n].scheme.weights)
    roles = ((node, traits.roles(node)) for node in changing)
    return [binding.arguments(node)[each.weight].users for node, each in roles if each]
