"""Exports a model's methods, keeping the state that `torch.export` would lose or damage.

`torch.export` runs plain tensors for real: it bakes in what it reads from them, changes them when
the model does, and forgets a rebinding. So each method is exported with copies in their place. If
one of those turns out to be state, the export is repeated with a buffer in its place.
"""

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram, ShapesCollection
from torch.export.graph_signature import InputKind

from etbackend import _compat, _programs, _text
from etbackend._compat import pytree
from etbackend.errors import EtBackendError, EtBackendWarning, summary
from etbackend.lowering.holdings import Held, holdings, place_of, restoring, substitute


@dataclass(frozen=True)
class Request:
    """One method to export."""

    model: nn.Module
    method: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] | None
    dynamic_shapes: Any


State = dict[object, Tensor]
"""The initial values found so far: by the tensor's id if it is mutated, by its place if rebound."""


def export(requests: Mapping[str, Request]) -> dict[str, ExportedProgram]:
    state: State = {}
    while True:
        known, attempts, programs = len(state), {}, {}
        try:
            for name, request in requests.items():
                attempts[name] = _Attempt(request, state)
                programs[name] = attempts[name].run()
        except EtBackendError:
            if len(state) == known:
                raise
        if len(state) == known:
            break
    read = set().union(*(attempts[name].read(program) for name, program in programs.items()))
    return {name: attempts[name].finish(program, read) for name, program in programs.items()}


