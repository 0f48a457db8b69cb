"""LiteRT's int8 kernels as an ExecuTorch backend. It needs `pip install ai-edge-litert`.

Each partition becomes one complete `.tflite`, which an NPU's compiler such as Arm's Vela can take
from there. The quantizer, the integer nodes and NHWC all follow from the declarations.
"""

from dataclasses import replace
from typing import Any

import flatbuffers
import numpy as np
import torch
from ai_edge_litert import schema_py_generated as tflite
from ai_edge_litert.interpreter import Interpreter

from etbackend import Backend, Unsupported, op, pattern
from etbackend.backend import Executor, Graph, Node, Value, Weights, Window
from etbackend.quantization import INT8, RESCALE, activation_bounds

Values = list[Value] | tuple[Value, ...]
SAME_SCALE = INT8.shared()
CLAMPS = ["relu", "relu6", "hardtanh", "clamp.default"]
ARITHMETIC = ["add.Tensor", "sub.Tensor", "mul.Tensor"]
TYPES = {torch.int8: tflite.TensorType.INT8, torch.int32: tflite.TensorType.INT32}
# By how many bits a result can be finer than its operands. Then the kernels overflow or abort.
REACH = {"convolution": 8, "linear": 8, "add": 6, "sub": 18, "mul": 15, "hardswish": 7}
# The versions that have these operators in int8, with the options used here. The others are at 2.
VERSIONS = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 5, "MUL": 3}
VERSIONS |= dict.fromkeys(["HARD_SWISH", "LEAKY_RELU", "QUANTIZE", "RESHAPE"], 1)
UNARY = {"sigmoid": "LOGISTIC", "tanh": "TANH", "hardswish": "HARD_SWISH"}


def fits(node: Node) -> bool | Unsupported:
    for value in (*node.inputs, node.output):
        if value.is_dynamic or value.is_scalar or 0 in value.shape or len(value.shape) > 4:
            return Unsupported("only static tensors of up to four dimensions are supported")
        if not value.quantization:
            return Unsupported(f"it computes in {value.dtype}")
    scales = [value.quantization.scale.max() for value in node.inputs]
    is_product = "weight" in node.args or family(node) == "mul"
    largest = scales[0] * scales[:2][-1] if is_product else max(scales)
    is_near = largest < 2 ** REACH.get(family(node), 22) * node.output.quantization.scale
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


