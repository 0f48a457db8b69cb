import torch

from etbackend._ir import graphs, programs
from etbackend.passes.runner import Method


def move_into_branches(method: Method) -> None:
    """Make each weight that a `cond` passes in an attribute of the branches that read it."""
    if method.is_traced_again:  # Tracing fails on a branch that holds a tensor.
        return
    program = method.program
    weights = {node: e for node, e in programs.stored(program).items() if not e.is_state}
    for body in graphs.bodies(program.graph_module):
        for cond in body.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
            operands = list(cond.args[3])
            for branch in dict.fromkeys(graphs.called_bodies(cond)):
                inputs = branch.graph.find_nodes(op="placeholder")
                start = graphs.first_step(branch.graph)
                for inner, operand in zip(inputs, operands, strict=True):
                    if entry := weights.get(operand):
                        if inner.users:
                            held = graphs.add_attribute(start, entry.name, entry.tensor)
                            inner.replace_all_uses_with(held)
                            weights[held] = entry
                        branch.graph.erase_node(inner)
            cond.update_arg(3, type(cond.args[3])(op for op in operands if op not in weights))
