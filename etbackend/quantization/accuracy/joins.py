"""A `cat` on the chip gives a small operand the scale of a large one. The host's does not."""

from torch import fx

from etbackend._ir import graphs, traits
from etbackend._ir.traits import Trait
from etbackend.quantization.accuracy.extents import Extents
from etbackend.quantization.accuracy.running import Net
from etbackend.quantization.places import Plan

REASON = "it joins or moves results of very different sizes, which no one scale would hold"
_UNEVEN = 4  # The ratio of two operands' sizes.


def for_the_host(net: Net, plan: Plan, extents: Extents) -> set[fx.Node]:
    """Return the uneven joins after which the chip computes nothing, with the moves after them."""
    at_the_edge: set[fx.Node] = set()
    for node in reversed(net.nodes):
        is_idle = node not in plan or traits.has(node, Trait.MOVEMENT | Trait.JOIN)
        if is_idle and at_the_edge.issuperset(node.users):
            at_the_edge.add(node)
    found: set[fx.Node] = set()
    for node in filter(at_the_edge.__contains__, net.steps):
        is_join = node in plan and traits.has(node, Trait.JOIN)
        if not found.isdisjoint(node.all_input_nodes) or (is_join and _is_uneven(node, extents)):
            found.add(node)
    return found & plan.keys()


def _is_uneven(join: fx.Node, extents: Extents) -> bool:
    ranges = (extents.of([x]) for x in filter(graphs.is_float, join.all_input_nodes))
    sizes = [size for each in ranges if (size := max(each.high, -each.low))]
    return bool(sizes) and max(sizes) > _UNEVEN * min(sizes)