class LiteRtBackend(Backend):
    legalize = channels_last = True
    channels_last_operators = ("upsample_nearest2d.vec",)
    depthwise_layout = "IHWO"

    @op("convolution", check=weighted, quantized=INT8)
    @pattern("convolution", CLAMPS, check=weighted, quantized=INT8)
    def convolution(self, node: Node, out: "Writer") -> None:
        args, window = node.args, Window.of(node)
        operands = [out.framed(args["input"], window), args["weight"], bias(node)]
        options = sliding(window)
        options["dilationHFactor"], options["dilationWFactor"] = window.dilation
        if 1 < args["groups"] == args["input"].shape[3]:
            options["depthMultiplier"] = node.output.shape[3] // args["groups"]
            out.clamped("DEPTHWISE_CONV_2D", operands, node, "DepthwiseConv2D", **options)
        else:
            out.clamped("CONV_2D", operands, node, "Conv2D", **options)
            out.versions |= {"CONV_2D": 6} if args["groups"] > 1 else {}

    @op("linear", check=weighted, quantized=INT8)
    @pattern("linear", CLAMPS, check=weighted, quantized=INT8)
    def linear(self, node: Node, out: "Writer") -> None:
        operands = [node.args["input"], node.args["weight"], bias(node)]
        out.clamped("FULLY_CONNECTED", operands, node, "FullyConnected", keepNumDims=True)

    @op(*ARITHMETIC, check=two_tensors, quantized=INT8)
    @pattern(ARITHMETIC, CLAMPS, check=two_tensors, quantized=INT8)
    def arithmetic(self, node: Node, out: "Writer") -> None:
        out.clamped(family(node).upper(), node.inputs, node, family(node).title())

    @op("max_pool2d", "avg_pool2d", check=pools, quantized=SAME_SCALE)
    def pool(self, node: Node, out: "Writer") -> None:
        window = Window.of(node)
        code, fill = ("MAX_POOL_2D", -np.inf) if "max" in node.op else ("AVERAGE_POOL_2D", 0)
        options = sliding(window, filterHeight=window.kernel[0], filterWidth=window.kernel[1])
        out.add(code, [out.framed(node.inputs[0], window, fill)], node.output, "Pool2D", **options)

    @op("mean.dim", check=averages, quantized=INT8)
    def mean(self, node: Node, out: "Writer") -> None:
        x, rank = node.inputs[0], len(node.inputs[0].shape)
        axes = sorted(dim % rank for dim in node.args["dim"] or range(rank))
        out.add("MEAN", [x, indices(axes)], node.output, "Reducer", keepDims=node.args["keepdim"])

    @op(*CLAMPS, RESCALE, check=fits, quantized=INT8)
    def rescale(self, node: Node, out: "Writer") -> None:
        out.clamped("QUANTIZE", node.inputs, node)

    @op("hardswish", check=fits, quantized=INT8)
    @op("sigmoid", check=fits, quantized=INT8.fixed(1 / 256, -128))
    @op("tanh", check=fits, quantized=INT8.fixed(1 / 128, 0))
    def activation(self, node: Node, out: "Writer") -> None:
        out.add(UNARY[family(node)], node.inputs, node.output)

    @op("gelu", check=fits, quantized=INT8)
    def gelu(self, node: Node, out: "Writer") -> None:
        is_tanh = node.args["approximate"] == "tanh"
        out.add("GELU", node.inputs, node.output, "Gelu", approximate=is_tanh)

    @op("leaky_relu", check=fits, quantized=INT8)
    def leaky_relu(self, node: Node, out: "Writer") -> None:
        slope = node.args["negative_slope"]
        out.add("LEAKY_RELU", node.inputs, node.output, "LeakyRelu", alpha=slope)

    @op("_softmax", check=softens, quantized=INT8.fixed(1 / 256, -128))
    def softmax(self, node: Node, out: "Writer") -> None:
        out.add("SOFTMAX", node.inputs, node.output, "Softmax", beta=1.0)

    @op("constant_pad_nd", check=pads, quantized=SAME_SCALE)
    def pad(self, node: Node, out: "Writer") -> None:
        sizes = [*node.args["pad"], *[0] * 8][: 2 * len(node.output.shape)]
        out.pad(node.inputs[0], np.reshape(sizes, (-1, 2))[::-1], node.args["value"], node.output)

    @op("view.default", check=fits, quantized=SAME_SCALE)
    def reshape(self, node: Node, out: "Writer") -> None:
        out.add("RESHAPE", [node.inputs[0], indices(node.output.shape)], node.output)

    @op("permute", check=has_axes, quantized=SAME_SCALE)
    def transpose(self, node: Node, out: "Writer") -> None:
        order = [dim % len(node.output.shape) for dim in node.args["dims"]]
        out.add("TRANSPOSE", [node.inputs[0], indices(order)], node.output)

    @op("cat.default", check=fits, quantized=SAME_SCALE)
    def concatenation(self, node: Node, out: "Writer") -> None:
        axis = node.args["dim"] % len(node.output.shape)
        out.add("CONCATENATION", node.inputs, node.output, "Concatenation", axis=axis)

    @op("slice.Tensor", check=lambda n: n.args["step"] == 1 and fits(n), quantized=SAME_SCALE)
    def slice(self, node: Node, out: "Writer") -> None:
        x, dim, begin = node.inputs[0], node.args["dim"], [0] * len(node.output.shape)
        begin[dim] = range(x.shape[dim])[node.args["start"] :].start
        out.add("SLICE", [x, indices(begin), indices(node.output.shape)], node.output)

    @op("upsample_nearest2d.vec", check=enlarges, quantized=SAME_SCALE)
    def resize(self, node: Node, out: "Writer") -> None:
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


def family(node: Node) -> str:
    return node.op.split(".")[1]


def sliding(window: Window, **options: int) -> dict[str, int]:
    down, across = window.stride
    return {"padding": tflite.Padding.VALID, "strideH": down, "strideW": across, **options}


def constant(data: torch.Tensor, **fields: Any) -> Value:
    return Value("constant", data.dtype, tuple(data.shape), is_constant=True, data=data, **fields)


