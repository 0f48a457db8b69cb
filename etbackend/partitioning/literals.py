"""Tensor literals inside control flow, which export leaves in the body and `to_edge` fails on."""

from torch import fx
from torch.export import ExportedProgram

from etbackend import _graphs, _programs

_OPERANDS = {"cond": 3, "map_impl": 2, "scan": 3}  # The argument that is passed on to the bodies.


def lift(program: ExportedProgram) -> None:
    """Make each a buffer of `program`, which is still ATen, and pass it down as an operand."""
    for outer in reversed(list(_graphs.bodies(program.graph_module))):
        for node in list(outer.graph.nodes):
            if (position := _OPERANDS.get(getattr(node.target, "__name__", ""))) is not None:
                _pass_in(node, position)
    _programs.lift_attributes(program)


def _pass_in(call: fx.Node, position: int) -> None:
    given = (_graphs.attribute(arg) for arg in call.all_input_nodes if arg.op == "get_attr")
    bodies = [body for body in given if isinstance(body, fx.GraphModule)]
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
            body.recompile()
        call.graph.owning_module.recompile()
