"""The calls that LiteRT's integer kernels get right, for `litert_backend.py`."""

import numpy as np
import torch

from etbackend import Unsupported
from etbackend.backend import Node, Value, Window

# By how many bits a result can be finer than its operands. Then the kernels overflow or abort.
REACH = {"convolution": 8, "linear": 8, "add": 6, "sub": 18, "mul": 15, "hardswish": 7, "bmm": 8}
REACH_IN_16_BITS = {"convolution": 7, "linear": 7, "add": 13, "sub": 13, "mul": 0, "bmm": 7}


def family(node: Node) -> str:
    return node.op.split(".")[1]


def fits(node: Node) -> bool | Unsupported:
    for value in (*node.inputs, node.output):
        if value.is_dynamic or value.is_scalar or 0 in value.shape or len(value.shape) > 4:
            return Unsupported("only static tensors of up to four dimensions are supported")
        is_index = value is node.args.get("indices") and value.dtype == torch.int32
        if not value.quantization and not is_index:
            return Unsupported(f"it computes in {value.dtype}")
    scales = [value.quantization.scale.max() for value in node.inputs if value.quantization]
    is_product = family(node) in ("convolution", "linear", "mul", "bmm")
    largest = scales[0] * scales[:2][-1] if is_product else max(scales)
    ratio = largest / node.output.quantization.scale
    if node.inputs[0].dtype == torch.int16:  # Before calibration it is 1, which a product may have.
        is_near = ratio <= 2 ** REACH_IN_16_BITS.get(family(node), 15)
    else:
        is_near = ratio < 2 ** REACH.get(family(node), 22)
    return is_near or Unsupported("its result is too small beside its operands")


def weighted(node: Node) -> bool | Unsupported:
    shape = node.args["weight"].shape
    if not all(value.is_constant for value in node.inputs[1:]):
        return Unsupported("its weight or its bias is not a constant")
    if "groups" in node.args and (len(node.output.shape) != 4 or node.args["transposed"]):
        return Unsupported("only plain 2-D convolution is supported")
    if len(shape) < 2 or np.prod(shape) > 2**16 * node.output.shape[-1]:
        return Unsupported("its weight is a vector, or its sums could overflow 32 bits")
    return fits(node)


def multiplies(node: Node) -> bool | Unsupported:
    is_short = node.inputs[0].max_shape[-1] <= 2**15
    return fits(node) if is_short else Unsupported("its sums could overflow 32 bits")


def two_tensors(node: Node) -> bool | Unsupported:
    if not isinstance(node.args["other"], Value) or node.args.get("alpha", 1) != 1:
        return Unsupported("it takes a Python number")
    return fits(node)


def pools(node: Node) -> bool | Unsupported:
    if node.args.get("dilation", [1, 1]) != [1, 1] or node.args.get("divisor_override"):
        return Unsupported("it has a dilation or a divisor of its own")
    if "max" in node.op or not fits(node):
        return fits(node)
    counted = node.args["padding"] if node.args["count_include_pad"] else [0, 0]
    is_even = all(max(pad) <= n for pad, n in zip(Window.of(node).padding, counted, strict=True))
    return is_even or Unsupported("its windows at the edge have fewer elements")


def has_axes(node: Node) -> bool | Unsupported:
    return fits(node) if node.inputs[0].shape else Unsupported("its operand has no axis")


def averages(node: Node) -> bool | Unsupported:
    shape, dims = node.inputs[0].max_shape, node.args["dim"] or [-1]
    most = 2**12 if {-1, len(shape) - 1} & set(dims) else 2**23  # On AVX2, long rows overflow.
    if node.output.dtype == torch.int16:
        most = min(most, 2**16)
    is_short = np.prod(shape) <= most * np.prod(node.output.max_shape)
    return has_axes(node) if is_short else Unsupported("its sums could overflow")


def pads(node: Node) -> bool | Unsupported:
    return has_axes(node) if min(node.args["pad"], default=0) >= 0 else Unsupported("it crops")


def enlarges(node: Node) -> bool | Unsupported:
    factors = np.divide(node.output.max_shape, node.inputs[0].max_shape).tolist()[1:3]
    is_whole = set(factors) <= {1, 2, 4, 8} and node.args["scale_factors"] in (None, factors)
    return fits(node) if is_whole else Unsupported("only enlarging by 2, 4 or 8 is supported")


def softens(node: Node) -> bool | Unsupported:
    is_last = node.args["dim"] in (-1, len(node.output.shape) - 1)
    return has_axes(node) if is_last else Unsupported("it is not along the last axis")