def indices(numbers: Any) -> Value:
    return constant(torch.from_numpy(np.array(numbers, np.int32)))


def bias(node: Node) -> Value:  # LiteRT's convolutions need one.
    x, weight = node.args["input"].quantization, node.args["weight"].quantization
    form = replace(weight, dtype=torch.int32, scale=x.scale * weight.scale, axis=0)
    return node.args["bias"] or constant(torch.zeros_like(form.scale).int(), quantization=form)


class AligningBuilder(flatbuffers.Builder):
    def CreateNumpyVector(self, x: np.ndarray) -> int:
        self.Prep(16, x.nbytes)  # LiteRT's kernels read a buffer in place, 16 bytes at a time.
        return super().CreateNumpyVector(x)


class Writer:
    """Collects the tables of one `.tflite`."""

    def __init__(self) -> None:
        self.graph = tflite.SubGraphT(tensors=[], operators=[])
        self.model = tflite.ModelT(3, [], [self.graph], "etbackend", [tflite.BufferT()])
        self.tensors: dict[Value, int] = {}
        self.codes: dict[str, int] = {}
        self.versions = dict(VERSIONS)

    def tensor(self, value: Value) -> int:
        if value not in self.tensors:
            self.tensors[value] = len(self.tensors)
            tensor = tflite.TensorT(list(value.shape), TYPES[value.dtype], name=value.name)
            if value.is_constant:
                tensor.buffer = len(self.model.buffers)
                self.model.buffers.append(tflite.BufferT(value.data.numpy().reshape(-1).view("u1")))
            if found := value.quantization:
                tensor.quantization = tflite.QuantizationParametersT(
                    scale=found.scale.reshape(-1).float().numpy(),
                    zeroPoint=found.zero_point.reshape(-1).numpy(),
                    quantizedDimension=found.axis or 0,
                )
            self.graph.tensors.append(tensor)
        return self.tensors[value]

    def add(self, code: str, inputs: Values, result: Value, kind: str = "", **options: Any) -> None:
        operator = tflite.OperatorT(self.codes.setdefault(code, len(self.codes)))
        operator.inputs, operator.outputs = list(map(self.tensor, inputs)), [self.tensor(result)]
        if kind:
            operator.builtinOptionsType = getattr(tflite.BuiltinOptions, f"{kind}Options")
            operator.builtinOptions = getattr(tflite, f"{kind}OptionsT")(**options)
        self.graph.operators.append(operator)

    def clamped(self, code: str, inputs: Values, node: Node, *kind: str, **options: Any) -> None:
        """Add an operator with its activation. Saturation alone usually does that."""
        low, high = activation_bounds(node)
        limits = [("MAXIMUM", low)] * (low > -128) + [("MINIMUM", high)] * (high < 127)
        results = [*(replace(node.output) for _ in limits), node.output]
        self.add(code, inputs, results[0], *kind, **options)
        for (name, limit), x, result in zip(limits, results, results[1:], strict=False):
            bound = constant(torch.tensor(limit, dtype=torch.int8), quantization=x.quantization)
            self.add(name, [x, bound], result)

    def pad(self, x: Value, sizes: Any, fill: float, result: Value) -> None:
        filler = constant(x.quantization.quantize(fill), quantization=x.quantization)
        fillers = [] if filler.data == x.quantization.zero_point else [filler]
        self.add("PADV2" if fillers else "PAD", [x, indices(sizes), *fillers], result)

    def framed(self, x: Value, window: Window, fill: float = 0) -> Value:
        """Return an image with the padding that a window reads."""
        sizes = np.array([(0, 0), *window.padding, (0, 0)])
        if not sizes.any():
            return x
        shape = tuple((sizes.sum(1) + x.shape).tolist())
        result = Value(f"{x.name}_padded", x.dtype, shape, quantization=x.quantization)
        self.pad(x, sizes, fill, result)
        return result

    def finish(self, graph: Graph) -> bytes:
        self.graph.inputs = list(map(self.tensor, graph.inputs))
        self.graph.outputs = list(map(self.tensor, graph.outputs))
        for name in self.codes:
            code, version = getattr(tflite.BuiltinOperator, name), self.versions.get(name, 2)
            self.model.operatorCodes += [tflite.OperatorCodeT(min(code, 127), None, version, code)]
        builder = AligningBuilder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())
