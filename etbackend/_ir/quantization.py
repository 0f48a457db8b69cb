"""Recognizes the quantization operators of PT2E and torchao, in ATen and edge graphs alike."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from etbackend._ir import binding
from etbackend._ir.integers import Quantization

PER_TENSOR = "quantized_decomposed::dequantize_per_tensor"
PER_CHANNEL = "quantized_decomposed::dequantize_per_channel"
_AFFINE = ("_per_tensor", "_per_channel", "_per_channel_group", "_per_token", "quantize_affine")
_INTX = {f"torchao::{name}_affine" for name in ("choose_qparams", "quantize", "dequantize")}


def operator_name(node: fx.Node) -> str:
    """Return a name like "aten::slice", without the overload, or "" for any other node."""
    name = getattr(node.target, "name", None)
    return name().partition(".")[0] if node.op == "call_function" and callable(name) else ""


def is_quantize(node: fx.Node) -> bool:
    return operator_name(node).startswith(("quantized_decomposed::quantize", "torchao::quantize"))


def is_dequantize(node: fx.Node) -> bool:
    return operator_name(node).startswith(("quantized_decomposed::dequant", "torchao::dequant"))


def needs_quantized_kernels(node: fx.Node) -> bool:
    """Whether the host finds its kernel in ExecuTorch's quantized library."""
    return operator_name(node).startswith("quantized_decomposed::")


def is_choosing(node: fx.Node) -> bool:
    """Whether it chooses a scale and a zero point at run time."""
    return operator_name(node).startswith(("quantized_decomposed::choose_", "torchao::choose_"))


def is_conversion(node: fx.Node) -> bool:
    return is_quantize(node) or is_dequantize(node) or is_choosing(node)


def is_intx(node: fx.Node) -> bool:
    """Whether it is a conversion from torchao's `quantize_`, for which the host has no kernel."""
    return operator_name(node) in _INTX


def is_intx_lookup(node: fx.Node) -> bool:
    """Whether it is a lookup in a table that `quantize_` has quantized."""
    return operator_name(node) == "aten::embedding" and is_intx(node.all_input_nodes[0])


def is_per_tensor(node: fx.Node) -> bool:
    return operator_name(node).endswith("quantize_per_tensor")


def integers_read(node: fx.Node) -> fx.Node:
    """Return what a dequantize reads, or any other node as it is."""
    return node.all_input_nodes[0] if is_dequantize(node) else node


def arguments(node: fx.Node) -> dict[str, Any]:
    """Return what such an operator was given, under the same names for all its spellings."""
    singular = {"scales": "scale", "zero_points": "zero_point"}
    return {singular.get(name, name): given for name, given in binding.arguments(node).items()}


def integers_of(node: fx.Node) -> Tensor:
    """Return a description of what a quantize makes, or of what a dequantize reads."""
    return (node if is_quantize(node) else node.all_input_nodes[0]).meta["val"]


def limits(node: fx.Node) -> tuple[int, int]:
    """Return the least and the greatest integer of a conversion."""
    given = arguments(node)
    whole = torch.iinfo(given.get("target_dtype") or integers_of(node).dtype)
    low, high = given.get("quant_min"), given.get("quant_max")
    return whole.min if low is None else low, whole.max if high is None else high


def read(node: fx.Node, constant: Callable[[fx.Node], Tensor | None]) -> Quantization | None:
    """Return the parameters of a quantize or a dequantize, if they are known ahead of time.

    Args:
        constant: Gives the value of a node that reads a stored tensor, and None for any other.
    """
    if not operator_name(node).endswith(_AFFINE):
        return None
    given, integers = arguments(node), integers_of(node)
    scale, zero_point = (
        constant(x) if isinstance(x, fx.Node) else torch.tensor(x or 0, dtype=torch.float64)
        for x in (given["scale"], given.get("zero_point"))
    )
    if scale is None or zero_point is None or integers.is_floating_point():
        return None
    if not all(isinstance(each, int) for each in limits(node)) or zero_point.double().frac().any():
        return None
    if (found := _granularity(node, integers)) is None:
        return None
    shape, axis, block_size = found
    if scale.numel() != math.prod(shape) or zero_point.numel() not in (1, scale.numel()):
        return None
    scale = scale.detach().double().reshape(shape)
    zero_point = zero_point.long().flatten().expand(scale.numel()).reshape(scale.shape)
    return Quantization(integers.dtype, scale, zero_point.clone(), *limits(node), axis, block_size)


def _granularity(
    node: fx.Node, integers: Tensor
) -> tuple[list[int], int | None, tuple[int, ...] | None] | None:
    """Return the shape of the scale, the axis of the channels, and the size of a block."""
    given, shape = arguments(node), integers.shape
    if is_per_tensor(node):
        return [], None, None
    if "axis" in given and not isinstance(shape[given["axis"]], int):
        return None
    if "axis" in given:
        return [shape[given["axis"]]], given["axis"] % len(shape), None
    block = given.get("block_size") or [*[1] * (len(shape) - 1), given.get("group_size", shape[-1])]
    if len(block) != len(shape) or not all(isinstance(n, int) and n for n in (*shape, *block)):
        return None
    counts = [size // part for size, part in zip(shape, block, strict=True)]
    divided = [dim for dim, count in enumerate(counts) if count > 1]
    if not divided:
        return [], None, None
    if len(divided) == 1 and block[divided[0]] == 1:
        return [counts[divided[0]]], divided[0], None
    return counts, None, tuple(block)


def dynamic_steps(node: fx.Node) -> list[fx.Node]:
    """For a dequantize at a scale that is chosen on each call: the choice, the quantize, itself."""
    if not is_dequantize(node) or not is_quantize(quantize := node.all_input_nodes[0]):
        return []
    items = {item for each in (node, quantize) for item in each.all_input_nodes[1:]}
    sources = {source for item in items for source in item.all_input_nodes or [item]}
    if len(sources) != 1 or not is_choosing(choose := sources.pop()):
        return []
    return [choose, quantize, node] if choose.args[0] is quantize.args[0] else []


def chooses_symmetrically(choose: fx.Node) -> bool:
    if kind := arguments(choose).get("mapping_type"):
        return kind != "ASYMMETRIC"
    return operator_name(choose).endswith(("_symmetric", "_per_token"))


def granularities(node: fx.Node) -> set[str]:
    """Return what has one scale in one of the `dynamic_steps`: a "token", the "tensor" or both."""
    if "block_size" not in (given := arguments(node)):
        return {"token" if "_per_token" in operator_name(node) else "tensor"}
    block = [str(s.meta["val"] if isinstance(s, fx.Node) else s) for s in given["block_size"]]
    shape = list(map(str, node.all_input_nodes[0].meta["val"].shape))
    blocks = {"token": [*["1"] * (len(shape) - 1), *shape[-1:]], "tensor": shape}
    return {name for name in blocks if blocks[name] == block}


def least_scale(choose: fx.Node) -> float:
    """Return the `eps` of a choice of scale, also where its operator has one built in."""
    if operator_name(choose).endswith("_per_token_asymmetric"):
        return torch.finfo(torch.float32).eps
    if operator_name(choose).endswith("_per_token"):
        return 1e-5 / 127
    eps = arguments(choose).get("eps")
    return torch.finfo(choose.all_input_nodes[0].meta["val"].dtype).tiny if eps is None else eps
