"""Read the stored tensors behind the nodes that PT2E quantization leaves in a graph."""

from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from etbackend._ir.quantization import is_dequantize
from etbackend.fx.attributes import fetch

LOOKUPS = {"aten::embedding", "aten::embedding_bag"}
SLICES = {"aten::slice", "aten::narrow"}


def stored(module: GraphModule, argument: object) -> Tensor | None:
    """Return the tensor that an argument reads, if it is a `get_attr` of one."""
    if isinstance(argument, Node) and argument.op == "get_attr":
        value = fetch(module, str(argument.target))
        return value if isinstance(value, Tensor) else None
    return None


def dequantizers(reads: list[Node]) -> list[Node]:
    """Return the nodes that dequantize one of `reads` with a stored or literal grid."""
    return [
        user
        for read in reads
        for user in read.users
        if is_dequantize(user)
        and user.args[0] is read
        and all(node.op == "get_attr" for node in user.all_input_nodes)
    ]


def apply_to(module: GraphModule, node: Node, tensor: Tensor) -> Tensor:
    """Run a node whose other inputs are stored, with `tensor` as its first argument."""
    arguments: Any = map_arg((node.args[1:], node.kwargs), lambda read: stored(module, read))
    function: Any = node.target
    return function(tensor, *arguments[0], **arguments[1])
