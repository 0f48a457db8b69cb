"""Keeps small divisors in float where what divides by them is in float.

The epsilon in `x / (y + eps)` is far less than a step, and so are the squares of a small row. Once
rounded they are 0, and the host has no range at which the quotient would saturate.
"""

from collections.abc import Collection, Iterator

from torch import fx

from etbackend._ir import graphs, meta, traits
from etbackend._ir.traits import Trait

_POLES = ("reciprocal", "rsqrt", "sqrt", "log", "log2", "log10")
_GUARDS = ("add", "clamp", "maximum", "table")
_ON_THE_WAY = ("sqrt", "pow", "sum", "mean", "mul", "div", *_GUARDS)


def guards_of_the_host(in_integers: Collection[fx.Node], graph: fx.Graph) -> list[fx.Node]:
    """Return the integer operators from an epsilon or a square on to such a float operator."""
    found: list[fx.Node] = []
    for node in filter(graphs.is_operator, graph.nodes):
        steps = [] if node in in_integers else list(_way_back(_operand_with_a_pole(node)))
        while steps and not (_is_a_square(steps[-1]) or graphs.family(steps[-1]) in _GUARDS):
            steps.pop()
        if steps and graphs.family(node) in ("reciprocal", "rsqrt"):  # Nor can a scale hold that.
            steps += (user for user in node.users if graphs.family(user) == "mul")
        found += filter(in_integers.__contains__, steps)
    return found


def _operand_with_a_pole(node: fx.Node) -> fx.Node | None:
    family = graphs.family(node)
    if family == "div":
        return node.args[1] if isinstance(node.args[1], fx.Node) else None
    is_a_root = family == "pow" and isinstance(node.args[1], int | float) and node.args[1] < 1
    return node.all_input_nodes[0] if is_a_root or family in _POLES else None


def _way_back(node: fx.Node | None) -> Iterator[fx.Node]:
    """Yield the steps that each read one tensor, beside any numbers, as far back as a square."""
    while node and not _is_a_square(node):
        operands = list(filter(graphs.is_float, node.all_input_nodes))
        tensors = [x for x in operands if str(x.meta["val"].numel()) != "1"] or operands[:1]
        is_plain = graphs.family(node) in _ON_THE_WAY or traits.has(node, Trait.MOVEMENT)
        if not (is_plain and len(tensors) == 1) and not (operands and _stands_for_a_sum(node)):
            return
        yield node
        node = tensors[0]
    if node:
        yield node


def _stands_for_a_sum(node: fx.Node) -> bool:
    """Whether a rule has made a product or a pool of what was no layer."""
    layers = Trait.PRODUCT | Trait.CONVOLUTION | Trait.POOL
    is_made = meta.REWRITTEN.is_on(node) and traits.has(node, layers)
    return is_made and not traits.has(graphs.users_call(node)[0], layers)


def _is_a_square(node: fx.Node) -> bool:
    """One of its factors may have been scaled first."""
    if graphs.family(node) != "mul" or not isinstance(other := node.args[1], fx.Node):
        return traits.is_square(node)
    is_scaled = graphs.family(other) == "mul" and other.args[0] is node.args[0]
    return is_scaled or traits.is_square(node)
