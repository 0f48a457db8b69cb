from typing import Any

from torch import fx

from etbackend._compat import exir
from etbackend._ir import graphs, quantization
from etbackend.legalization import editing, target_of
from etbackend.legalization.conversions import VIEW
from etbackend.passes.runner import Method

_LINEAR = exir.edge_ops.aten.linear.default


def recover_linear(method: Method) -> None:
    """Put a `linear` with weights from `quantize_` together again, if a backend takes it so.

    A plain `to_edge` makes it a matrix product, with a transpose and views that part it from its
    integers.
    """
    targets = filter(None, map(target_of, method.partitioners))
    module = method.program.graph_module
    products = list(filter(quantization.is_decomposed_linear, graphs.operators(module)))
    if not products or not any(target.wants_whole_linear for target in targets):
        return
    for node in products:
        operands: Any = (None, *node.args)
        bias, x, transposed = operands[-3:]
        weight = transposed.args[0]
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