@dataclass
class _Attempt:
    request: Request
    state: State
    copies: dict[int, Tensor] = field(default_factory=dict)  # By the id of the caller's tensor.
    buffers: dict[str, str] = field(default_factory=dict)  # For each name of state, its stand-in.
    values: dict[str, Tensor] = field(default_factory=dict)  # Of the stand-ins.
    aliases: dict[str, str] = field(default_factory=dict)  # Other names of the model's buffers.
    rebound: list[str] = field(default_factory=list)  # And not yet known as state.
    misfits: dict[str, str] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)

    def run(self) -> ExportedProgram:
        model, method = self.request.model, self.request.method
        self.held = holdings(model)
        try:
            with restoring(model), torch.no_grad():
                self._stand_in(model)
                self._intercept(model, model if method == "forward" else getattr(model, method))
                return torch.export.export(model, **_examples(self.request))
        except EtBackendError:
            raise
        except Exception as error:
            raise EtBackendError(
                f"torch.export cannot trace {type(model).__name__}.{method} ({summary(error)}). "
                "Check the example inputs; the cause above has the details."
            ) from error
        finally:
            for held in self.held.values():
                if held.name in self.rebound:  # A copy each, since two may start as one tensor.
                    self.state[held.place] = held.value.detach().clone()
                elif id(held.value) in self.copies and _compat.version(self.copies[id(held.value)]):
                    self.state.setdefault(id(held.value), held.value.detach())

    def _stand_in(self, model: nn.Module) -> None:
        """Put buffers in the place of the known state, and copies in that of other strays."""
        for name, held in self.held.items():
            tensor = self.state.get(held.place, self.state.get(id(held.value)))
            if tensor is not None:
                same = (buffer for buffer, value in self.values.items() if value is tensor)
                self.buffers[name] = next(same, f"etbackend_state_{len(self.values)}")
                self.values[self.buffers[name]] = tensor
        places, registered = {self.held[name].place for name in self.buffers}, set()
        for module in model.modules():
            for key in list(_compat.own_buffers(module)):
                registered.add(place := place_of(module, key))
                if place in places:  # Export mishandles a rebound buffer that is still in use.
                    vars(module)[key] = _compat.own_buffers(module).pop(key)
        others = [held for held in self.held.values() if held.name not in self.buffers]
        names = {id(held.value): held.name for held in others if held.place in registered}
        for held in others:
            if held.place not in registered and id(held.value) in names:
                self.aliases[held.name] = names[id(held.value)]

        def copy(held: Held) -> Any:
            tensor = held.value
            if held.name in self.buffers or held.name in self.aliases:
                return torch.empty(0)  # Until the call, when the buffer can be traced.
            if not _is_stray(tensor) or held.place in registered:
                return tensor
            if id(tensor) not in self.copies:
                self.copies[id(tensor)] = tensor.detach().clone()
            return self.copies[id(tensor)]

        substitute(model, copy)
        for buffer, tensor in self.values.items():
            model.register_buffer(buffer, tensor, persistent=False)

    def _intercept(self, model: nn.Module, call: Callable[..., Any]) -> None:
        """Have export's call of the model come here, and go on to `call` as a user would."""
        own = _compat.call_attributes(model)

        @functools.wraps(model.forward if call is model else call)
        def enter(*args: Any, **kwargs: Any) -> Any:
            with restoring(model):
                del model.forward
                vars(model).update(own)
                return self._trace(model, functools.partial(call, *args, **kwargs))

        vars(model).update({key: type(value)() for key, value in own.items() if key != "forward"})
        model.forward = enter

    def _trace(self, model: nn.Module, call: Callable[[], Any]) -> Any:
        stand_ins = {name: model.get_buffer(buffer) for name, buffer in self.buffers.items()}
        traced = holdings(model) if self.aliases else {}
        stand_ins.update({alias: traced[name].value for alias, name in self.aliases.items()})
        substitute(model, lambda held: stand_ins.get(held.name, held.value))
        before = holdings(model)
        memory = {
            n: _compat.storage_id(h.value) for n, h in before.items() if torch.is_tensor(h.value)
        }
        try:
            result = call()
        finally:  # State that is not yet known may be what made the call fail.
            writes = self._changes(before, memory, holdings(model))
        return self._write_back(writes, result) if writes else result

    def _changes(
        self, before: Mapping[str, Held], memory: Mapping[str, int], now: Mapping[str, Held]
    ) -> dict[str, tuple[Tensor, Any]]:
        """Note what a call did to the model, and return the old and new value of rebound state."""
        after, writes = {name: held.value for name, held in now.items()}, {}
        for name, held in before.items():
            old, new = held.value, after.get(name)
            if name in memory and _compat.storage_id(old) != memory[name]:
                raise EtBackendError(
                    f"Export cannot see an assignment to {name}.data. Use copy_()."
                )
            if new is not old and _is_stray(old):
                if name in self.buffers and held.place in self.state:
                    writes[name] = old, new
                else:
                    self.rebound.append(name)
            elif isinstance(old, int | float) and isinstance(new, int | float) and new != old:
                self.doubts.append(f"changes {name!r}, a Python number")
        lazy = (name for name, new in after.items() if name not in memory and _is_stray(new))
        self.doubts += [f"stores a tensor in {name!r}, which held none" for name in lazy]
        return writes

    def _write_back(self, writes: Mapping[str, tuple[Tensor, Any]], result: Any) -> Any:
        """Turn rebinding into mutation, first copying whatever still aliases an old value."""
        stale = {_compat.storage_id(old) for old, _ in writes.values()}

        def detached(value: Tensor) -> Tensor:
            return value.clone() if _compat.storage_id(value) in stale else value

        result = pytree.tree_map_only(Tensor, detached, result)
        copies = []
        for name, (old, new) in writes.items():
            if _kind(old) == _kind(new):
                copies.append((old, detached(new)))
            else:
                self.misfits[name] = f"from {_kind(old)} to {_kind(new)}"
        for old, new in copies:
            old.copy_(new)
        return result

    def _placeholders(self, program: ExportedProgram) -> dict[str, fx.Node]:
        nodes = {spec.target: node for node, spec in _programs.inputs(program).items()}
        return {name: nodes[buffer] for name, buffer in self.buffers.items()}

    def read(self, program: ExportedProgram) -> set[int]:
        """Return the ids of the state whose old value this method uses."""
        return {
            id(self.values[self.buffers[name]])
            for name, node in self._placeholders(program).items()
            if not all(_only_overwrites(user, node) for user in node.users)
        }

    def finish(self, program: ExportedProgram, read: set[int]) -> ExportedProgram:
        """Drop the state that no method reads, and give every tensor the user's name for it."""
        method, names = self.request.method, dict[str, str]()
        if self.doubts:
            warnings.warn(
                f"{method}() {'; '.join(self.doubts[:3])}. The exported program treats every call "
                "as the first. If that is state, start it as a tensor of its final shape.",
                EtBackendWarning,
                stacklevel=2,
            )
        for name, node in self._placeholders(program).items():
            names.setdefault(self.buffers[name], name)
            if id(self.values[self.buffers[name]]) not in read:
                for write in list(node.users):
                    program.graph.erase_node(write)
            elif name in self.misfits:
                raise EtBackendError(
                    f"{method}() rebinds {name!r} {self.misfits[name]}, but state has a fixed "
                    "shape and dtype. Allocate it at its largest size, and write into part of it."
                )
        constants = (h for h in reversed(self.held.values()) if h.name not in self.buffers)
        originals = {id(self.copies.get(id(held.value))): held for held in constants}
        for spec in program.graph_signature.input_specs:
            target = str(spec.target)
            if (
                spec.kind == InputKind.CONSTANT_TENSOR
                and id(program.constants[target]) in originals
            ):
                held = originals[id(program.constants[target])]
                names[target], program.constants[target] = held.name, held.value.detach()
        _programs.rename(program, names)
        program.graph_module.recompile()
        return program


def _examples(request: Request) -> dict[str, Any]:
    """Export takes a tensor that is given twice for one input, and keeps an example's strides."""
    args, kwargs, shapes = request.args, dict(request.kwargs or {}), request.dynamic_shapes
    if isinstance(shapes, ShapesCollection):  # It goes by the identity of the examples.
        shapes = shapes.dynamic_shapes(request.model, args, kwargs)
    seen: set[int] = set()

    def separate(tensor: Tensor) -> Tensor:
        dense = tensor if _programs.is_dense(tensor) else tensor.contiguous()
        repeated = _compat.storage_id(dense) in seen
        seen.add(_compat.storage_id(tensor))
        return dense.clone() if repeated else dense

    args, kwargs = pytree.tree_map_only(Tensor, separate, (args, kwargs))
    return {"args": args, "kwargs": kwargs, "dynamic_shapes": shapes}


def _is_stray(value: object) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)


def _kind(value: object) -> str:
    return _text.signature(value.dtype, value.shape) if isinstance(value, Tensor) else repr(value)


def _only_overwrites(user: fx.Node, node: fx.Node) -> bool:
    is_copy = user.target is torch.ops.aten.copy_.default
    return is_copy and user.args[1] is not node and not user.users
