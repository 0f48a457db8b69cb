"""ONNX Runtime as an ExecuTorch backend.

Each partition becomes one ONNX model. Its weights go into the program's named data, and the model
refers to them as ONNX external data, so a weight that several delegates read is stored once.

    etbackend check examples/onnx_backend.py:OnnxBackend
    etbackend compare examples/onnx_backend.py:resnet50 -b examples/onnx_backend.py:OnnxBackend
"""

from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

from etbackend import Backend, Unsupported, op
from etbackend.backend import Executor, Graph, Node, Value, Weights

OPSET = helper.make_opsetid("", 20)
TYPES = {torch.float32: TensorProto.FLOAT, torch.int64: TensorProto.INT64}
UNARY = {
    f"aten.{name.lower()}.default": name
    for name in ("Abs", "Ceil", "Cos", "Exp", "Floor", "Log", "Neg", "Relu", "Sigmoid", "Sin")
} | {"aten.sqrt.default": "Sqrt", "aten.tanh.default": "Tanh", "aten.erf.default": "Erf"}
BINARY = {f"aten.{name.lower()}.Tensor": name for name in ("Add", "Sub", "Mul", "Div")}


class Builder:
    """One ONNX graph in the making."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.names: dict[Value, str] = {}

    def add(self, kind: str, *operands: Any, **attributes: Any) -> str:
        """Add an ONNX operator, and return the name of its result."""
        inputs, name = [self.name(operand) for operand in operands], f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def name(self, operand: Value | str | list[int] | float | None) -> str:
        """Return an operand's name. A number becomes a float32, and a list an int64 vector."""
        if isinstance(operand, Value):
            return self.names[operand]
        if operand is None or isinstance(operand, str):
            return operand or ""
        array = np.array(operand, np.int64 if isinstance(operand, list) else np.float32)
        self.initializers.append(numpy_helper.from_array(array, f"number_{len(self.initializers)}"))
        return self.initializers[-1].name

    def input(self, value: Value) -> onnx.ValueInfoProto:
        self.names[value] = f"input_{len(self.names)}"
        return describe(self.names[value], value)

    def weight(self, value: Value, key: str) -> None:
        name = self.names[value] = f"weight_{len(self.names)}"
        tensor = TensorProto(name=name, data_type=TYPES[value.dtype], dims=value.shape)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=key)
        self.initializers.append(tensor)


def describe(name: str, value: Value) -> onnx.ValueInfoProto:
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_value_info(name, TYPES[value.dtype], shape)


def floats(node: Node) -> bool | Unsupported:
    for value in (*node.inputs, node.output):
        if value.is_scalar:
            return Unsupported("it takes a size that is known only at run time")
        if value.nbytes == 0:
            return Unsupported("it has an empty tensor")
        is_index = value is node.args.get("indices")
        if value.dtype != (torch.int64 if is_index else torch.float32):
            return Unsupported(f"it computes in {value.dtype}, and only float32 is supported")
    return True


def plain_convolution(node: Node) -> bool | Unsupported:
    return Unsupported("it is transposed") if node.args["transposed"] else floats(node)


def plain_pooling(node: Node) -> bool | Unsupported:
    if node.args["ceil_mode"] or len(node.output.shape) != 4:
        return Unsupported("only batched pooling without ceil_mode is supported")
    return floats(node)


def has_dimensions(node: Node) -> bool | Unsupported:
    return floats(node) if node.inputs[0].shape else Unsupported("its input has no dimensions")


