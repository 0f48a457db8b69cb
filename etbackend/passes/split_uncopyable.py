from torch.export import ExportedProgram

from etbackend._ir import programs


def split_uncopyable(program: ExportedProgram) -> None:
    """Give each reader its own placeholder where ExecuTorch would fail to do so itself."""
    names, specs = {node.name for node in program.graph.nodes}, programs.inputs(program)
    for node, entry in programs.stored(program).items():
        if node in specs and not entry.is_state and programs.why_uncopyable(node, names):
            for reader in list(node.users)[1:]:
                copy = programs.add_input(program, entry.name, specs[node], first=node)
                copy.meta.update(node.meta)
                reader.replace_input_with(node, copy)
