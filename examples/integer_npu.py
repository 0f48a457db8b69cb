"""An NPU with no float, no booleans, no norm and no softmax, which runs whole transformers."""

import torch

from etbackend import Simulator, Unsupported, op, pattern
from etbackend.backend import Node, Value
from etbackend.quantization import INT8, INT16, RESCALE, TABLE

BOTH, SHARED = [INT8, INT16], [INT8.shared(), INT16.shared()]
CLAMPS = ["relu", "hardtanh", "clamp.default"]
MOVES = ["view.default", "permute", "cat.default", "slice.Tensor", "constant_pad_nd"]


def fits(node: Node) -> bool | Unsupported:
    for value in (*node.inputs, *(each for each in node.outputs if not each.is_unused)):
        if value.is_dynamic or value.is_scalar or 0 in value.shape or len(value.shape) > 4:
            return Unsupported("it takes static tensors of up to four dimensions")
        if not value.quantization and (value.dtype != torch.int32 or value is node.output):
            return Unsupported(f"it has no {value.dtype}")
    is_plain = isinstance(node.args.get("other", node.output), Value)
    return (is_plain and node.args.get("alpha", 1) == 1) or Unsupported("it takes two tensors")


def weighted(node: Node) -> bool | Unsupported:
    if not all(value.is_constant for value in node.inputs[1:]):
        return Unsupported("its weight and its bias must be constants")
    if "groups" in node.args and (len(node.output.shape) != 4 or node.args["transposed"]):
        return Unsupported("it has only plain 2-D convolution")
    return fits(node)


class Npu(Simulator):
    legalize = channels_last = owns_state = True

    @op("convolution", "linear", check=weighted, quantized=BOTH)
    @pattern(["convolution", "linear"], CLAMPS, check=weighted, quantized=BOTH)
    @pattern("add.Tensor", CLAMPS, check=fits, quantized=BOTH)
    @op("add.Tensor", "sub.Tensor", "mul.Tensor", "minimum", "maximum", check=fits, quantized=BOTH)
    @op("bmm", "embedding", "sum.dim_IntList", "mean.dim", TABLE, check=fits, quantized=BOTH)
    @op("amax", "max_pool2d", "index_select", *MOVES, check=fits, quantized=SHARED)
    @op(RESCALE, check=fits, quantized=[*BOTH, INT8.reading(INT16), INT16.reading(INT8)])
    def instruction(self, node: Node) -> None:
        """`Simulator` needs no emitter. A real backend would encode the node here."""
