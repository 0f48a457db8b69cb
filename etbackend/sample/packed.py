"""From an integer node to an operator of the format, whose weight is packed for the kernel.

The C++ runtime computes straight from these bytes. docs/format.md has their layout.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from etbackend import Unsupported, serialization
from etbackend.backend import Node, Quantization, Value
from etbackend.quantization import pack

PANEL = 16
"""The rows whose words lie side by side, so that one vector has a word of each."""

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def can_pack(node: Node) -> bool | Unsupported:
    weight, bias = node.args["weight"], node.args.get("bias")
    if node.output.dtype not in _FLOATS or (bias and bias.shape != weight.shape[:1]):
        return Unsupported("it needs floats of at most 32 bits, and one bias for each row")
    rows, _ = weight.quantization.blocks(weight.shape)
    if rows != 1 and weight.quantization.block_size:
        return Unsupported("a block of its weight spans several rows")
    if not weight.quantization.zero_point.char().eq(weight.quantization.zero_point).all():
        return Unsupported("a zero point of its weight does not fit in int8")
    if (node.least_scale or 0) > torch.finfo(node.output.dtype).tiny:
        return Unsupported("its tokens' scales have an eps, which the format has no place for")
    reason = serialization.why_not_writable(node)
    return Unsupported(reason) if reason else True


def emit(node: Node) -> Node:
    """Equal weights give equal bytes, so the file has a tied table once."""
    weight = _arguments(node.args["weight"])
    if node.op == "aten.embedding.default":
        op, args = "packed_embedding", {"indices": node.args["indices"], **weight}
    else:
        assert node.scheme is not None
        others = {"bias": node.args["bias"], "dynamic": node.scheme.dynamic}
        op, args = "packed_linear", {"input": node.args["input"], **weight, **others}
    args["dtype"] = node.output.dtype
    return replace(node, op=f"etbackend.{op}.default", args=args, scheme=None)


def _arguments(weight: Value) -> dict[str, Any]:
    quantization, shape = weight.quantization, weight.max_shape
    assert quantization is not None and weight.data is not None
    bits = 4 if quantization.min >= -8 and quantization.max <= 7 else 8
    _, block_size = quantization.blocks(shape)
    scales, zero_points = quantization.per_block(shape, (1, block_size))
    scales, factor = _shortened(scales, quantization)

    def constant(suffix: str, rows: Tensor) -> Value:
        data = _in_panels(rows)
        order = tuple(range(data.dim()))
        name = weight.name + suffix
        return Value(name, data.dtype, tuple(data.shape), order, is_constant=True, data=data)

    return {
        "weight": constant("", _words(weight.data, bits, block_size)),
        "scales": constant("_scale", scales),
        "zero_points": constant("_zero_point", zero_points.char()) if zero_points.any() else None,
        "rows": shape[0],
        "bits": bits,
        "block_size": block_size,
        "factor": factor,
    }


def _words(integers: Tensor, bits: int, block_size: int) -> Tensor:
    """Return each row as words of 32 bits, with its integers made unsigned."""
    blocks = F.pad(integers.unflatten(1, (-1, block_size)), (0, -block_size % 8)).flatten(1)
    unsigned = blocks.view(torch.uint8) + (1 << bits - 1)
    if bits == 4:  # One mask then gives the first four of a word, and a shift the other four.
        unsigned = unsigned.unflatten(1, (-1, 2, 4)).mT.flatten(1)
    return pack(unsigned, bits).view(torch.int32)


def _shortened(scales: Tensor, quantization: Quantization) -> tuple[Tensor, float]:
    """Return the scales in 16 bits if float32 cannot tell, and the factor that they all lack.

    A symmetric scale is a weight over half the range, and most weights were trained in bfloat16.
    """
    for factor in (1.0, 2 / (quantization.max - quantization.min)):
        short = (scales / factor).bfloat16()
        if torch.equal((short.double() * factor).float(), scales.float()):
            return short.view(torch.int16), factor
    return scales.float(), 1.0


def _in_panels(rows: Tensor) -> Tensor:
    padded = F.pad(rows, (0, 0, 0, -len(rows) % PANEL))
    return padded.unflatten(0, (-1, PANEL)).mT.contiguous()
