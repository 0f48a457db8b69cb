from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, mutation, programs
from etbackend.backend.views import dim_order


def protect_old_values(program: ExportedProgram) -> None:
    """Give a mutating custom operator a copy, if the tensor's old value is needed after it.

    ExecuTorch makes the operator in-place whoever else reads the tensor, even if it is a constant.
    """
    targets = {spec.target for spec in program.graph_signature.output_specs}
    inputs = programs.inputs(program).items()
    changeable = {node for node, spec in inputs if (spec.target or node.name) in targets}
    for node in list(graphs.host_nodes(program.graph_module)):
        for tensor in mutation.overwritten(node):
            owner = mutation.memory_owner(tensor)
            is_fixed = owner.op != "call_function" and owner not in changeable
            if is_fixed or any(reader > node for reader in mutation.readers(tensor)):
                _change_a_copy(node, tensor)


def _change_a_copy(node: fx.Node, tensor: fx.Node) -> None:
    node.replace_input_with(tensor, graphs.add_copy(node, tensor, dim_order(tensor.meta["val"])))
