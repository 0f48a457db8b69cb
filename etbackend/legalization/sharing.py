"""Common subexpressions: what each layer computes anew from the same mask is computed once."""

from torch import fx
from torch.export import ExportedProgram

from etbackend._compat import exir
from etbackend._ir import constants, editing, graphs, prelude, programs, traits


def share_equal_calls(program: ExportedProgram) -> None:
    """Only what comes before any product is shared, so that no activation is held for longer."""
    early = prelude.before_products(program)
    state = {node for node, entry in programs.stored(program).items() if entry.is_state}
    first: dict[object, fx.Node] = {}
    for node in graphs.operators(program.graph_module):
        if node not in early or traits.obstacle(node) or not state.isdisjoint(node.all_input_nodes):
            continue
        if not constants.is_deterministic(exir.unwrap(node.target)):
            continue
        other = first.setdefault((node.graph, node.target, repr((node.args, node.kwargs))), node)
        is_one_tensor = graphs.tensor_results(node) == [node]
        if other is not node and is_one_tensor and editing.can_bypass(node, other):
            node.replace_all_uses_with(other)
    editing.sweep(program.graph_module)
