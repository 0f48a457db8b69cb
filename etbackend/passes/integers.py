"""The passes that ready a graph for integers, and keep those at the edges of its delegates."""

from collections.abc import Sequence

from torch import fx
from torch.export import ExportedProgram

from etbackend._compat import exir
from etbackend._ir import editing, graphs, meta, programs, quantization, traits
from etbackend._ir.constants import Store
from etbackend.legalization.cancel import Canceller
from etbackend.legalization.idiom_matching import decomposed_linears
from etbackend.passes.runner import Method
from etbackend.target import integer_rules

_LINEAR = exir.edge_ops.aten.linear.default


def zero_unwritten(program: ExportedProgram) -> None:
    """Make zeros of an `empty`, as in a circular padding, or its leftovers would set the scales."""
    for node in graphs.operators(program.graph_module):
        if graphs.family(node) in ("empty", "empty_permuted", "empty_strided", "_empty_dim_order"):
            node.target = exir.edge_ops.aten.full.default
            node.args, node.kwargs = (node.args[0], 0), {"dtype": node.meta["val"].dtype}
            graphs.retrace(node)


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
        if x.target is graphs.VIEW and _shape(x)[-1:] == _shape(x.all_input_nodes[0])[-1:]:
            x = x.all_input_nodes[0]
        result = graphs.add_call(node, _LINEAR, x, weight, bias)
        for reader in list(node.users):
            if reader.target is graphs.VIEW and _shape(reader) == _shape(result):
                reader.replace_all_uses_with(result)
        if _shape(result) != _shape(node):
            result = graphs.add_call(node, graphs.VIEW, result, [-1, weight.meta["val"].shape[0]])
        node.replace_all_uses_with(result)
    editing.sweep(module)
    method.preserved_ops.add(exir.unwrap(_LINEAR))


def _shape(node: fx.Node) -> list[str]:
    return list(map(str, node.meta["val"].shape))


def propagate_qdq(methods: Sequence[Method]) -> None:
    """For a backend with integer operators, bring each quantize and dequantize up to its own."""
    wanting = [(m, each) for m in methods for each in m.targets if each and integer_rules(each)]
    store = Store(method.program for method, _ in wanting)
    for method, target in wanting:
        work = Canceller(method.program, target, store)
        work.folds_weights = not method.keeps_transposes
        work.cancel()


def mark_followers(program: ExportedProgram) -> None:
    """Give each reader its own dequantize, and mark what each such node must stay with.

    Then only integers cross between a delegate and the host.
    """
    stored = programs.stored(program)
    weights: set[fx.Node] = set()
    followers = []
    for node in graphs.operators(program.graph_module):
        inputs = node.all_input_nodes
        is_move = traits.has(node, traits.Trait.MOVEMENT) and graphs.is_float(node)
        if quantization.is_quantize(node) and all(arg in stored for arg in inputs[1:]):
            node.meta[meta.FOLLOWS] = "producer"
        elif quantization.is_dequantize(node):
            followers.append(node)
            if inputs[0] in stored:
                weights.add(node)
        elif is_move and inputs[0] in weights:
            followers.append(node)  # A transposed or sliced weight is still a weight.
            weights.add(node)
    for node in reversed(followers):
        node.meta[meta.FOLLOWS] = "reader"
        graphs.copy_for_each_reader(node)
