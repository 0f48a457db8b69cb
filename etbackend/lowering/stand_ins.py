"""The tensors that stand in for a model's own while it is exported."""

import functools
import io
import random
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from etbackend import _compat
from etbackend._ir import tensors
from etbackend._ir.attributes import Attribute, assign, attributes, place_of, substitute
from etbackend.lowering.opaque import Opaque

State = dict[object, Tensor]
"""The initial values found so far: by the tensor's id if it is mutated, by its place if rebound."""


@dataclass(frozen=True)
class StandIns:
    originals: dict[Hashable, Attribute]
    """The model's tensors, by place."""
    buffers: Mapping[Hashable, str]
    """For each place of known state, the buffer that replaces it."""
    values: Mapping[str, Tensor]
    """The initial value of each of those buffers."""
    aliases: Mapping[Hashable, Hashable]
    """For each further place of a parameter or a buffer, the place where it is registered."""
    copies: Mapping[int, Tensor]
    """Of the other tensors that export does not replace, by the id of the original."""


def choose(model: nn.Module, state: State) -> StandIns:
    """Return buffers for the known state, and copies for the other plain tensors."""
    held = (found for found in attributes(model).values() if tensors.has_memory(found.value))
    originals = {found.place: found for found in held if found.is_replaceable}
    buffers: dict[Hashable, str] = {}
    values: dict[str, Tensor] = {}
    for place, found in originals.items():
        if (tensor := state.get(place, state.get(id(found.value)))) is not None:
            same = (buffer for buffer, value in values.items() if value is tensor)
            buffers[place] = next(same, f"etbackend_state_{len(values)}")
            values[buffers[place]] = tensor
    registered = {
        place_of(module, key)
        for module in model.modules()
        for table in _compat.module_tables(module)
        for key in table
    }
    others = {place: found.value for place, found in originals.items() if place not in buffers}
    homes = {id(tensor): place for place, tensor in others.items() if place in registered}
    plain = {place: tensor for place, tensor in others.items() if place not in registered}
    aliases = {place: homes[id(tensor)] for place, tensor in plain.items() if id(tensor) in homes}
    strays = {id(tensor): tensor for place, tensor in plain.items() if place not in aliases}
    copies = {key: tensors.copy(tensor) for key, tensor in strays.items()}
    return StandIns(originals, buffers, values, aliases, copies)


def install(model: nn.Module, stand_ins: StandIns) -> None:
    """Put them in the model, before export. Use it inside `restoring`."""
    for module in model.modules():
        for key in list(_compat.own_buffers(module)):
            # Export mishandles a rebound buffer that is still in use.
            if place_of(module, key) in stand_ins.buffers:
                vars(module)[key] = _compat.own_buffers(module).pop(key)

    writable = functools.cache(outside_inference_mode)  # Tensors hash by identity, so ties hold.

    def stand_in(found: Attribute) -> Any:
        if found.place in stand_ins.buffers or found.place in stand_ins.aliases:
            return torch.empty(0)  # Until `connect`, when the buffer can be traced.
        return writable(stand_ins.copies.get(id(found.value), found.value))

    substitute(model, stand_in)
    streams = (found for found in attributes(model).values() if _is_a_stream(found.value))
    assign((found, Opaque(f"The model draws from {found.name!r}")) for found in streams)
    for buffer, tensor in stand_ins.values.items():
        model.register_buffer(buffer, tensor, persistent=False)


def _is_a_stream(value: object) -> bool:
    """Whether it is an iterator or a random generator, whose state cannot be seen or undone."""
    kinds = Iterator, random.Random, np.random.Generator, np.random.RandomState
    return isinstance(value, kinds) and not isinstance(value, io.IOBase)


def outside_inference_mode(tensor: Tensor) -> Tensor:
    """Export cannot trace a write to a tensor that was made in inference mode. Return an alias."""
    if not tensors.has_memory(tensor) or not tensor.is_inference():
        return tensor
    window = tensor.storage_offset(), tensor.shape, tensor.stride()
    alias = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage(), *window)
    return nn.Parameter(alias, requires_grad=False) if isinstance(tensor, nn.Parameter) else alias


def connect(model: nn.Module, stand_ins: StandIns) -> None:
    """During export, put the traced tensors in all the places that they stand for."""
    traced = {place: model.get_buffer(buffer) for place, buffer in stand_ins.buffers.items()}
    if stand_ins.aliases:
        now = {found.place: found.value for found in attributes(model).values()}
        traced |= {alias: now[home] for alias, home in stand_ins.aliases.items()}
    if traced:
        substitute(model, lambda found: traced.get(found.place, found.value))
