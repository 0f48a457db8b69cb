from dataclasses import replace

from torch.export import ExportedProgram

from etbackend import validation
from etbackend._ir import mutation, programs


def refuse_aliased_state(methods: dict[str, ExportedProgram]) -> None:
    """Refuse state that overlaps another tensor. Only in ATen do they still share memory."""
    entries = []
    for program in methods.values():
        written = mutation.written(program.graph)
        entries += [replace(e, mutated=n in written) for n, e in programs.stored(program).items()]
    validation.refuse(validation.aliased_state(entries))
