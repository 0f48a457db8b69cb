from torch.export import ExportedProgram

from etbackend._ir import programs


def avoid_reserved_names(program: ExportedProgram) -> None:
    """Rename the tensors under an attribute such as `meta` or `graph`, which `to_edge` fails on."""
    names = [e.name for node, e in programs.stored(program).items() if node.op == "placeholder"]
    clashing = {name: name for name in names if programs.is_reserved(name)}
    programs.rename(program, programs.usable_names(program, clashing))
