from torch.export import ExportedProgram

from etbackend._ir import graphs, programs


def drop_unread_tensors(program: ExportedProgram) -> None:
    """Remove the read-only tensors that nothing reads, so that they never reach the file."""
    specs = programs.inputs(program)
    for node, entry in programs.stored(program).items():
        if not entry.is_used:
            node.graph.erase_node(node)
            specs.pop(node, None)
    program.graph_signature.input_specs = list(specs.values())
    read = {spec.target for spec in specs.values()}
    for table in (program.state_dict, program.constants):
        for name in table.keys() - read:
            del table[name]
    for body in graphs.bodies(program.graph_module):
        graphs.drop_unread_buffers(body)
