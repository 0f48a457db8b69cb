"""Joins the state of methods that were exported or quantized one by one."""

from collections.abc import Hashable, Mapping

from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._ir import meta, mutation, programs, sources, tensors
from etbackend.errors import EtBackendError


def note_constants(quantized: fx.GraphModule, original: ExportedProgram) -> None:
    """Record what a method only reads, since quantizing takes the values of that as final."""
    changed = mutation.written(original.graph)
    read = (e for e in _entries(original) if e.node not in changed and e.is_used and not e.mutated)
    constants = {sources.source_of(entry.tensor): entry.name for entry in read}
    quantized.meta[meta.BUILT_IN] = constants


def share_state(methods: Mapping[str, ExportedProgram], models: Mapping[str, object]) -> None:
    """Give the ATen programs one tensor for each of the model's that one of them changes."""
    state: dict[Hashable, tuple[str, Tensor]] = {}
    for method, program in methods.items():
        changed = mutation.written(program.graph)
        for entry in _entries(program):
            if entry.node in changed or entry.mutated:
                state.setdefault(sources.source_of(entry.tensor), (method, entry.tensor))
    for method, program in methods.items():
        for source, name in _built_in(models[method]).items():
            if source in state:
                raise EtBackendError(
                    f"{state[source][0]!r} changes {name!r}, but {method!r} only reads it, and so "
                    f"was quantized with its value as a constant. Give lower() {method!r} "
                    "unquantized, or pass it that tensor as an input."
                )
        for entry in _entries(program):
            _, shared = state.get(sources.source_of(entry.tensor), (method, entry.tensor))
            if tensors.identity(shared) != tensors.identity(entry.tensor):
                programs.replace_tensor(program, entry, shared)


def _entries(program: ExportedProgram) -> list[programs.Stored]:
    return [each for each in programs.stored(program).values() if tensors.has_memory(each.tensor)]


def _built_in(model: object) -> Mapping[Hashable, str]:
    module = model.graph_module if isinstance(model, ExportedProgram) else model
    return module.meta.get(meta.BUILT_IN, {}) if isinstance(module, fx.GraphModule) else {}
