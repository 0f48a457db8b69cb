"""Writes a `.tflite`, for `litert_backend.py`."""

from dataclasses import replace
from typing import Any

import flatbuffers
import numpy as np
import torch
from ai_edge_litert import schema_py_generated as tflite

from etbackend.backend import Graph, Node, Value, Window
from etbackend.quantization import activation_bounds

Values = list[Value] | tuple[Value, ...]
# The versions that have each operator in int8 and in int16, with the options used here.
VERSIONS = {
    "CONV_2D": (3, 4),
    "DEPTHWISE_CONV_2D": (3, 5),
    "FULLY_CONNECTED": (5, 7),
    "MUL": (3, 4),
}
VERSIONS |= {
    "LEAKY_RELU": (1, 2),
    "QUANTIZE": (1, 2),
    "SUB": (2, 5),
    "TRANSPOSE": (2, 5),
    "SUM": (2, 2),
}
VERSIONS |= dict.fromkeys(["HARD_SWISH", "RESHAPE"], (1, 1))
VERSIONS |= dict.fromkeys(
    ["GATHER", "MAXIMUM", "MINIMUM", "RESIZE_NEAREST_NEIGHBOR", "SLICE"], (2, 4)
)
USUAL_VERSIONS = 2, 3


def constant(data: torch.Tensor, **fields: Any) -> Value:
    return Value("constant", data.dtype, tuple(data.shape), is_constant=True, data=data, **fields)


def indices(numbers: Any) -> Value:
    return constant(torch.from_numpy(np.array(numbers, np.int32)))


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
        self.versions: dict[str, int] = {}

    def tensor(self, value: Value) -> int:
        if value not in self.tensors:
            self.tensors[value] = len(self.tensors)
            kind = getattr(tflite.TensorType, str(value.dtype).removeprefix("torch.").upper())
            tensor = tflite.TensorT(list(value.shape), kind, name=value.name)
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
        in_8_bits, in_16_bits = VERSIONS.get(code, USUAL_VERSIONS)
        self.needs(code, in_16_bits if result.dtype == torch.int16 else in_8_bits)

    def needs(self, code: str, version: int) -> None:
        self.versions[code] = max(version, self.versions.get(code, 1))

    def clamped(self, code: str, inputs: Values, node: Node, *kind: str, **options: Any) -> None:
        """Add an operator with its activation. Saturation alone usually does that."""
        low, high = activation_bounds(node)
        whole = torch.iinfo(node.output.dtype)
        limits = [("MAXIMUM", low)] if low > whole.min else []
        limits += [("MINIMUM", high)] if high < whole.max else []
        results = [*(replace(node.output) for _ in limits), node.output]
        self.add(code, inputs, results[0], *kind, **options)
        for (name, limit), x, result in zip(limits, results, results[1:], strict=False):
            bound = constant(torch.tensor(limit, dtype=x.dtype), quantization=x.quantization)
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
            code, version = getattr(tflite.BuiltinOperator, name), self.versions[name]
            self.model.operatorCodes += [tflite.OperatorCodeT(min(code, 127), None, version, code)]
        builder = AligningBuilder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())
