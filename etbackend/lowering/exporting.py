"""Exports a model's methods, keeping the state that `torch.export` would lose or damage.

`torch.export` runs plain tensors for real: it bakes in what it reads from them, changes them when
the model does, and forgets a rebinding. So each method is exported with copies in their place. If
one of those turns out to be state, the export is repeated with a buffer in its place.
"""

import functools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram, ShapesCollection

from etbackend import _compat, _text
from etbackend._compat import pytree
from etbackend._ir import programs, tensors
from etbackend._ir.attributes import attributes, restoring
from etbackend.errors import EtBackendError, EtBackendWarning, summary
from etbackend.lowering.stand_ins import StandIns, State, choose, connect, install, is_stray


@dataclass(frozen=True)
class Request:
    """One method to export."""

    model: nn.Module
    method: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] | None
    dynamic_shapes: Any


@dataclass(frozen=True)
class _Changes:
    """What the traced call did to the model's attributes."""

    rebound: list[str] = field(default_factory=list)  # And not yet known as state.
    misfits: dict[str, str] = field(default_factory=dict)  # State that got another type.
    doubts: list[str] = field(default_factory=list)  # What cannot be state.


@dataclass(frozen=True)
class _Attempt:
    program: ExportedProgram
    stand_ins: StandIns
    changes: _Changes


def export(requests: Mapping[str, Request]) -> dict[str, ExportedProgram]:
    state: State = {}
    while True:
        known = len(state)
        try:
            attempts = {name: _attempt(request, state) for name, request in requests.items()}
        except EtBackendError:
            if len(state) == known:
                raise
        if len(state) == known:
            break
    read = {key for attempt in attempts.values() for key in _state_read(attempt)}
    return {name: _finish(attempts[name], requests[name].method, read) for name in requests}


def _attempt(request: Request, state: State) -> _Attempt:
    """Export one method. Whether or not that succeeds, add what turns out to be state."""
    model, method = request.model, request.method
    stand_ins, changes = choose(model, state), _Changes()
    try:
        with restoring(model), torch.no_grad():
            install(model, stand_ins)
            call = model if method == "forward" else getattr(model, method)
            _intercept(model, call, functools.partial(_trace, model, stand_ins, state, changes))
            return _Attempt(torch.export.export(model, **_examples(request)), stand_ins, changes)
    except EtBackendError:
        raise
    except Exception as error:
        raise EtBackendError(
            f"torch.export cannot trace {type(model).__name__}.{method} ({summary(error)}). "
            "Check the example inputs."
        ) from error
    finally:
        for found in stand_ins.originals.values():
            copy = stand_ins.copies.get(id(found.value))
            if found.name in changes.rebound:  # A copy each, since two may start as one tensor.
                state[found.place] = found.value.detach().clone()
            elif copy is not None and _compat.version(copy):
                state.setdefault(id(found.value), found.value.detach())


def _intercept(model: nn.Module, call: Callable[..., Any], trace: Callable[..., Any]) -> None:
    """Have export's call of the model go through `trace`, and on to `call` as a user's would."""
    own = _compat.call_attributes(model)

    @functools.wraps(model.forward if call is model else call)
    def enter(*args: Any, **kwargs: Any) -> Any:
        with restoring(model):
            del model.forward
            vars(model).update(own)
            return trace(functools.partial(call, *args, **kwargs))

    vars(model).update({key: type(value)() for key, value in own.items() if key != "forward"})
    model.forward = enter


def _trace(
    model: nn.Module, stand_ins: StandIns, state: State, changes: _Changes, call: Callable[[], Any]
) -> Any:
    """Make the call, note what it changes, and turn the rebinding of state into a mutation."""
    connect(model, stand_ins)
    before = attributes(model)
    memory = {n: _compat.storage_id(a.value) for n, a in before.items() if torch.is_tensor(a.value)}
    writes = {}
    try:
        result = call()
    finally:  # State that is not yet known may be what made the call fail.
        after = {name: found.value for name, found in attributes(model).items()}
        for name, found in before.items():
            old, new = found.value, after.get(name)
            if name in memory and _compat.storage_id(old) != memory[name]:
                raise EtBackendError(
                    f"Export cannot see an assignment to {name}.data. Use copy_()."
                )
            if new is not old and is_stray(old):
                if name in stand_ins.buffers and found.place in state:
                    writes[name] = old, new
                else:
                    changes.rebound.append(name)
            elif isinstance(old, int | float) and isinstance(new, int | float) and new != old:
                changes.doubts.append(f"changes {name!r}, a Python number")
        lazy = (name for name, new in after.items() if name not in memory and is_stray(new))
        changes.doubts.extend(f"stores a tensor in {name!r}, which held none" for name in lazy)
    return _write_back(writes, result, changes) if writes else result


