"""Operators: every accepted spelling, the one name that hooks see, and what each does."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from etbackend import _compat
from etbackend._compat import OpOverload, OpOverloadPacket, exir
from etbackend.backend.graph import Node
from etbackend.errors import EtBackendError, nearest

Operator = Any
"""An ATen or edge overload, an overload packet, or a name such as "aten.sin.default" or "sin"."""

_NAMESPACES = ("aten", "quantized_decomposed", "dim_order_ops")
_EDGE_NAMES = {
    "aten.clone.default": "dim_order_ops._clone_dim_order.default",
    "aten._to_copy.default": "dim_order_ops._to_dim_order_copy.default",
    "aten.empty.memory_format": "dim_order_ops._empty_dim_order.default",
}
_COPIES = {
    "aten.alias_copy.default",
    "aten.clone.default",
    "aten.detach_copy.default",
    "aten.lift_fresh_copy.default",
    "dim_order_ops._clone_dim_order.default",
}
_IDLE_AT_SAME_TYPE = {
    "aten.expand_copy.default",
    "aten.slice_copy.Tensor",
    "aten.squeeze_copy.dims",
    "aten.view_copy.default",
    "dim_order_ops._to_dim_order_copy.default",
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


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return every argument of the operator's schema, by name and with defaults filled in."""
    bound = {}
    for position, parameter in enumerate(_compat.schema(op).arguments):
        if position < len(args):
            given = args[position]
        elif parameter.name in kwargs:
            given = kwargs[parameter.name]
        else:
            given = _typed_default(parameter, parameter.default_value)
        if parameter.N and isinstance(given, int):  # `int[2] stride` may be given as one int.
            given = [given] * parameter.N
        elif parameter.N and isinstance(given, list | tuple) and len(given) == 1:
            given = list(given) * (1 if parameter.name == "dim" else parameter.N)
        bound[parameter.name] = given
    return bound


def bind_node(node: fx.Node) -> dict[str, Any]:
    """Return what `bind` does, for the call that an FX node makes."""
    return bind(exir.unwrap(node.target), node.args, node.kwargs)


def _typed_default(parameter: Any, default: Any) -> Any:
    """Schemas give an enum's default as a number. Return what a call would pass."""
    kind = str(parameter.real_type)
    if isinstance(default, int) and "ScalarType" in kind:
        return {4: torch.int64, 6: torch.float32}.get(default, default)
    if isinstance(default, int) and "MemoryFormat" in kind:
        return {0: torch.contiguous_format, 1: torch.preserve_format}.get(default, default)
    return default


def changes_nothing(node: Node) -> bool:
    """Whether the result has the same elements, in the same shape, as the first input."""
    if node.op in _COPIES:
        return True
    if node.op == "aten.permute_copy.default":
        rank = len(node.output.shape)
        return [dim % rank for dim in node.args["dims"]] == list(range(rank))
    if node.op not in _IDLE_AT_SAME_TYPE:
        return False
    source, result = node.inputs[0], node.output
    return source.shape == result.shape and source.dtype == result.dtype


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
