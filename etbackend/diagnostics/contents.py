"""`inspect()`: what a `.pte` holds, read without loading it."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from etbackend import _text, constraints, serialization
from etbackend._files import StrPath
from etbackend.diagnostics.report import Report
from etbackend.errors import EtBackendError
from etbackend.runtime import pte

_KERNEL_CALL = 1  # In the union of instructions.


@dataclass(frozen=True)
class FileTensor:
    name: str
    """Empty for most of the host's, whose names ExecuTorch does not save."""
    type: str
    nbytes: int


@dataclass(frozen=True)
class FileDelegate:
    backend: str
    blob_bytes: int
    operators: dict[str, int] | None
    """None, like `tensors`, unless the blob is in the format of `etbackend.serialization`."""
    tensors: tuple[FileTensor, ...] | None


@dataclass(frozen=True)
class FileMethod:
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    arena_bytes: int
    delegates: tuple[FileDelegate, ...]
    host_operators: dict[str, int]
    host_tensors: tuple[FileTensor, ...]

    def lines(self) -> Iterator[str]:
        yield f"{self.name}({', '.join(self.inputs)}) -> {', '.join(self.outputs)}"
        yield f"  working memory: {_text.size(self.arena_bytes)}"
        yield from _section("host", self.host_operators, self.host_tensors)
        for number, delegate in enumerate(self.delegates):
            title = f"delegate {number}, {delegate.backend}, {_text.size(delegate.blob_bytes)} blob"
            yield from _section(title, delegate.operators, delegate.tensors or ())


@dataclass(frozen=True)
class Contents(Report):
    """The result of `inspect`."""

    nbytes: int
    named_data: dict[str, int]
    """The size of each entry that is in this file, rather than in a `.ptd`."""
    methods: tuple[FileMethod, ...]

    def __str__(self) -> str:
        weights = _text.size(sum(self.named_data.values()))
        keys = _text.count(len(self.named_data), "key")
        head = f"{_text.size(self.nbytes)}, of which {weights} is named data under {keys}"
        return "\n".join([head, *(line for method in self.methods for line in method.lines())])


def inspect(path_or_bytes: StrPath | bytes) -> Contents:
    """List the methods, delegates and tensors of a `.pte`. No backend needs to be registered."""
    with pte.opened(path_or_bytes) as (program, data):
        sizes = [segment.Size() for segment in pte.items(program, "Segments")]
        named = {e.Key().decode(): sizes[e.SegmentIndex()] for e in pte.items(program, "NamedData")}
        named.pop(constraints.KEY, None)
        plans = pte.items(program, "ExecutionPlan")
        return Contents(len(data), named, tuple(_method(plan, program, data) for plan in plans))


def _method(plan: Any, program: Any, data: Any) -> FileMethod:
    def types(field: str) -> tuple[str, ...]:
        return tuple(_type(pte.tensor_type(plan.Values(i))) for i in pte.items(plan, field))

    names = pte.operators(plan)
    calls = Counter[str]()
    for chain in pte.items(plan, "Chains"):
        for instruction in pte.items(chain, "Instructions"):
            if instruction.InstrArgsType() == _KERNEL_CALL:
                calls[names[pte.member(instruction.InstrArgs(), "KernelCall").OpIndex()]] += 1
    return FileMethod(
        name=plan.Name().decode(),
        inputs=types("Inputs"),
        outputs=types("Outputs"),
        arena_bytes=sum(pte.items(plan, "NonConstBufferSizes")),
        delegates=tuple(_delegate(d, program, data) for d in pte.items(plan, "Delegates")),
        host_operators=dict(calls.most_common()),
        host_tensors=tuple(_host_tensors(plan)),
    )


def _type(tensor: pte.TensorType | None) -> str:
    if tensor is None:
        return "scalar"
    return "at most " * tensor.is_dynamic + _text.signature(tensor.dtype, tensor.sizes)


def _host_tensors(plan: Any) -> Iterator[FileTensor]:
    for value in pte.items(plan, "Values"):
        if kind := pte.tensor_type(value):
            tensor = pte.member(value.Val(), "Tensor")
            extra = tensor.ExtraTensorInfo()
            name = (extra and extra.FullyQualifiedName()) or b""
            if name or tensor.DataBufferIdx():
                size = math.prod(kind.sizes) * kind.dtype.itemsize
                yield FileTensor(name.decode(), _type(kind), size)


def _delegate(delegate: Any, program: Any, data: Any) -> FileDelegate:
    where = delegate.Processed()
    if where.Location():
        blob = pte.segment(program, data, where.Index())
    else:
        blob = bytes(pte.items(program.BackendDelegateData(where.Index()), "Data"))
    operators = tensors = None
    with contextlib.suppress(EtBackendError):  # Another format, whose contents we cannot see.
        graph = serialization.read(blob)
        operators = dict(Counter(node.op for node in graph.nodes).most_common())
        tensors = tuple(
            FileTensor(value.name, _text.signature(value.dtype, value.shape), value.nbytes)
            for value in (*graph.constants, *graph.state)
        )
    return FileDelegate(delegate.Id().decode(), len(blob), operators, tensors)


def _section(
    title: str, operators: dict[str, int] | None, tensors: tuple[FileTensor, ...]
) -> Iterator[str]:
    if operators is None:
        yield f"  {title}"
        return
    size = _text.size(sum(tensor.nbytes for tensor in tensors))
    counts = _text.count(sum(operators.values()), "operator"), _text.count(len(tensors), "tensor")
    yield f"  {title}: {counts[0]}, {counts[1]} ({size})"
    for tensor in sorted(tensors, key=lambda tensor: -tensor.nbytes)[:5]:
        yield f"    {tensor.name or '(unnamed)'}: {tensor.type}, {_text.size(tensor.nbytes)}"