def _write_back(writes: Mapping[str, tuple[Tensor, Any]], result: Any, changes: _Changes) -> Any:
    """Copy each new value into the old one, after copying whatever still aliases an old one."""
    stale = {_compat.storage_id(old) for old, _ in writes.values()}

    def detached(value: Tensor) -> Tensor:
        return value.clone() if _compat.storage_id(value) in stale else value

    result = pytree.tree_map_only(Tensor, detached, result)
    copies = []
    for name, (old, new) in writes.items():
        if _kind(old) == _kind(new):
            copies.append((old, detached(new)))
        else:
            changes.misfits[name] = f"from {_kind(old)} to {_kind(new)}"
    for old, new in copies:
        old.copy_(new)
    return result


def _state_inputs(attempt: _Attempt) -> Iterator[tuple[str, fx.Node, int]]:
    """Yield each name of state, with its placeholder and the id of its initial value."""
    nodes = {spec.target: node for node, spec in programs.inputs(attempt.program).items()}
    for name, buffer in attempt.stand_ins.buffers.items():
        yield name, nodes[buffer], id(attempt.stand_ins.values[buffer])


def _state_read(attempt: _Attempt) -> Iterator[int]:
    for _, node, key in _state_inputs(attempt):
        if not all(_only_overwrites(user, node) for user in node.users):
            yield key


def _finish(attempt: _Attempt, method: str, read: set[int]) -> ExportedProgram:
    """Drop the state that no method reads, and give every tensor the user's name for it."""
    program, stand_ins, changes = attempt.program, attempt.stand_ins, attempt.changes
    if changes.doubts:
        warnings.warn(
            f"{method}() {'; '.join(changes.doubts[:3])}. The exported program treats every call "
            "as the first. If that is state, start it as a tensor of its final shape.",
            EtBackendWarning,
            stacklevel=2,
        )
    names: dict[str, str] = {}
    for name, node, key in _state_inputs(attempt):
        names.setdefault(stand_ins.buffers[name], name)
        if key not in read:
            for write in list(node.users):
                program.graph.erase_node(write)
        elif name in changes.misfits:
            raise EtBackendError(
                f"{method}() rebinds {name!r} {changes.misfits[name]}, but state has a fixed "
                "shape and dtype. Allocate it at its largest size, and write into part of it."
            )
    plain = [a for a in reversed(stand_ins.originals.values()) if a.name not in stand_ins.buffers]
    originals = {id(stand_ins.copies.get(id(found.value))): found for found in plain}
    for target, value in program.constants.items():
        if found := originals.get(id(value)):
            names[target], program.constants[target] = found.name, found.value.detach()
    # The program's graph module cannot have a submodule called `meta`.
    programs.rename(program, {old: re.sub(r"^meta\.", "meta_.", n) for old, n in names.items()})
    program.graph_module.recompile()
    return program


def _examples(request: Request) -> dict[str, Any]:
    """Export takes a tensor that is given twice for one input, and keeps an example's strides."""
    args, kwargs, shapes = request.args, dict(request.kwargs or {}), request.dynamic_shapes
    if isinstance(shapes, ShapesCollection):  # It goes by the identity of the examples.
        shapes = shapes.dynamic_shapes(request.model, args, kwargs)
    seen: set[int] = set()

    def separate(tensor: Tensor) -> Tensor:
        dense = tensor if tensors.is_dense(tensor) else tensor.contiguous()
        repeated = _compat.storage_id(dense) in seen
        seen.add(_compat.storage_id(tensor))
        return dense.clone() if repeated else dense

    args, kwargs = pytree.tree_map_only(Tensor, separate, (args, kwargs))
    return {"args": args, "kwargs": kwargs, "dynamic_shapes": shapes}


def _kind(value: object) -> str:
    return _text.signature(value.dtype, value.shape) if isinstance(value, Tensor) else repr(value)


def _only_overwrites(user: fx.Node, node: fx.Node) -> bool:
    is_copy = user.target is torch.ops.aten.copy_.default
    return is_copy and user.args[1] is not node and not user.users
