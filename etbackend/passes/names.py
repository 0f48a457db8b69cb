"""The passes that rename stored tensors."""

import re
from collections.abc import Sequence

from torch.export import ExportedProgram

from etbackend._ir import graphs, programs, quantization, tensors
from etbackend.passes.runner import Method

_PART = re.compile(r"(.*\.|)parametrizations\.(\w+)\.original\d+")
_SUFFIXES = {"input": "", "scale": "_scale", "zero_point": "_zero_point"}


def avoid_reserved_names(program: ExportedProgram) -> None:
    """Rename the tensors under an attribute such as `meta` or `graph`, which `to_edge` fails on."""
    names = [e.name for node, e in programs.stored(program).items() if node.op == "placeholder"]
    clashing = {name: name for name in names if programs.is_reserved(name)}
    programs.rename(program, programs.usable_names(program, clashing))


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


def unify_names(methods: Sequence[Method]) -> None:
    """Give one tensor one name in every method, and different tensors different names.

    ExecuTorch matches the state of different methods by name alone.
    """
    if len(methods) == 1:
        return
    chosen: dict[object, str] = {}
    used: set[str] = set()
    for method in methods:
        names: dict[str, str] = {}
        claimed: set[object] = set()
        held = programs.stored(method.program).values()
        entries = [e for e in held if e.node.op == "placeholder" and tensors.has_memory(e.tensor)]
        for entry in sorted(entries, key=lambda entry: not entry.node.users):
            key: object = tensors.identity(entry.tensor)
            if key in claimed:  # A second name for it within one method stays a second name.
                key = (key, entry.name)
            claimed.add(key)
            if key not in chosen:
                name = entry.name
                while name in used:
                    name = f"{method.name}.{name}"
                used.add(chosen.setdefault(key, name))
            names[entry.name] = chosen[key]
        programs.rename(method.program, names)


def name_quantized_weights(program: ExportedProgram) -> None:
    """Name the parts of a weight from `quantize_` after it. `to_edge` only numbers them."""
    stored, names = programs.stored(program), {}
    for node in filter(quantization.is_intx, graphs.operators(program.graph_module)):
        for role, given in quantization.arguments(node).items():
            entry = stored.get(given) if role in _SUFFIXES else None
            if entry and entry.node.op == "placeholder" and (part := _PART.fullmatch(entry.name)):
                names[entry.name] = part[1] + part[2] + _SUFFIXES[role]
    programs.rename(program, programs.usable_names(program, names))
