from torch.export import ExportedProgram

from etbackend._ir import meta, programs, tensors


def keep_initial_values(program: ExportedProgram) -> None:
    """Have the file carry each state's initial value, unless that is all zeros."""
    for node, entry in programs.stored(program).items():
        if entry.is_state:
            node.meta[meta.KEEP_INITIAL_VALUE] = not tensors.is_blank(entry.tensor)
