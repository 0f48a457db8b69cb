"""Keeps an epsilon in float where what it guards is in float."""

from collections.abc import Collection

from torch import fx

from etbackend._ir import graphs, traits

_GUARDS = ("add", "clamp", "maximum", "table")


def guards_of_the_host(in_integers: Collection[fx.Node], graph: fx.Graph) -> list[fx.Node]:
    """Return the integer operators that keep a float operator's operand away from 0.

    The epsilon in `x / (y + eps)` is far less than a step. If the sum is rounded, it is lost.
    """
    found = []
    for node in filter(graphs.is_operator, graph.nodes):
        steps, operand = [], None if node in in_integers else _operand_with_a_pole(node)
        while operand and _is_on_the_way(operand):
            steps.append(operand)
            operand = operand.all_input_nodes[0]
        if operand and _is_a_guard(operand):
            found += [step for step in (*steps, operand) if step in in_integers]
    return found


def _operand_with_a_pole(node: fx.Node) -> fx.Node | None:
    family = graphs.family(node)
    if family == "div":
        return node.args[1] if isinstance(node.args[1], fx.Node) else None
    is_inverse = family == "pow" and isinstance(node.args[1], int | float) and node.args[1] < 0
    has_a_pole = is_inverse or family in ("reciprocal", "rsqrt", "log", "log2", "log10")
    return node.all_input_nodes[0] if has_a_pole else None


def _is_on_the_way(node: fx.Node) -> bool:
    is_root = graphs.family(node) in ("sqrt", "pow") and len(node.all_input_nodes) == 1
    return is_root or traits.has(node, traits.Trait.MOVEMENT)


def _is_a_guard(node: fx.Node) -> bool:
    """Whether it adds a number or bounds by one. A table may do either."""
    operands = list(filter(graphs.is_float, node.all_input_nodes))
    has_a_number = len(operands) == 1 or any(str(x.meta["val"].numel()) == "1" for x in operands)
    return graphs.family(node) in _GUARDS and has_a_number
