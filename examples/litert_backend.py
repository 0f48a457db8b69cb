"""LiteRT's integer kernels as an ExecuTorch backend. It needs `pip install ai-edge-litert`.

Each partition becomes one complete `.tflite`, which an NPU's compiler such as Arm's Vela can take
from there. The quantizer, the integer nodes, masks and NHWC all follow from the declarations.
Activations have 8 bits, or 16 with `quantize(..., prefer=INT16)`.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as tflite
from ai_edge_litert.interpreter import Interpreter

from etbackend import Backend, op, pattern
from etbackend.backend import Executor, Graph, Node, Value, Weights, Window
from etbackend.quantization import INT8, INT16, RESCALE

sys.path.append(str(Path(__file__).parent))
from litert_checks import (
    averages,
    enlarges,
    family,
    fits,
    has_axes,
    multiplies,
    pads,
    pools,
    softens,
    two_tensors,
    weighted,
)
from litert_writer import Writer, constant, indices

BOTH = [INT8, INT16]
SAME_SCALE = [INT8.shared(), INT16.shared()]
UP_TO_ONE = [INT8.fixed(1 / 256, -128), INT16.fixed(1 / 32768, 0)]
CLAMPS = ["relu", "relu6", "hardtanh", "clamp.default"]
ARITHMETIC = ["add.Tensor", "sub.Tensor", "mul.Tensor"]
CODES = {"sigmoid": "LOGISTIC", "hardswish": "HARD_SWISH", "amax": "REDUCE_MAX"}
"""Those that are not the operator's own name."""


