"""Operators: every accepted spelling, the one name that hooks see, and what each does."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from etbackend import _compat
from etbackend._compat import OpOverload, OpOverloadPacket, exir
from etbackend.errors import EtBackendError, nearest

Operator = Any
"""An ATen or edge overload, an overload packet, or a name such as "aten.sin.default" or "sin"."""

_NAMESPACES = ("aten", "quantized_decomposed", "dim_order_ops")
_EDGE_NAMES = {
    "aten.clone.default": "dim_order_ops._clone_dim_order.default",
    "aten._to_copy.default": "dim_order_ops._to_dim_order_copy.default",
    "aten.empty.memory_format": "dim_order_ops._empty_dim_order.default",
}


def overload(name: str) -> OpOverload:
    """Return the torch operator with this canonical name."""
    namespace, packet, variant = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), variant)


def resolve(operators: Operator | Iterable[Operator]) -> frozenset[str]:
    """Return the canonical names of the given operators, with what `to_edge` renames them to."""
    one = isinstance(exir.unwrap(operators), str | OpOverload | OpOverloadPacket)
    given = [operators] if one or not isinstance(operators, Iterable) else operators
    return frozenset(name for item in given for op in _overloads(item) for name in spellings(op))


@functools.cache
def spellings(op: OpOverload) -> tuple[str, ...]:
    """Return the name of `op`, and that of the operator that replaces it in the edge dialect."""
    name = str(op)
    if name in _EDGE_NAMES:
        return name, _EDGE_NAMES[name]
    namespace, packet, variant = name.split(".")
    copying = getattr(getattr(torch.ops, namespace), f"{packet}_copy", None) if op.is_view else None
    if copying is not None and variant in copying.overloads():
        return name, f"{namespace}.{packet}_copy.{variant}"
    return (name,)


def is_decomposed(op: OpOverload) -> bool:
    """Whether `to_edge` replaces `op` by simpler operators unless it is told to keep it."""
    if op.namespace == "aten":
        return op in exir.decompositions()
    return op.namespace not in (*_NAMESPACES, "torchao") and _compat.is_composite(op)


def can_stay_whole(op: OpOverload) -> bool:
    """Whether `to_edge` decomposes `op` and can be told not to. Views and mutations always go."""
    schema = _compat.schema(op)
    aliases = any(value.alias_info for value in (*schema.arguments, *schema.returns))
    return is_decomposed(op) and not aliases and torch.Tag.maybe_aliasing_or_mutating not in op.tags


def _overloads(given: Operator) -> list[OpOverload]:
    op = exir.unwrap(given)
    if isinstance(op, str):
        op = _find(op)
    if isinstance(op, OpOverload):
        return [op]
    if isinstance(op, OpOverloadPacket):
        every = [o for o in (getattr(op, v) for v in op.overloads()) if _compat.is_dispatched(o)]
        return [o for o in every if not _compat.schema(o).is_mutable] or every
    raise EtBackendError(
        f"{given!r} is not an operator. Give an overload such as torch.ops.aten.sin.default, "
        "a packet such as torch.ops.aten.sin, or a name such as 'sin'."
    )


def _find(name: str) -> OpOverload | OpOverloadPacket:
    parts = name.replace("::", ".").removeprefix("torch.ops.").split(".")
    for path in (parts, *([namespace, *parts] for namespace in _NAMESPACES)):
        if len(path) in (2, 3) and all(part.isidentifier() for part in path):
            found: Any = torch.ops
            for part in path:
                found = getattr(found, part, None)
            if isinstance(found, OpOverload | OpOverloadPacket):
                return found
    known = {name.replace("::", ".") for name in _compat.dispatcher_names()}
    known |= {".".join(name.split(".")[:2]) for name in known}
    short = {name.removeprefix("aten.") for name in known}
    suggestion = nearest(".".join(parts).removeprefix("aten."), short)
    raise EtBackendError(
        f"There is no operator {name!r}.{suggestion} A custom operator must be defined first."
    )
