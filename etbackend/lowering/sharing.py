"""Joins the state of methods that were exported or quantized one by one."""

from collections.abc import Hashable, Iterable, Mapping

from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._ir import meta, mutation, programs, sources, tensors
from etbackend.errors import EtBackendError


def note_constants(
    quantized: fx.GraphModule, original: ExportedProgram, beside: Iterable[ExportedProgram] = ()
) -> None:
    """Record what a method only reads, since quantizing takes the values of that as final.

    Args:
        beside: The methods that were quantized with it.
    """
    state = {sources.source_of(e.tensor) for each in (original, *beside) for e in _changed(each)}
    read = {sources.source_of(e.tensor): e.name for e in _entries(original) if e.is_used}
    quantized.meta[meta.BUILT_IN] = {key: name for key, name in read.items() if key not in state}


def share_state(methods: Mapping[str, ExportedProgram], models: Mapping[str, object]) -> None:
    """Give the ATen programs one tensor for each of the model's that one of them changes."""
    state: dict[Hashable, tuple[str, Tensor]] = {}
    for method, program in methods.items():
        for entry in _changed(program):
            state.setdefault(sources.source_of(entry.tensor), (method, entry.tensor))
    for method, program in methods.items():
        for source, name in _built_in(models[method]).items():
            if source in state:
                raise EtBackendError(
                    f"{state[source][0]!r} changes {name!r}, but {method!r} only reads it, and so "
                    f"was quantized with its value as a constant. Give quantize() a dict of "
                    "both methods."
                )
        for entry in _entries(program):
            _, shared = state.get(sources.source_of(entry.tensor), (method, entry.tensor))
            if tensors.identity(shared) != tensors.identity(entry.tensor):
                programs.replace_tensor(program, entry, shared)


def _changed(program: ExportedProgram) -> list[programs.Stored]:
    written = mutation.written(program.graph)
    return [entry for entry in _entries(program) if entry.node in written or entry.mutated]


def _entries(program: ExportedProgram) -> list[programs.Stored]:
    return [each for each in programs.stored(program).values() if tensors.has_memory(each.tensor)]


def _built_in(model: object) -> Mapping[Hashable, str]:
    module = model.graph_module if isinstance(model, ExportedProgram) else model
    return module.meta.get(meta.BUILT_IN, {}) if isinstance(module, fx.GraphModule) else {}