class LiteRtBackend(Backend):
    legalize = channels_last = True
    channels_last_operators = ("upsample_nearest2d.vec",)
    depthwise_layout = "IHWO"

    @op("convolution", check=weighted, quantized=BOTH)
    @pattern("convolution", CLAMPS, check=weighted, quantized=BOTH)
    def convolution(self, node: Node, out: Writer) -> None:
        args, window = node.args, Window.of(node)
        operands = [out.framed(args["input"], window), args["weight"], bias(node)]
        options = sliding(window)
        options["dilationHFactor"], options["dilationWFactor"] = window.dilation
        if 1 < args["groups"] == args["input"].shape[3]:
            options["depthMultiplier"] = node.output.shape[3] // args["groups"]
            out.clamped("DEPTHWISE_CONV_2D", operands, node, "DepthwiseConv2D", **options)
        else:
            out.clamped("CONV_2D", operands, node, "Conv2D", **options)
            if args["groups"] > 1:
                out.needs("CONV_2D", 6)

    @op("linear", check=weighted, quantized=BOTH)
    @pattern("linear", CLAMPS, check=weighted, quantized=BOTH)
    def linear(self, node: Node, out: Writer) -> None:
        operands = [node.args["input"], node.args["weight"], bias(node)]
        out.clamped("FULLY_CONNECTED", operands, node, "FullyConnected", keepNumDims=True)

    @op(*ARITHMETIC, check=two_tensors, quantized=BOTH)
    @pattern(ARITHMETIC, CLAMPS, check=two_tensors, quantized=BOTH)
    def arithmetic(self, node: Node, out: Writer) -> None:
        options = {} if family(node) == "mul" else {"potScaleInt16": False}
        out.clamped(code(node), node.inputs, node, family(node).title(), **options)

    @op("bmm.default", check=multiplies, quantized=BOTH)
    def product(self, node: Node, out: Writer) -> None:
        out.add("BATCH_MATMUL", node.inputs, node.output, "BatchMatMul")

    @op("embedding", check=fits, quantized=SAME_SCALE)
    def gather(self, node: Node, out: Writer) -> None:
        out.add("GATHER", node.inputs, node.output, "Gather", axis=0)

    @op("max_pool2d", "avg_pool2d", check=pools, quantized=SAME_SCALE)
    def pool(self, node: Node, out: Writer) -> None:
        window = Window.of(node)
        code, fill = ("MAX_POOL_2D", -np.inf) if "max" in node.op else ("AVERAGE_POOL_2D", 0)
        options = sliding(window, filterHeight=window.kernel[0], filterWidth=window.kernel[1])
        out.add(code, [out.framed(node.inputs[0], window, fill)], node.output, "Pool2D", **options)

    @op("mean.dim", "sum.dim_IntList", check=averages, quantized=BOTH)
    @op("amax", check=has_axes, quantized=SAME_SCALE)
    def reduction(self, node: Node, out: Writer) -> None:
        x, rank = node.inputs[0], len(node.inputs[0].shape)
        axes = sorted(dim % rank for dim in node.args["dim"] or range(rank))
        out.add(
            code(node), [x, indices(axes)], node.output, "Reducer", keepDims=node.args["keepdim"]
        )

    @op(*CLAMPS, RESCALE, check=fits, quantized=BOTH)
    @op(RESCALE, check=fits, quantized=[INT8.reading(INT16), INT16.reading(INT8)])
    def rescale(self, node: Node, out: Writer) -> None:
        out.clamped("QUANTIZE", node.inputs, node)

    @op("hardswish", check=fits, quantized=INT8)
    @op("abs", "rsqrt", check=fits, quantized=BOTH)
    @op("sigmoid", check=fits, quantized=UP_TO_ONE)
    @op("tanh", check=fits, quantized=[INT8.fixed(1 / 128, 0), INT16.fixed(1 / 32768, 0)])
    def activation(self, node: Node, out: Writer) -> None:
        out.add(code(node), node.inputs, node.output)

    @op("gelu", check=fits, quantized=INT8)  # Vela leaves it to the CPU in 16 bits.
    def gelu(self, node: Node, out: Writer) -> None:
        is_tanh = node.args["approximate"] == "tanh"
        out.add("GELU", node.inputs, node.output, "Gelu", approximate=is_tanh)

    @op("leaky_relu", check=fits, quantized=BOTH)
    def leaky_relu(self, node: Node, out: Writer) -> None:
        slope = node.args["negative_slope"]
        out.add("LEAKY_RELU", node.inputs, node.output, "LeakyRelu", alpha=slope)

    @op("_softmax", check=softens, quantized=UP_TO_ONE)
    def softmax(self, node: Node, out: Writer) -> None:
        out.add("SOFTMAX", node.inputs, node.output, "Softmax", beta=1.0)

    @op("constant_pad_nd", check=pads, quantized=SAME_SCALE)
    def pad(self, node: Node, out: Writer) -> None:
        sizes = [*node.args["pad"], *[0] * 8][: 2 * len(node.output.shape)]
        out.pad(node.inputs[0], np.reshape(sizes, (-1, 2))[::-1], node.args["value"], node.output)

    @op("view.default", check=fits, quantized=SAME_SCALE)
    def reshape(self, node: Node, out: Writer) -> None:
        out.add("RESHAPE", [node.inputs[0], indices(node.output.shape)], node.output)

    @op("permute", check=has_axes, quantized=SAME_SCALE)
    def transpose(self, node: Node, out: Writer) -> None:
        order = [dim % len(node.output.shape) for dim in node.args["dims"]]
        out.add("TRANSPOSE", [node.inputs[0], indices(order)], node.output)

    @op("cat.default", check=fits, quantized=SAME_SCALE)
    def concatenation(self, node: Node, out: Writer) -> None:
        axis = node.args["dim"] % len(node.output.shape)
        out.add("CONCATENATION", node.inputs, node.output, "Concatenation", axis=axis)

    @op("slice.Tensor", check=lambda n: n.args["step"] == 1 and fits(n), quantized=SAME_SCALE)
    def slice(self, node: Node, out: Writer) -> None:
        x, dim, begin = node.inputs[0], node.args["dim"], [0] * len(node.output.shape)
        begin[dim] = range(x.shape[dim])[node.args["start"] :].start
        out.add("SLICE", [x, indices(begin), indices(node.output.shape)], node.output)

    @op("upsample_nearest2d.vec", check=enlarges, quantized=SAME_SCALE)
    def resize(self, node: Node, out: Writer) -> None:
        operands = [node.inputs[0], indices(node.output.shape[1:3])]
        out.add("RESIZE_NEAREST_NEIGHBOR", operands, node.output, "ResizeNearestNeighbor")

    def compile(self, graph: Graph) -> bytes:
        out = Writer()
        for node in graph.nodes:
            self.emit(node, out)
        return out.finish(graph)

    def load(self, blob: bytes, weights: Weights) -> Executor:
        model = Interpreter(model_content=blob)
        model.allocate_tensors()
        inputs, outputs = model.get_input_details(), model.get_output_details()

        def run(*given: torch.Tensor) -> list[torch.Tensor]:
            for place, tensor in zip(inputs, given, strict=True):
                model.set_tensor(place["index"], tensor.contiguous().numpy())
            model.invoke()
            return [torch.as_tensor(model.get_tensor(place["index"])) for place in outputs]

        return run


def code(node: Node) -> str:
    return CODES.get(family(node), family(node).upper())


def sliding(window: Window, **options: int) -> dict[str, int]:
    down, across = window.stride
    return {"padding": tflite.Padding.VALID, "strideH": down, "strideW": across, **options}


def bias(node: Node) -> Value:
    """LiteRT's convolutions need one, and beside 16 bits it has 64."""
    x, weight = node.args["input"].quantization, node.args["weight"].quantization
    dtype = torch.int64 if x.dtype == torch.int16 else torch.int32
    form = replace(weight, dtype=dtype, scale=x.scale * weight.scale, axis=0)
    data = node.args["bias"].data if node.args["bias"] else torch.zeros_like(form.scale)
    return constant(data.to(dtype), quantization=form)
