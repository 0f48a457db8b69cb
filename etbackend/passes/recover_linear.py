from torch import fx

from etbackend._compat import exir
from etbackend._ir import editing, graphs
from etbackend._ir.graphs import VIEW
from etbackend.legalization.intx import decomposed_linears
from etbackend.passes.runner import Method

_LINEAR = exir.edge_ops.aten.linear.default


def recover_linear(method: Method) -> None:
    """Put a `linear` with weights from `quantize_` together again, if a backend takes it so.

    A plain `to_edge` makes it a matrix product, with a transpose and views that part it from its
    integers.
    """
    module = method.program.graph_module
    found = (decomposed_linears(module, target) for target in method.targets if target)
    if not (layers := next(filter(None, found), [])):
        return
    for layer in layers:
        node, given = layer.nodes[0], layer.arguments
        x, weight, bias = given["x"], given["weight"], given.get("bias")
        if x.target is VIEW and _shape(x)[-1:] == _shape(x.all_input_nodes[0])[-1:]:
            x = x.all_input_nodes[0]
        result = graphs.add_call(node, _LINEAR, x, weight, bias)
        for reader in list(node.users):
            if reader.target is VIEW and _shape(reader) == _shape(result):
                reader.replace_all_uses_with(result)
        if _shape(result) != _shape(node):
            result = graphs.add_call(node, VIEW, result, [-1, weight.meta["val"].shape[0]])
        node.replace_all_uses_with(result)
    editing.sweep(module)
    method.preserved_ops.add(exir.unwrap(_LINEAR))


def _shape(node: fx.Node) -> list[str]:
    return list(map(str, node.meta["val"].shape))
