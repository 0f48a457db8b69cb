from torch.export import ExportedProgram

from etbackend._ir import programs


def name_ties(program: ExportedProgram) -> None:
    """Give a tied tensor its first name, as `restore_names` does. Export reads it by its last."""
    names: dict[int, list[programs.Stored]] = {}
    for entry in programs.stored(program).values():
        names.setdefault(id(entry.tensor), []).append(entry)
    swaps = {}
    for first, *others in names.values():
        read = next((entry for entry in others if entry.node.users), None)
        if read and not first.node.users:
            swaps.update({read.name: first.name, first.name: read.name})
    programs.rename(program, swaps)
