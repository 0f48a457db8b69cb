from torch.export import ExportedProgram

from etbackend._ir import programs, tensors


def unify_names(methods: dict[str, ExportedProgram]) -> None:
    """Give one tensor one name in every method, and different tensors different names.

    ExecuTorch matches the state of different methods by name alone.
    """
    if len(methods) == 1:
        return
    chosen: dict[object, str] = {}
    used: set[str] = set()
    for method, program in methods.items():
        names: dict[str, str] = {}
        claimed: set[object] = set()
        entries = [e for e in programs.stored(program).values() if e.node.op == "placeholder"]
        entries = [entry for entry in entries if tensors.has_memory(entry.tensor)]
        for entry in sorted(entries, key=lambda entry: not entry.node.users):
            key: object = tensors.identity(entry.tensor)
            if key in claimed:  # A second name for it within one method stays a second name.
                key = (key, entry.name)
            claimed.add(key)
            if key not in chosen:
                name = entry.name
                while name in used:
                    name = f"{method}.{name}"
                used.add(chosen.setdefault(key, name))
            names[entry.name] = chosen[key]
        programs.rename(program, names)
