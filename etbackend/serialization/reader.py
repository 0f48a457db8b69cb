"""Bytes to a `Graph`, trusting nothing in them."""

import struct
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from etbackend.backend import Dim, Graph, Node, Quantization, Value, Weights
from etbackend.backend.schemes import Integers, Scheme
from etbackend.errors import EtBackendError, IncompatibleBlobError
from etbackend.serialization import format
from etbackend.serialization import graph_generated as fb

T = TypeVar("T")


def read(blob: bytes, weights: Weights | None = None) -> Graph:
    """Return the graph in a blob from `write`. Without `weights`, constants have no `data`.

    Raises:
        EtBackendError: If the blob is foreign, damaged or newer, or a weight is missing. For a
            newer one, it is an `IncompatibleBlobError`.
    """
    blob = bytes(blob)
    if len(blob) >= 8 and blob[4:8] != format.IDENTIFIER:
        raise EtBackendError(
            f"This blob was not written by etbackend.serialization: its identifier is "
            f"{blob[4:8]!r}, not {format.IDENTIFIER!r}. Load it with the backend that compiled it."
        )
    if len(blob) < 12 or zlib.crc32(blob[:-4]) != int.from_bytes(blob[-4:], "little"):
        raise _damaged("its checksum does not match, so it is truncated or corrupt")
    try:
        return _Reader(blob[:-4], weights).graph()
    except (struct.error, IndexError, KeyError, TypeError, ValueError) as error:
        raise _damaged("an offset, index or code in it is out of range") from error


def _damaged(reason: str) -> EtBackendError:
    return EtBackendError(f"This blob is damaged: {reason}. Copy or export the program again.")


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise _damaged(reason)


