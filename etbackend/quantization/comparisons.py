"""Keeps what an exact comparison reads from being rounded on one side only.

`minimum(x, y) == x` and `pool(x) == x` ask which element was picked. If one side has been rounded
since they parted, no element is equal any more.
"""

from collections.abc import Callable, Mapping

from torch import fx

from etbackend._ir import graphs, traits
from etbackend._ir.traits import Trait
from etbackend.backend.schemes import Scheme

REASON = "a comparison needs its result exactly as it is in float"
_EQUALITIES = ("eq", "ne")
_PICKING = "minimum maximum min max amin amax where topk sort median kthvalue cummax cummin abs neg"
_KEEPING = Trait.MOVEMENT | Trait.COPY | Trait.JOIN | Trait.PAD | Trait.LOOKUP | Trait.CLAMP


def spoiling(schemes: Mapping[fx.Node, Scheme], graph: fx.Graph) -> set[fx.Node]:
    """Return those of the integer operators that must be in float for a comparison's sake."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        family, sides = graphs.family(node), list(filter(graphs.is_float, node.all_input_nodes))
        if family not in (*_EQUALITIES, "ge", "le", "gt", "lt") or not sides:
            continue
        ways = [_back_from(side, _only_picks) for side in sides]
        if sides[1:] and (common := ways[0] & ways[1]):
            steps = {x for x in ways[0] ^ ways[1] if _back_from(x, _only_picks) & common}
            if not _keep_one_scale(steps, common, node, schemes):
                found |= steps
        elif family in _EQUALITIES and node not in schemes:
            for side, way in zip(sides, ways, strict=True):
                whole = _back_from(side, lambda each: not _is_a_layer(each))
                if not any(map(_is_a_layer, whole)):  # So its numbers may well be exact.
                    found |= whole
                elif node.args[1] != 0:  # Such as the bound of a clamp. Every scale has a 0.
                    found |= set(filter(_only_picks, way))
    return found & schemes.keys()


def _keep_one_scale(
    steps: set[fx.Node],
    common: set[fx.Node],
    comparison: fx.Node,
    schemes: Mapping[fx.Node, Scheme],
) -> bool:
    """Whether both sides are rounded before they part, and never again."""
    rounding = [schemes[node] for node in steps if node in schemes]
    first = schemes.get(graphs.producer(max(common))) or schemes.get(comparison)
    if not first or not first.is_static or first.fixed_output:
        return not rounding
    return all(each.shares_scale and each.activations == first.activations for each in rounding)


def _back_from(start: fx.Node, passes: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """Return a node and its sources, up to and with the first that do not pass."""
    found, waiting = {start}, [start]
    for node in waiting:
        if passes(node):
            waiting += (new := set(node.all_input_nodes) - found)
            found |= new
    return found


def _only_picks(node: fx.Node) -> bool:
    family = graphs.family(node)
    is_named = family in _PICKING.split() or "max_pool" in family
    return is_named or graphs.is_getitem(node) or traits.has(node, _KEEPING)


def _is_a_layer(node: fx.Node) -> bool:
    return traits.has(node, Trait.PRODUCT | Trait.CONVOLUTION | Trait.NORM)
