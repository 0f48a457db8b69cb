"""Matches the arguments of a call to its operator's schema, in ATen and edge graphs alike."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from etbackend import _compat


def bind(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return every argument of the operator's schema, by name and with defaults filled in."""
    bound = {}
    for position, (name, default, length) in enumerate(_parameters(op)):
        given = args[position] if position < len(args) else kwargs.get(name, default)
        if length and isinstance(given, int):  # `int[2] stride` may be given as one int.
            given = [given] * length
        elif length and isinstance(given, list | tuple) and len(given) == 1 and name != "dim":
            given = list(given) * length
        bound[name] = list(given) if type(given) is list else given
    return bound


def arguments(node: fx.Node) -> dict[str, Any]:
    """Return what `bind` does, for the call that a node makes."""
    return bind(node.target, node.args, node.kwargs)


def set_argument(node: fx.Node, name: str, value: Any) -> None:
    position = list(arguments(node)).index(name)
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


@functools.cache
def _parameters(op: Any) -> list[tuple[str, Any, int | None]]:
    return [(each.name, _default(each), each.N) for each in _compat.schema(op).arguments]


def _default(parameter: Any) -> Any:
    """Schemas give an enum's default as a number. Return what a call would pass."""
    kind, default = str(parameter.real_type), parameter.default_value
    if isinstance(default, int) and "ScalarType" in kind:
        return {4: torch.int64, 6: torch.float32}.get(default, default)
    if isinstance(default, int) and "MemoryFormat" in kind:
        return {0: torch.contiguous_format, 1: torch.preserve_format}.get(default, default)
    return default
