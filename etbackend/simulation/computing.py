"""Computes one node on PyTorch's kernel, whatever integers and layout the chip holds it in."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from etbackend._compat import pytree
from etbackend._ir import traits
from etbackend.backend.graph import Node, Value
from etbackend.backend.operators import overload
from etbackend.backend.schemes import RESCALE, Integers
from etbackend.quantization.arithmetic import interpolate, interpolated_table

Kernel = Callable[..., Any]


def kernel_of(node: Node) -> Kernel:
    """Return what computes a node from real numbers in PyTorch's layout, by argument."""
    if node.op == RESCALE and node.scheme:
        return lambda input, **_: input
    own: dict[str, Kernel] = {
        "aten.as_strided_copy.default": _as_strided,
        "aten.view_copy.default": _view,
    }
    return own.get(node.op) or overload(node.op)


def _view(self: Tensor, size: list[int]) -> Tensor:
    """PyTorch's meta kernel refuses a layout that has no such view."""
    return self.reshape(size)


def _as_strided(self: Tensor, **window: Any) -> Tensor:
    """Its strides refer to a row-major tensor that starts its own storage."""
    return torch.as_strided_copy(self.clone(memory_format=torch.contiguous_format), **window)


def arguments_of(node: Node, values: Mapping[Value, Any]) -> dict[str, Any]:
    """Return what the kernel of a node takes."""
    scheme = node.scheme

    def resolve(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(resolve, argument))
        if not isinstance(argument, Value):
            return argument
        held, form = values[argument], argument.quantization
        if not scheme or argument.is_scalar:
            return held
        if form:
            return form.dequantize(held, torch.float64 if scheme.is_static else node.output.dtype)
        return held.double() if scheme.is_static and held.is_floating_point() else held

    arguments = {name: resolve(argument) for name, argument in node.args.items()}
    if scheme and node.op == "aten.rms_norm.default" and arguments["eps"] is None:
        arguments["eps"] = torch.finfo(torch.float32).eps  # It would be that of float64.
    if scheme and scheme.dynamic and scheme.activations:
        name = "mat1" if "mat1" in arguments else next(iter(arguments))
        arguments[name] = _rounded(arguments[name], scheme.activations, node.least_scale or 0)
    return arguments | _with_channels_first(node, arguments) if node.channels_last else arguments


def as_held(node: Node, results: list[Tensor]) -> list[Tensor]:
    """Return a kernel's results as the chip holds them. Inside a pattern they are not rounded."""
    held = []
    for value, result in zip(node.outputs, results, strict=True):
        if node.channels_last:
            result = result.movedim(1, -1).contiguous()
        if node.scheme and value.quantization:
            result = value.quantization.quantize(result.nan_to_num(0.0, torch.inf, -torch.inf))
        held.append(result)
    return held


def interpolating(node: Node) -> Callable[[Tensor], Tensor] | None:
    """Return the lookup that a real chip has for a table on int16, or None for another node."""
    operand, result = node.inputs[0].quantization, node.output.quantization
    if not operand or not result or operand.dtype != torch.int16:
        return None
    return functools.partial(interpolate, interpolated_table(node.function, operand, result))


def _with_channels_first(node: Node, arguments: Mapping[str, Any]) -> dict[str, Any]:
    name, first = next(iter(arguments.items()))
    moved = {name: pytree.tree_map(lambda x: x.movedim(-1, 1), first)}
    if traits.has(node.op, traits.Trait.CONVOLUTION):
        weight = arguments["weight"]
        is_transposed = arguments.get("transposed") or "transpose" in node.op
        is_swapped = is_transposed or len(weight) != node.output.shape[-1]  # As in IHWO.
        moved["weight"] = weight.movedim(-1, 0 if is_swapped else 1)
    return moved


def _rounded(x: Tensor, integers: Integers, least_scale: float) -> Tensor:
    """Return an operand as it is after a chip has chosen a scale for it."""
    rows = x if integers.per == "token" else x.flatten()
    low, high = rows.amin(-1, True).clamp(max=0), rows.amax(-1, True).clamp(min=0)
    steps: float = integers.max - integers.min
    if integers.symmetric:  # These are PyTorch's two conventions.
        steps = integers.max if integers.per == "token" else steps / 2
    span = torch.maximum(-low, high) if integers.symmetric else high - low
    scale = (span / steps).clamp(min=max(least_scale, torch.finfo(x.dtype).tiny))
    zero_point = integers.middle if integers.symmetric else (integers.min - low / scale).round()
    held = ((x / scale).round() + zero_point).clamp(integers.min, integers.max)
    return (held - zero_point) * scale
