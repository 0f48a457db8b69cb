"""Hides control flow from torchao, which loses a nested body and tries to quantize a loop's."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from etbackend._ir import graphs


def hide(module: fx.GraphModule) -> None:
    """Make each `cond`, `map` or `scan` the call of a function that holds its bodies.

    Exporting the module traces through that function, and so brings the operator back.
    """
    attributes = {node: graphs.attribute(node) for node in module.graph.find_nodes(op="get_attr")}
    bodies = {node: body for node, body in attributes.items() if isinstance(body, fx.GraphModule)}
    for node in filter(graphs.called_bodies, list(module.graph.nodes)):
        places = (item for item in enumerate(node.args) if isinstance(item[1], fx.Node))
        held = {index: bodies[arg] for index, arg in places if arg in bodies}
        node.args = tuple(None if index in held else arg for index, arg in enumerate(node.args))
        node.target = _holding(node.target, held)
    for node in bodies:
        module.graph.erase_node(node)
        module.delete_submodule(str(node.target))
    module.recompile()


def _holding(operator: Any, bodies: Mapping[int, fx.GraphModule]) -> Callable[..., Any]:
    def control_flow(*args: Any, **kwargs: Any) -> Any:
        return operator(*(bodies.get(index, arg) for index, arg in enumerate(args)), **kwargs)

    return control_flow
