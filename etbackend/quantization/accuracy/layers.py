"""The layers that multiply by a constant weight, as the methods that mend see them."""

from typing import NamedTuple

from torch import fx

from etbackend._ir import binding, graphs, traits
from etbackend._ir.traits import Trait


class Layer(NamedTuple):
    node: fx.Node
    operand: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    """Only one that has a number for each channel."""
    axis: int
    """That of the operand's and the result's channels, from the end."""
    outputs: int
    """The weight's axis of output channels."""
    groups: int
    is_transposed: bool


def layer_at(node: fx.Node) -> Layer | None:
    """Return a convolution, or a product with a matrix, that scales none of its terms."""
    if not traits.has(node, Trait.PRODUCT | Trait.CONVOLUTION) or not (roles := traits.roles(node)):
        return None
    args = binding.arguments(node)
    weight, bias = args[roles.weight], args.get(roles.bias)
    is_convolution = traits.has(node, Trait.CONVOLUTION)
    axis = 1 - graphs.val(weight).dim() if is_convolution else -1
    if args.get("alpha", 1) != 1 or args.get("beta", 1) != 1 or weight.op != "get_attr":
        return None
    if bias and tuple(graphs.val(bias).shape) != (graphs.val(node).shape[axis],):
        return None
    is_transposed = is_convolution and roles.axis == 1
    groups = args.get("groups", 1)
    return Layer(node, args[roles.input], weight, bias, axis, roles.axis, groups, is_transposed)
