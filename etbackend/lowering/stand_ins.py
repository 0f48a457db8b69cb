"""The tensors that stand in for a model's own while it is exported."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from etbackend import _compat
from etbackend._ir.attributes import Attribute, attributes, place_of, substitute

State = dict[object, Tensor]
"""The initial values found so far: by the tensor's id if it is mutated, by its place if rebound."""


@dataclass(frozen=True)
class StandIns:
    originals: dict[str, Attribute]
    buffers: Mapping[str, str]
    """For each name of known state, the buffer that replaces it."""
    values: Mapping[str, Tensor]
    """The initial value of each of those buffers."""
    aliases: Mapping[str, str]
    """For each further name of a buffer of the model's, its registered name."""
    copies: Mapping[int, Tensor]
    """Of the other plain tensors, by the id of the original."""


def is_stray(value: object) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)


def choose(model: nn.Module, state: State) -> StandIns:
    """Return buffers for the known state, and copies for the other plain tensors."""
    originals = attributes(model)
    buffers: dict[str, str] = {}
    values: dict[str, Tensor] = {}
    for name, found in originals.items():
        if (tensor := state.get(found.place, state.get(id(found.value)))) is not None:
            same = (buffer for buffer, value in values.items() if value is tensor)
            buffers[name] = next(same, f"etbackend_state_{len(values)}")
            values[buffers[name]] = tensor
    registered = {place_of(m, key) for m in model.modules() for key in _compat.own_buffers(m)}
    others = [found for name, found in originals.items() if name not in buffers]
    names = {id(found.value): found.name for found in others if found.place in registered}
    plain = [found for found in others if found.place not in registered]
    aliases = {found.name: names[id(found.value)] for found in plain if id(found.value) in names}
    strays = {id(f.value): f.value for f in plain if f.name not in aliases and is_stray(f.value)}
    copies = {key: tensor.detach().clone() for key, tensor in strays.items()}
    return StandIns(originals, buffers, values, aliases, copies)


def install(model: nn.Module, stand_ins: StandIns) -> None:
    """Put them in the model, before export. Use it inside `restoring`."""
    places = {stand_ins.originals[name].place for name in stand_ins.buffers}
    for module in model.modules():
        for key in list(_compat.own_buffers(module)):
            if place_of(module, key) in places:  # Export mishandles a rebound buffer still in use.
                vars(module)[key] = _compat.own_buffers(module).pop(key)

    def stand_in(found: Attribute) -> Any:
        if found.name in stand_ins.buffers or found.name in stand_ins.aliases:
            return torch.empty(0)  # Until `connect`, when the buffer can be traced.
        return stand_ins.copies.get(id(found.value), found.value)

    substitute(model, stand_in)
    for buffer, tensor in stand_ins.values.items():
        model.register_buffer(buffer, tensor, persistent=False)


def connect(model: nn.Module, stand_ins: StandIns) -> None:
    """During export, put the traced buffers in all the places that they stand for."""
    traced = {name: model.get_buffer(buffer) for name, buffer in stand_ins.buffers.items()}
    if stand_ins.aliases:
        now = attributes(model)
        traced |= {alias: now[name].value for alias, name in stand_ins.aliases.items()}
    substitute(model, lambda found: traced.get(found.name, found.value))
