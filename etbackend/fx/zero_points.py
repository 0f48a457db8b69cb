"""Spell out the dequantize nodes whose zero points ExecuTorch's kernel cannot take."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from etbackend._ir import meta
from etbackend._ir.quantization import PER_CHANNEL, operator_name
from etbackend.fx.attributes import fetch
from etbackend.fx.quantized import stored


def find_float_zero_points(module: GraphModule) -> list[Node]:
    """Return the per-channel dequantize nodes with floating-point zero points."""
    return [
        node
        for node in module.graph.nodes
        if operator_name(node) == PER_CHANNEL
        and _rank(module, node.args[0]) is not None
        and stored(module, node.args[1]) is not None
        and (zero_points := stored(module, node.args[2])) is not None
        and zero_points.is_floating_point()
    ]


def _rank(module: GraphModule, codes: Node) -> int | None:
    tensor = stored(module, codes)
    if tensor is None:
        tensor = codes.meta.get("val")
    if tensor is None and codes.all_input_nodes:  # A quantize node, which has no metadata.
        return _rank(module, codes.all_input_nodes[0])
    return None if tensor is None else tensor.ndim


def expand_dequantize(module: GraphModule, node: Node) -> None:
    """Replace the node with `(codes - zero_points) * scales`, which is its definition.

    The zero points are fractional, so rounding them would change the model's numbers. The codes
    become floats through a dequantize with scale 1, which, unlike a cast, no pass folds.
    """
    arguments: Any = node.args
    codes, scales, zero_points, axis, *limits = arguments
    shape = [1] * (_rank(module, codes) or 0)
    shape[axis] = -1
    aten = torch.ops.aten

    def call(target: Any, *args: Any, **kwargs: Any) -> Node:
        with module.graph.inserting_before(node):
            new = module.graph.call_function(target, args, kwargs)
        new.meta = {k: v for k, v in node.meta.items() if k not in meta.RESULT}
        return new

    to_float = torch.ops.quantized_decomposed.dequantize_per_tensor.default
    values = call(to_float, codes, 1.0, 0, *limits)
    values = call(aten.sub.Tensor, values, call(aten.view.default, zero_points, shape))
    values = call(aten.mul.Tensor, values, call(aten.view.default, scales, shape))
    dtype = node.kwargs.get("out_dtype") or torch.float32
    if {dtype, fetch(module, scales.target).dtype} != {torch.float32}:
        values = call(aten.to.dtype, values, dtype)
    node.replace_all_uses_with(values)
    module.graph.erase_node(node)
