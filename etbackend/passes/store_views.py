from torch.export import ExportedProgram

from etbackend._ir import graphs, programs
from etbackend.legalization.conversions import VIEW


def store_views(program: ExportedProgram) -> None:
    """Make a constant of each view of one, since ExecuTorch cannot emit those for a `.ptd`.

    The file has equal bytes once.
    """
    stored = programs.stored(program)
    constants = {node: (e.name, e.tensor) for node, e in stored.items() if not e.is_state}
    for node in program.graph.find_nodes(op="call_function", target=VIEW):
        if node.args[0] in constants and node not in graphs.results(program.graph):
            name, tensor = constants[node.args[0]]
            viewed = tensor.reshape([int(size) for size in node.meta["val"].shape])
            held = graphs.add_attribute(node, f"{name}_viewed", viewed)
            constants[held] = name, viewed
            node.replace_all_uses_with(held)
            program.graph.erase_node(node)
