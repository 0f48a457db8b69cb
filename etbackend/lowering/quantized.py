"""Arranges quantization nodes so that only integers cross between a delegate and the host."""

from torch import fx
from torch.export import ExportedProgram

from etbackend import _graphs, _programs
from etbackend._compat import exir
from etbackend.backend.operators import canonical

_REARRANGING = {
    f"aten.{name}"
    for name in (
        "expand_copy.default",
        "permute_copy.default",
        "select_copy.int",
        "slice_copy.Tensor",
        "squeeze_copy.dims",
        "unsqueeze_copy.default",
        "view_copy.default",
    )
}


def _is(kind: str, node: fx.Node) -> bool:
    return canonical(node.target).startswith((f"quantized_decomposed.{kind}", f"torchao.{kind}"))


def attach_to_neighbours(program: ExportedProgram) -> None:
    """Give each reader its own dequantize, and mark what each such node must stay with."""
    stored = _programs.stored(program)
    weights: set[fx.Node] = set()
    followers = []
    for node in filter(_graphs.is_operator, _graphs.host_nodes(program.graph_module)):
        inputs = node.all_input_nodes
        if _is("quantize_", node) and all(arg in stored for arg in inputs[1:]):
            node.meta[_graphs.FOLLOWS] = "producer"
        elif _is("dequantize_", node):
            followers.append(node)
            if inputs[0] in stored:
                weights.add(node)
        elif canonical(node.target) in _REARRANGING and inputs[0] in weights:
            followers.append(node)  # A transposed or sliced weight is still a weight.
            weights.add(node)
    for node in reversed(followers):
        node.meta[_graphs.FOLLOWS] = "reader"
        _graphs.copy_for_each_reader(node)
    _programs.name_results(program)


def load_host_kernels(program: ExportedProgram) -> None:
    """`to_executorch` needs the out variants of the quantization operators left on the host."""
    operators = filter(_graphs.is_operator, _graphs.host_nodes(program.graph_module))
    if any(canonical(node.target).startswith("quantized_decomposed.") for node in operators):
        exir.load_runtime()
