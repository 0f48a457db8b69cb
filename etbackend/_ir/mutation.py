"""Custom operators that change an argument, which ExecuTorch makes in-place after partitioning."""

from torch import fx

from etbackend import _compat
from etbackend._ir import graphs

_VIEW = "aten.view_copy.default"  # It becomes a true view, too.


def overwritten(node: fx.Node) -> list[fx.Node]:
    """Return the tensors that `node` will change in place. In the graph it returns new ones."""
    name = graphs.op_name(node) if node.op == "call_function" else ""
    if name == "auto_functionalized_v2":
        return list(node.kwargs["_all_bases"])  # type: ignore[arg-type]
    if name != "auto_functionalized":
        return []
    parameters = _compat.schema(node.args[0]).arguments  # type: ignore[arg-type]
    written = [
        node.kwargs.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write
    ]
    return [leaf for leaf in _compat.pytree.tree_leaves(written) if isinstance(leaf, fx.Node)]


def memory_owner(node: fx.Node) -> fx.Node:
    while graphs.op_name(node) == _VIEW:
        node = node.all_input_nodes[0]
    return node


def readers(node: fx.Node) -> list[fx.Node]:
    """Return the nodes that read the memory of `node`, through any view of it."""
    views = [memory_owner(node)]
    found: list[fx.Node] = []
    for view in views:
        for user in view.users:
            (views if graphs.op_name(user) == _VIEW else found).append(user)
    return found
