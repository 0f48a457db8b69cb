from collections import defaultdict

from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, tensors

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
