"""Edits to a program that is still ATen, for the stored tensors that `to_edge` would fail on."""

import torch
from torch import fx
from torch.export import ExportedProgram

from etbackend import _graphs, _programs
from etbackend._compat import exir

_OPERANDS = {"cond": 3, "map_impl": 2, "scan": 3}  # The argument that is passed on to the bodies.


def make_convertible(program: ExportedProgram) -> None:
    _programs.drop_unread(program)  # An unread alias of a mutated or strided tensor is fatal.
    _lift_literals(program)
    _make_dense(program)


def _lift_literals(program: ExportedProgram) -> None:
    """Make a buffer of each tensor that control flow holds, and pass it down as an operand."""
    bodies = list(_graphs.bodies(program.graph_module))
    if not any(map(_graphs.tensor_attributes, bodies[1:])):
        return
    for outer in reversed(bodies):
        for node in list(outer.graph.nodes):
            if position := _OPERANDS.get(getattr(node.target, "__name__", "")):
                _pass_in(node, position)
    _programs.lift_attributes(program)


def _pass_in(call: fx.Node, position: int) -> None:
    bodies = _graphs.called_bodies(call)
    for read, tensor in [pair for b in bodies for pair in _graphs.tensor_attributes(b).items()]:
        operand = _graphs.add_attribute(call, _graphs.attribute_name(read), tensor)
        operands = call.args[position]
        assert isinstance(operands, tuple | list)
        call.update_arg(position, (*operands, operand))
        for body in bodies:
            start = next(node for node in body.graph.nodes if node.op != "placeholder")
            with body.graph.inserting_before(start):
                inner = body.graph.placeholder("literal")
            inner.target, inner.meta["val"] = inner.name, operand.meta["val"]
            if read.graph is body.graph:
                read.replace_all_uses_with(inner)
                body.graph.erase_node(read)


def _make_dense(program: ExportedProgram) -> None:
    """Lay out the stored tensors as the runtime can hold them.

    ExecuTorch skips parameters, and in 1.5 it does this too late for some tensors and operators.
    """
    strided = [e for node, e in _programs.stored(program).items() if node.op == "placeholder"]
    strided = [entry for entry in strided if not _programs.is_dense(entry.tensor)]
    for entry in strided:
        dense = entry.tensor.detach().contiguous()
        if isinstance(entry.tensor, torch.nn.Parameter):
            dense = torch.nn.Parameter(dense, requires_grad=False)
        table = program.state_dict if entry.name in program.state_dict else program.constants
        table[entry.name], entry.node.meta["val"] = dense, exir.fake(dense, program.graph)
    for body in _graphs.bodies(program.graph_module) if strided else ():
        for node in body.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
            node.target = torch.ops.aten.reshape.default  # It may have relied on the old strides.
        body.recompile()