class _Reader:
    def __init__(self, buffer: bytes, weights: Weights | None) -> None:
        self.root = fb.Graph.GetRootAs(buffer)
        self.weights = weights
        # Tables can share their contents, so a small blob could describe an endless graph.
        self.budget = 4 * len(buffer)
        self.values: list[Value] = []
        self.defined: set[int] = set()

    def graph(self) -> Graph:
        root = self.root
        if root.Version() > format.VERSION:
            raise IncompatibleBlobError(
                f"This blob has format version {root.Version()}, which is newer than this "
                f"release reads ({format.VERSION}). Upgrade etbackend."
            )
        _require(root.Version() > 0, "it has no version")
        _require(root.NodesLength() <= format.MAX_NODES, "it has too many nodes")
        self.values = self.vector(root, "Values", self.value)
        pairs = self.vector(root, "State", lambda state: (state.Value(), state.Update()))
        inputs = self.vector(root, "Inputs", self.define)
        constants = self.vector(root, "Constants", lambda index: self.hold(index, constant=True))
        buffers = [self.hold(old, constant=False) for old, _ in pairs]
        nodes = self.vector(root, "Nodes", self.node)
        state = {old: self.use(new) for old, (_, new) in zip(buffers, pairs, strict=True)}
        for old, new in state.items():
            same = (old.dtype, old.shape, old.is_scalar) == (new.dtype, new.shape, new.is_scalar)
            _require(same, f"the state {old.name!r} changes its type")
        outputs = self.vector(root, "Outputs", self.use)
        return Graph(tuple(nodes), tuple(inputs), tuple(outputs), tuple(constants), state)

    def vector(self, table: Any, field: str, convert: Callable[[Any], T]) -> list[T]:
        length = getattr(table, f"{field}Length")()
        self.spend(length)
        return [convert(getattr(table, field)(index)) for index in range(length)]

    def text(self, raw: bytes | None) -> str:
        self.spend(len(raw or b"") // 32)
        return (raw or b"").decode()

    def spend(self, amount: int) -> None:
        self.budget -= amount
        _require(self.budget >= 0, "it describes more than its size can hold")

    def value(self, table: Any) -> Value:
        name, sizes = self.text(table.Name()), self.vector(table, "Sizes", int)
        rank = len(sizes)
        _require(
            rank <= format.MAX_RANK and min(sizes, default=0) >= 0, f"{name!r} has a bad shape"
        )
        symbols = self.vector(table, "Symbols", self.text) or [""] * rank
        order = self.vector(table, "DimOrder", int) or list(range(rank))
        _require(sorted(order) == list(range(rank)), f"{name!r} has a bad layout")
        shape = tuple(Dim(s, n) if s else n for s, n in zip(symbols, sizes, strict=True))
        value = Value(name, format.DTYPES[table.Dtype()], shape, tuple(order), table.IsScalar())
        largest = max(value.nbytes, *sizes, 0)
        _require(largest <= format.MAX_TENSOR_BYTES, f"{name!r} is larger than the limit")
        form = table.Quantization()
        return replace(value, quantization=self.quantization(form, value)) if form else value

    def quantization(self, table: Any, value: Value) -> Quantization:
        sizes, axis = value.max_shape, table.Axis() if table.Axis() >= 0 else None
        block_size = tuple(self.vector(table, "BlockSize", int)) or None
        shape = [] if axis is None else [sizes[axis]]
        if block_size:
            _require(min(block_size) > 0, f"{value.name!r} has bad blocks")
            shape = [whole // part for whole, part in zip(sizes, block_size, strict=True)]
        self.spend(table.ScalesLength() + table.ZeroPointsLength())
        scale = torch.tensor(np.reshape(table.ScalesAsNumpy(), shape), dtype=torch.float64)
        zero_point = torch.zeros(shape, dtype=torch.int64)
        if table.ZeroPointsLength():
            zero_point = torch.tensor(np.reshape(table.ZeroPointsAsNumpy(), shape))
        low, high, limits = table.Min(), table.Max(), torch.iinfo(value.dtype)
        is_usable = bool(scale.isfinite().all() and scale.gt(0).all())
        _require(
            is_usable and limits.min <= low < high <= limits.max, f"{value.name!r} has bad scales"
        )
        return Quantization(value.dtype, scale, zero_point, low, high, axis, block_size)

    def scheme(self, table: Any) -> Scheme:
        kinds = (table.Activations(), table.Weights(), table.Operand())
        fixed = (table.FixedScale(), table.FixedZeroPoint()) if table.FixedScale() else None
        try:
            activations, weights, operand = (each and self.integers(each) for each in kinds)
            dynamic, shares_scale, as_given = table.Dynamic(), table.SharesScale(), table.AsGiven()
            return Scheme(activations, weights, dynamic, shares_scale, fixed, operand, as_given)
        except EtBackendError as error:
            raise _damaged("it has a scheme that cannot be") from error

    def integers(self, table: Any) -> Integers:
        per: Any = self.text(table.Per())
        flags = table.IsSigned(), table.Symmetric(), table.Narrow()
        return Integers(table.Bits(), *flags, per, table.BlockSize() or None)

    def hold(self, index: int, constant: bool) -> Value:
        value, key = self.values[index], self.text(self.root.Values(index).DataKey())
        fixed = not value.is_dynamic and not value.is_scalar
        _require(fixed and bool(key or not constant), f"{value.name!r} has no stored value")
        data = None
        if not key:  # One element, repeated, so that a damaged size cannot exhaust memory here.
            data = torch.zeros((), dtype=value.dtype).expand(value.max_shape)
        elif self.weights is not None:
            try:
                data = self.weights.tensor(key, value.dtype, value.max_shape)
            except EtBackendError as error:
                raise EtBackendError(f"Cannot load {value.name!r}. {error}") from None
        self.values[index] = replace(value, is_constant=constant, data=data)
        return self.define(index)

    def define(self, index: int) -> Value:
        _require(index not in self.defined, f"{self.values[index].name!r} is defined twice")
        self.defined.add(index)
        return self.values[index]

    def use(self, index: int) -> Value:
        _require(index in self.defined, f"value {index} is read before it is defined")
        return self.values[index]

    def node(self, table: Any, is_part: bool = False) -> Node:
        op, name, module = (self.text(raw) for raw in (table.Op(), table.Name(), table.Module()))
        if table.PartsLength():
            _require(not is_part, "a pattern contains a pattern")
            parts = tuple(self.vector(table, "Parts", lambda part: self.node(part, is_part=True)))
            return replace(
                parts[0],
                op=op,
                outputs=parts[-1].outputs,
                name=name,
                module=module,
                parts=parts,
                channels_last=any(part.channels_last for part in parts),
            )
        args = self.vector(table, "Arguments", lambda a: (self.text(a.Name()), self.argument(a)))
        outputs = self.vector(table, "Outputs", self.define)
        _require(bool(outputs), f"{name!r} has no result")
        node = Node(
            op, dict(args), tuple(outputs), name, module, channels_last=table.ChannelsLast()
        )
        if scheme := table.Scheme():
            return replace(node, scheme=self.scheme(scheme), least_scale=table.LeastScale())
        return node

    def argument(self, table: Any, in_list: bool = False) -> Any:
        kind, integer = table.Kind(), table.Integer()
        if kind in (fb.Kind.List, fb.Kind.Complex):
            _require(not in_list, "a list contains a list")
            items = self.vector(table, "Items", lambda item: self.argument(item, in_list=True))
            return items if kind == fb.Kind.List else complex(*items)
        readers: dict[int, Callable[[], Any]] = {
            fb.Kind.Null: lambda: None,
            fb.Kind.Value: lambda: self.use(integer),
            fb.Kind.Bool: lambda: bool(integer),
            fb.Kind.Int: lambda: integer,
            fb.Kind.Float: table.Real,
            fb.Kind.String: lambda: self.text(table.Text()),
            fb.Kind.DType: lambda: format.DTYPES[integer],
            fb.Kind.MemoryFormat: lambda: dict(enumerate(format.MEMORY_FORMATS))[integer],
            fb.Kind.Layout: lambda: torch.strided,
            fb.Kind.Device: lambda: torch.device("cpu"),
        }
        return readers[kind]()
