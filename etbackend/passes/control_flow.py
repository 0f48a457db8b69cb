"""The passes for what enters and leaves `cond`, `map` and `scan`."""

from collections import defaultdict
from itertools import pairwise

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, programs, tensors
from etbackend.backend.views import dim_order
from etbackend.passes.runner import Method

_OPERANDS = {"cond": 3, "map_impl": 2, "scan": 3}  # The argument that is passed on to the bodies.


def lift_literals(program: ExportedProgram) -> None:
    """Pass in as an operand each tensor that control flow holds, which `to_edge` fails on."""
    for outer in reversed(list(graphs.bodies(program.graph_module))):
        for node in list(outer.graph.nodes):
            if position := _OPERANDS.get(getattr(node.target, "__name__", "")):
                _pass_in(node, position)


def _pass_in(call: fx.Node, position: int) -> None:
    bodies = graphs.called_bodies(call)
    reads = defaultdict(list)  # By memory, since operands may not alias each other.
    for body in bodies:
        for read, tensor in graphs.tensor_attributes(body).items():
            reads[tensors.identity(tensor)].append(read)
    for same in reads.values():
        name, tensor = graphs.attribute_name(same[0]), graphs.attribute(same[0])
        operand = graphs.add_attribute(call, name, tensor)
        call.update_arg(position, (*call.args[position], operand))  # type: ignore[misc]
        for body in bodies:
            with body.graph.inserting_before(graphs.first_step(body.graph)):
                inner = body.graph.placeholder("literal")
            inner.target, inner.meta["val"] = inner.name, operand.meta["val"]
            for read in (read for read in same if read.graph is body.graph):
                read.replace_all_uses_with(inner)
                body.graph.erase_node(read)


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


def protect_cond_results(program: ExportedProgram) -> None:
    """Copy the results of each `cond` that more control flow follows.

    They stay in the memory of the branch, which ExecuTorch gives to every other body as well.
    """
    for body in graphs.bodies(program.graph_module):
        for first, second in pairwise(filter(graphs.called_bodies, body.graph.nodes)):
            if first.target is not torch.ops.higher_order.cond:
                continue
            for result in list(first.users):
                readers, val = result.users, result.meta["val"]
                is_safe = all(user.target is graphs.CLONE and user < second for user in readers)
                if not is_safe and isinstance(val, Tensor):
                    first.append(result)
                    graphs.pass_through(result, graphs.CLONE, dim_order=list(dim_order(val)))
