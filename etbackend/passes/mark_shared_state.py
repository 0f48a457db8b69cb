from torch.export import ExportedProgram

from etbackend._ir import meta, programs, state


def mark_shared_state(methods: dict[str, ExportedProgram]) -> None:
    """Mark the buffers that one method changes and another uses, so that no delegate takes them."""
    used = {
        method: {entry.name: entry for entry in programs.stored(program).values() if entry.is_used}
        for method, program in methods.items()
    }
    shared = state.shared_state(used, {name: programs.updates(p) for name, p in methods.items()})
    for entries in used.values():
        for name in entries.keys() & shared.keys():
            entries[name].node.meta[meta.SHARED_STATE] = True
