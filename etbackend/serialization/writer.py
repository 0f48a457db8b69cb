"""A `Graph` to bytes."""

import struct
import zlib
from collections.abc import Sequence
from typing import Any

import flatbuffers
import torch

from etbackend._ir import tensors
from etbackend.backend import Dim, Graph, Node, Quantization, Value
from etbackend.backend.schemes import Integers, Scheme
from etbackend.errors import EtBackendError
from etbackend.serialization import format
from etbackend.serialization import graph_generated as fb


def write(graph: Graph) -> bytes:
    """Return the blob for `graph`, and put its constants in named data with `graph.store`."""
    return seal(_Writer(graph).write())


def seal(buffer: bytes) -> bytes:
    """Return `buffer` with its checksum after it."""
    return buffer + struct.pack("<I", zlib.crc32(buffer))


def why_not_writable(node: Node) -> str | None:
    """Return why the format cannot hold `node`, or None if it can."""
    for value in (*node.inputs, *node.outputs):
        if value.dtype not in format.DTYPE_CODES:
            return f"{value.dtype} is not a dtype that ExecuTorch runs"
        if len(value.shape) > format.MAX_RANK or value.nbytes > format.MAX_TENSOR_BYTES:
            return f"{value} is beyond the format's limits on rank and size"
    return None


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.builder = flatbuffers.Builder(1024)
        self.arguments: dict[object, int] = {}  # Most of them recur.
        parts = [part for node in graph.nodes for part in node.operators]
        if len(parts) > format.MAX_NODES:
            raise EtBackendError(f"A partition can have at most {format.MAX_NODES} operators.")
        self.version = max([format.FIRST_VERSION, *(format.SINCE.get(p.op, 0) for p in parts)])
        in_integers = [part for part in parts if part.scheme]
        if in_integers:
            self.version = max(self.version, format.INTEGER_NODES_SINCE)
        self.scaled = {x for part in in_integers for x in (*part.inputs, *part.outputs)}
        self.schemes = {s: self.scheme(s) for s in dict.fromkeys(p.scheme for p in parts) if s}
        read = [*(x for part in parts for x in part.inputs), *graph.outputs, *graph.state.values()]
        # An emitter may have replaced an integer weight with constants of its own.
        given = (value for value in graph.constants if not value.quantization)
        held = {*given, *(value for value in read if value.is_constant)}
        self.constants = [x for x in dict.fromkeys([*graph.constants, *read]) if x in held]
        computed = (value for part in parts for value in part.outputs)
        values = (*graph.inputs, *self.constants, *graph.state, *computed)
        self.index = {value: number for number, value in enumerate(values)}

    def write(self) -> bytes:
        builder, graph = self.builder, self.graph
        values = self.tables([self.value(value) for value in self.index])
        nodes = self.tables([self.node(node) for node in graph.nodes])
        inputs, outputs = self.indices(graph.inputs), self.indices(graph.outputs)
        constants = self.indices(self.constants)
        fb.GraphStartStateVector(builder, len(graph.state))
        for old, new in reversed(list(graph.state.items())):
            fb.CreateState(builder, self.index[old], self.index[new])
        state = builder.EndVector()
        root = self.table(
            "Graph",
            Version=self.version,
            Values=values,
            Nodes=nodes,
            Inputs=inputs,
            Outputs=outputs,
            Constants=constants,
            State=state,
        )
        builder.Finish(root, format.IDENTIFIER)
        return bytes(builder.Output())

    def value(self, value: Value) -> int:
        fields = {}
        if value.is_dynamic:
            names = (size.name if isinstance(size, Dim) else "" for size in value.shape)
            fields["Symbols"] = self.tables([self.text(name) for name in names])
        if value.dim_order != tuple(sorted(value.dim_order)):
            fields["DimOrder"] = self.numbers("B", value.dim_order)
        if value.data is not None and (value.is_constant or not tensors.is_blank(value.data)):
            fields["DataKey"] = self.text(self.graph.store(value.data))
        if value.quantization and value in self.scaled:
            fields["Quantization"] = self.quantization(value.quantization)
        return self.table(
            "Value",
            Sizes=self.numbers("q", value.max_shape),
            Name=self.text(value.name),
            **fields,
            Dtype=format.DTYPE_CODES[value.dtype],
            IsScalar=value.is_scalar,
        )

    def quantization(self, form: Quantization) -> int:
        vectors = {"Scales": form.scale}
        if form.zero_point.any():
            vectors["ZeroPoints"] = form.zero_point
        if form.block_size:
            vectors["BlockSize"] = torch.tensor(form.block_size)
        held = {k: self.builder.CreateNumpyVector(x.flatten().numpy()) for k, x in vectors.items()}
        axis = -1 if form.axis is None else form.axis
        return self.table("Quantization", **held, Min=form.min, Max=form.max, Axis=axis)

    def scheme(self, scheme: Scheme) -> int:
        kinds = {
            "Activations": scheme.activations,
            "Weights": scheme.weights,
            "Operand": scheme.operand,
        }
        scale, zero_point = scheme.fixed_output or (0, 0)
        return self.table(
            "Scheme",
            **{name: self.integers(each) for name, each in kinds.items() if each},
            FixedScale=scale,
            FixedZeroPoint=zero_point,
            Dynamic=scheme.dynamic,
            SharesScale=scheme.shares_scale,
            AsGiven=scheme.as_given,
        )

    def integers(self, integers: Integers) -> int:
        return self.table(
            "Integers",
            Per=self.text(integers.per),
            BlockSize=integers.block_size or 0,
            Bits=integers.bits,
            IsSigned=integers.signed,
            Symmetric=integers.symmetric,
            Narrow=integers.narrow,
        )

    def node(self, node: Node) -> int:
        fields: dict[str, Any]
        if node.parts:
            fields = {"Parts": self.tables([self.node(part) for part in node.parts])}
        elif reason := why_not_writable(node):
            raise EtBackendError(f"Cannot write {node.op}: {reason}. Refuse it in a check.")
        else:
            arguments = self.tables([self.argument(*item) for item in node.args.items()])
            fields = {"Arguments": arguments, "Outputs": self.indices(node.outputs)}
            fields["ChannelsLast"] = node.channels_last
            if node.scheme:
                fields["Scheme"] = self.schemes[node.scheme]
            if node.scheme and node.least_scale is not None:
                fields["LeastScale"] = node.least_scale
        texts = {"Op": node.op, "Name": node.name, "Module": node.module}
        return self.table("Node", **{key: self.text(text) for key, text in texts.items()}, **fields)

    def argument(self, name: str | None, given: Any) -> int:
        items = given if isinstance(given, list | tuple) else [given]
        key = name, repr(given), *(item for item in items if isinstance(item, Value))
        if key not in self.arguments:
            named = {"Name": self.text(name)} if name else {}
            self.arguments[key] = self.table("Argument", **self.payload(given), **named)
        return self.arguments[key]

    def payload(self, given: Any) -> dict[str, Any]:
        match given:
            case None:
                return {}
            case Value():
                return {"Integer": self.index[given], "Kind": fb.Kind.Value}
            case bool():
                return {"Integer": int(given), "Kind": fb.Kind.Bool}
            case int():
                return {"Integer": given, "Kind": fb.Kind.Int}
            case float():
                return {"Real": given, "Kind": fb.Kind.Float}
            case complex():
                return {**self.payload([given.real, given.imag]), "Kind": fb.Kind.Complex}
            case str():
                return {"Text": self.text(given), "Kind": fb.Kind.String}
            case list() | tuple():
                items = self.tables([self.argument(None, item) for item in given])
                return {"Items": items, "Kind": fb.Kind.List}
            case torch.dtype():
                return {"Integer": format.DTYPE_CODES[given], "Kind": fb.Kind.DType}
            case torch.memory_format():
                return {"Integer": format.MEMORY_FORMATS.index(given), "Kind": fb.Kind.MemoryFormat}
            case torch.strided:
                return {"Kind": fb.Kind.Layout}
            case torch.device():
                return {"Kind": fb.Kind.Device}
        raise EtBackendError(f"The format cannot hold the argument {given!r}. Refuse its operator.")

    def table(self, kind: str, **fields: Any) -> int:
        getattr(fb, f"{kind}Start")(self.builder)
        for field, value in fields.items():
            self.builder.ForceDefaults(field == "Real")  # -0.0 equals the default.
            getattr(fb, f"{kind}Add{field}")(self.builder, value)
        return getattr(fb, f"{kind}End")(self.builder)

    def text(self, text: str) -> int:
        return self.builder.CreateSharedString(text)

    def tables(self, offsets: Sequence[int]) -> int:
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return self.builder.EndVector()

    def indices(self, values: Sequence[Value]) -> int:
        return self.numbers("I", [self.index[value] for value in values])

    def numbers(self, code: str, numbers: Sequence[int]) -> int:
        builder, width = self.builder, struct.calcsize(f"<{code}")
        prepend = {"B": builder.PrependUint8, "I": builder.PrependUint32, "q": builder.PrependInt64}
        builder.StartVector(width, len(numbers), width)
        for number in reversed(numbers):
            prepend[code](number)
        return builder.EndVector()
