"""Exports a model's methods, keeping the state that `torch.export` would lose or damage.

`torch.export` runs plain tensors for real: it bakes in what it reads from them, changes them when
the model does, and forgets a rebinding. So each method is exported from a mirror of the model that
holds copies. If one of those turns out to be state, the export is repeated with a buffer in its
place.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from etbackend import _compat, _programs, _text
from etbackend._compat import pytree
from etbackend.errors import EtBackendError, EtBackendWarning, summary
from etbackend.lowering.mirror import Slot, mirror, slots


@dataclass(frozen=True)
class Request:
    """One method to export."""

    model: nn.Module
    method: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] | None
    dynamic_shapes: Any


def export(requests: Mapping[str, Request]) -> dict[str, ExportedProgram]:
    session = _Session()
    while True:
        known = len(session.state)
        attempts, programs = {}, {}
        try:
            for name, request in requests.items():
                attempts[name] = _Attempt(session, request)
                programs[name] = attempts[name].run()
        except EtBackendError:
            if len(session.state) == known:
                raise
        if len(session.state) == known:
            break
    read = set().union(*(attempts[name].read(program) for name, program in programs.items()))
    return {name: attempts[name].finish(program, read) for name, program in programs.items()}


class _Session:
    """What the attempts at all methods have learnt. Keys are places in the caller's model."""

    def __init__(self) -> None:
        self.copies: dict[int, Tensor] = {}  # By the id of the caller's tensor.
        self.state: dict[object, Tensor] = {}  # By that id if mutated, by its slot if rebound.


