"""What a traced call does to the model: which of it is state, and which the program will lose."""

import pickle
import random
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from etbackend import _compat
from etbackend._compat import pytree
from etbackend._ir import tensors
from etbackend._ir.attributes import Attribute, Path, attributes
from etbackend.errors import EtBackendError
from etbackend.lowering.stand_ins import StandIns, State, connect

_VALUES = (int, float, complex, str, bytes)


@dataclass(frozen=True)
class Effects:
    rebound: set[Hashable] = field(default_factory=set)
    """The places that got another tensor, and are not yet known as state."""
    misfits: dict[Hashable, str] = field(default_factory=dict)
    """State that got another type."""
    lost: list[str] = field(default_factory=list)
    """Changes that cannot be state, in words."""


def trace(
    model: nn.Module, stand_ins: StandIns, state: State, effects: Effects, call: Callable[[], Any]
) -> Any:
    """Make the call, note what it changes, and turn the rebinding of state into a mutation."""
    connect(model, stand_ins)
    before = attributes(model)
    memory = {
        p: _compat.storage_id(a.value) for p, a in before.items() if tensors.has_memory(a.value)
    }
    writes, generators = {}, _random_state()
    try:
        result = call()
    finally:  # State that is not yet known may be what made the call fail.
        after = attributes(model)
        for path, storage in memory.items():
            old, place = before[path].value, before[path].place
            new = after[path].value if path in after else None
            if _compat.storage_id(old) != storage:
                raise EtBackendError(
                    f"Export cannot see an assignment to {before[path].name}.data. Use copy_()."
                )
            if new is old or place not in stand_ins.originals:
                continue
            if isinstance(stand_ins.originals[place].value, nn.Parameter):
                continue
            if place in stand_ins.buffers and place in state:
                writes[place] = old, new
            else:
                effects.rebound.add(place)
        effects.lost.extend(python_changes(before, after).values())
        if _random_state() != generators:
            effects.lost.append("draws a random number in Python")
    return _write_back(writes, result, effects) if writes else result


def python_changes(
    before: Mapping[Path, Attribute], after: Mapping[Path, Attribute]
) -> dict[Path, str]:
    """Return the changes that cannot be state, each in words."""
    changes = {}
    for path, found in {**before, **after}.items():
        old, new = (side[path].value if path in side else None for side in (before, after))
        if isinstance(new, weakref.ref):  # An RNN renews its own.
            continue
        if isinstance(old, nn.Parameter) and new is not old:
            changes[path] = f"replaces the parameter {found.name!r}"
        elif tensors.has_memory(old):
            continue
        elif isinstance(new, Tensor) and new is not old:
            changes[path] = f"stores a tensor in {found.name!r}, which held none"
        elif (path in before) != (path in after):
            changes[path] = f"{'sets' if path in after else 'removes'} {found.name!r}"
        elif new is not old and not (type(new) is type(old) in _VALUES and new == old):
            is_number = isinstance(old, int | float)
            changes[path] = f"changes {found.name!r}, a Python {'number' if is_number else 'value'}"
    return changes


def _random_state() -> object:
    """Return something that differs after a draw from Python's or NumPy's global generator."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _write_back(
    writes: Mapping[Hashable, tuple[Tensor, Any]], result: Any, effects: Effects
) -> Any:
    """Copy each new value into the old one, after copying whatever still aliases an old one."""
    stale = {_compat.storage_id(old) for old, _ in writes.values()}

    def detached(value: Tensor) -> Tensor:
        return value.clone() if _compat.storage_id(value) in stale else value

    result = pytree.tree_map_only(Tensor, detached, result)
    copies = []
    for place, (old, new) in writes.items():
        if tensors.kind(old) == tensors.kind(new):
            copies.append((old, detached(new)))
        else:
            effects.misfits[place] = f"from {tensors.kind(old)} to {tensors.kind(new)}"
    for old, new in copies:
        old.copy_(new)
    return result