class OnnxBackend(Backend):
    """Compiles float32 partitions to ONNX, and runs them on ONNX Runtime's CPU provider."""

    legalize = True  # Batch and layer norms, attention, padding and more are made from these.

    @op(*UNARY, check=floats)
    def unary(self, node: Node, out: Builder) -> str:
        return out.add(UNARY[node.op], node.args["self"])

    @op(*BINARY, check=lambda node: node.args.get("alpha", 1) == 1 and floats(node))
    def binary(self, node: Node, out: Builder) -> str:
        return out.add(BINARY[node.op], node.args["self"], node.args["other"])

    @op("clamp.default", check=floats)
    def clip(self, node: Node, out: Builder) -> str:
        return out.add("Clip", *node.args.values())

    @op("mm.default", "bmm.default", check=floats)
    def matmul(self, node: Node, out: Builder) -> str:
        return out.add("MatMul", *node.inputs)

    @op("convolution", check=plain_convolution)
    def convolution(self, node: Node, out: Builder) -> str:
        args = node.args
        return out.add("Conv", *node.inputs, group=args["groups"], **window(node))

    @op("max_pool2d", check=plain_pooling)
    def max_pool(self, node: Node, out: Builder) -> str:
        kernel = node.args["kernel_size"]
        return out.add("MaxPool", node.args["self"], kernel_shape=kernel, **window(node))

    @op("mean.dim", check=has_dimensions)
    def mean(self, node: Node, out: Builder) -> str:
        args = node.args
        return out.add("ReduceMean", args["self"], args["dim"] or None, keepdims=args["keepdim"])

    @op("_softmax", check=has_dimensions)
    def softmax(self, node: Node, out: Builder) -> str:
        return out.add("Softmax", node.args["self"], axis=node.args["dim"])

    @op("permute", check=has_dimensions)
    def permute(self, node: Node, out: Builder) -> str:
        dims = node.args["dims"]
        return out.add("Transpose", node.args["self"], perm=[dim % len(dims) for dim in dims])

    @op("view.default", check=floats)
    def view(self, node: Node, out: Builder) -> str:
        return out.add("Reshape", node.args["self"], node.args["size"])

    @op("cat.default", check=floats)
    def cat(self, node: Node, out: Builder) -> str:
        return out.add("Concat", *node.inputs, axis=node.args["dim"])

    @op("slice.Tensor", check=floats)
    def slice(self, node: Node, out: Builder) -> str:
        x, dim, start, end, step = node.args.values()
        return out.add("Slice", x, [start or 0], [2**62 if end is None else end], [dim], [step])

    @op("embedding", check=floats)
    def embedding(self, node: Node, out: Builder) -> str:
        return out.add("Gather", *node.inputs)

    def compile(self, graph: Graph) -> bytes:
        builder = Builder()
        inputs = [builder.input(value) for value in graph.inputs]
        for value in graph.constants:
            builder.weight(value, graph.store(value.data))
        for node in graph.nodes:
            builder.names[node.output] = self.emit(node, builder)
        outputs = [describe(builder.add("Identity", value), value) for value in graph.outputs]
        body = helper.make_graph(builder.nodes, "partition", inputs, outputs, builder.initializers)
        return helper.make_model_gen_version(body, opset_imports=[OPSET]).SerializeToString()

    def load(self, blob: bytes, weights: Weights) -> Executor:
        graph = onnx.load_from_string(blob).graph
        keys = sorted({entry.value for t in graph.initializer for entry in t.external_data})
        data = [np.frombuffer(weights[key], np.uint8) for key in keys]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        if keys:
            options.add_external_initializers_from_files_in_memory(keys, data, list(map(len, data)))
        session = onnxruntime.InferenceSession(blob, options, ["CPUExecutionProvider"])
        names = [value.name for value in graph.input]

        def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
            feed = {name: x.contiguous().numpy() for name, x in zip(names, inputs, strict=True)}
            return [torch.from_numpy(result) for result in session.run(None, feed)]

        return run


def window(node: Node) -> dict[str, list[int]]:
    """Return the attributes that convolution and pooling share, with one entry per dimension."""
    rank, args = len(node.output.shape) - 2, node.args
    given = (args["stride"] or args["kernel_size"], args["padding"], args["dilation"])
    strides, padding, dilations = (sizes * (rank // len(sizes)) for sizes in given)
    return {"strides": strides, "pads": padding * 2, "dilations": dilations}


def resnet50() -> tuple[torch.nn.Module, tuple[torch.Tensor]]:
    """Return a pretrained model and an example input, as the command line takes them."""
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    return model, (torch.randn(1, 3, 224, 224),)