class _Attempt:
    def __init__(self, session: _Session, request: Request) -> None:
        self.session, self.request = session, request
        self.originals = {slot.name: slot for slot in slots(request.model)}
        self.root = mirror(request.model, self._copy)
        if request.method != "forward":
            self.root.forward = getattr(self.root, request.method)
        self.slots = [slot for slot in slots(self.root) if slot.name in self.originals]
        self.buffers: dict[str, str] = {}  # For each slot of state, the buffer that stands in.
        self.misfits: dict[str, str] = {}
        self.found: list[Slot] = []  # Rebound, and not yet known as state.
        for index, slot in enumerate(self.slots):
            self._stand_in(index, slot)
        self.root.register_forward_pre_hook(self._enter, prepend=True)
        self.root.register_forward_hook(self._leave)

    def _copy(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.session.copies:
            self.session.copies[id(tensor)] = tensor.detach().clone()
        return self.session.copies[id(tensor)]

    def _place(self, slot: Slot) -> tuple[int, Any]:
        return id(self.originals[slot.name].holder), slot.key

    def _stand_in(self, index: int, slot: Slot) -> None:
        state, original = self.session.state, self.originals[slot.name].get()
        tensor = state.get(self._place(slot), state.get(id(original)))
        if tensor is None:
            return
        if isinstance(slot.holder, tuple):
            raise EtBackendError(f"{slot.name!r} is state inside a tuple. Keep it in a list.")
        if slot.is_buffer:  # Export mishandles a rebound buffer whose old value is still in use.
            path, _, key = slot.name.rpartition(".")
            module = self.root.get_submodule(path)
            delattr(module, key)
            self.slots[index] = slot = Slot(slot.name, vars(module), key)
        slot.set(None)
        same = (name for name in self.buffers.values() if self.root.get_buffer(name) is tensor)
        self.buffers[slot.name] = name = next(same, f"etbackend_state_{index}")
        self.root.register_buffer(name, tensor, persistent=False)

    def _enter(self, module: nn.Module, args: object) -> None:
        for slot in self.slots:
            if slot.name in self.buffers:
                slot.set(module.get_buffer(self.buffers[slot.name]))
        self.before = [(slot, slot.get()) for slot in self.slots]

    def _leave(self, module: nn.Module, args: object, result: Any) -> Any:
        rebound = []
        for slot, old in self.before:
            new = slot.get()
            if new is old:
                continue
            if isinstance(old, Tensor) and self._place(slot) in self.session.state:
                rebound.append((slot, old, new))
            elif isinstance(old, Tensor) and not isinstance(old, nn.Parameter):
                self.found.append(slot)
                slot.set(old)
            elif isinstance(old, int | float) and new != old:
                warnings.warn(
                    f"forward() changes {slot.name!r}, a Python number, and the exported program "
                    f"keeps it at {old!r}. If it is state, make it a tensor.",
                    EtBackendWarning,
                    stacklevel=2,
                )
        result = self._write_back(rebound, result) if rebound else result
        for slot in self.slots:
            if slot.name in self.buffers:
                slot.set(None)
        return result

    def _write_back(self, rebound: list[tuple[Slot, Tensor, Any]], result: Any) -> Any:
        """Turn rebinding into mutation, first copying whatever still aliases an old value."""
        stale = {_compat.storage_id(old) for _, old, _ in rebound}

        def detached(value: Tensor) -> Tensor:
            return value.clone() if _compat.storage_id(value) in stale else value

        result = pytree.tree_map_only(Tensor, detached, result)
        writes = []
        for slot, old, new in rebound:
            kinds = [_kind(value) for value in (old, new)]
            if kinds[0] == kinds[1]:
                writes.append((old, detached(new)))
            else:
                self.misfits[slot.name] = f"from {kinds[0]} to {kinds[1]}"
        for old, new in writes:
            old.copy_(new)
        return result

    def run(self) -> ExportedProgram:
        request, copies = self.request, self.session.copies
        versions = {key: _compat.version(copy) for key, copy in copies.items()}
        try:
            with torch.no_grad():
                return torch.export.export(
                    self.root,
                    request.args,
                    dict(request.kwargs or {}),
                    dynamic_shapes=request.dynamic_shapes,
                )
        except Exception as error:
            raise EtBackendError(
                f"torch.export cannot trace {type(request.model).__name__}.{request.method} "
                f"({summary(error)}). Check the example inputs; the cause above has the details."
            ) from error
        finally:
            for slot in self.found:  # A copy each, since two slots may start as one tensor.
                start = self.originals[slot.name].get().detach().clone()
                self.session.state[self._place(slot)] = start
            for slot in self.originals.values():
                key = id(tensor := slot.get())
                if key in versions and _compat.version(copies[key]) != versions[key]:
                    self.session.state.setdefault(key, tensor.detach())

    def _placeholders(self, program: ExportedProgram) -> dict[str, torch.fx.Node]:
        nodes = {spec.target: node for node, spec in _programs.inputs(program).items()}
        return {name: nodes[buffer] for name, buffer in self.buffers.items()}

    def read(self, program: ExportedProgram) -> set[int]:
        """Return the ids of the state whose old value this method uses."""
        return {
            id(self.root.get_buffer(self.buffers[name]))
            for name, node in self._placeholders(program).items()
            if not all(_only_overwrites(user, node) for user in node.users)
        }

    def finish(self, program: ExportedProgram, read: set[int]) -> ExportedProgram:
        """Drop the state that no method reads, and give every tensor the user's name for it."""
        names: dict[str, str] = {}
        for name, node in self._placeholders(program).items():
            names.setdefault(self.buffers[name], name)
            if id(self.root.get_buffer(self.buffers[name])) not in read:
                for write in list(node.users):
                    program.graph.erase_node(write)
            elif name in self.misfits:
                raise EtBackendError(
                    f"forward() rebinds {name!r} {self.misfits[name]}, but state has a fixed shape "
                    "and dtype. Allocate it at its largest size, and write into part of it."
                )
        copied = {}
        for slot in reversed(self.originals.values()):
            if (copy := self.session.copies.get(id(slot.get()))) is not None:
                copied[id(copy)] = slot
        for spec in program.graph_signature.input_specs:
            target = str(spec.target)
            if spec.kind == InputKind.CONSTANT_TENSOR and id(program.constants[target]) in copied:
                slot = copied[id(program.constants[target])]
                names[target] = slot.name
                if slot.get().stride() == program.constants[target].stride():
                    program.constants[target] = slot.get().detach()
        _programs.rename(program, names)
        program.graph_module.recompile()
        return program


def _kind(value: object) -> str:
    return _text.signature(value.dtype, value.shape) if isinstance(value, Tensor) else repr(value)


def _only_overwrites(user: torch.fx.Node, node: torch.fx.Node) -> bool:
    is_copy = user.target is torch.ops.aten.copy_.default
    return is_copy and user.args[1] is not node and not user.users
