"""`inspect()`: what a `.pte` holds, read without loading it."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from etbackend import _text, constraints, serialization
from etbackend._files import StrPath
from etbackend.backend import Backend
from etbackend.backend.device import PROGRAM_KEY
from etbackend.diagnostics.lookups import Lookups
from etbackend.diagnostics.report import Report
from etbackend.edges import Edges
from etbackend.errors import EtBackendError
from etbackend.runtime import integrity, pte

_KERNEL_CALL = 1  # In the union of instructions.
_PORTABLE = ("aten::", "dim_order_ops::", "executorch_prim::")
_ROOM = 128  # In the kernel registry, for the runtime's own operators and all the quantized ones.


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
    kernels: tuple[str, ...] | None = None
    """Those of ExecuTorch's that its C++ runtime may look up. None if there is no telling."""


@dataclass(frozen=True)
class FileEdge:
    """What the integers of an input or an output stand for."""

    name: str
    """Such as `input 0`."""
    dtype: str
    scale: float
    zero_point: int
    min: int
    max: int

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.dtype} from {self.min} to {self.max}, scale {self.scale!r}, "
            f"zero point {self.zero_point}"
        )


@dataclass(frozen=True)
class FileMethod:
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    arena_bytes: int
    delegates: tuple[FileDelegate, ...]
    host_operators: dict[str, int]
    host_tensors: tuple[FileTensor, ...]
    edges: tuple[FileEdge, ...] = ()

    def lines(self) -> Iterator[str]:
        yield f"{self.name}({', '.join(self.inputs)}) -> {', '.join(self.outputs)}"
        yield from (f"  {edge}" for edge in self.edges)
        more = ", and whatever the delegates allocate" if self.delegates else ""
        yield f"  working memory: {_text.size(self.arena_bytes)}{more}"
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
    kernels: tuple[str, ...] = ()
    """What a selective build needs: the host's kernels, and those that the delegates look up."""
    unknown_backends: tuple[str, ...] = ()
    """The backends whose blobs could not be read. `kernels` lacks any that those look up."""

    def __str__(self) -> str:
        weights = _text.size(sum(self.named_data.values()))
        keys = _text.count(len(self.named_data), "key")
        head = f"{_text.size(self.nbytes)}, of which {weights} is named data under {keys}"
        methods = (line for method in self.methods for line in method.lines())
        return "\n".join([head, *methods, *self._selective_build()])

    def _selective_build(self) -> Iterator[str]:
        yield f"selective build: {_text.count(len(self.kernels), 'kernel')}"
        if self.kernels:
            yield f"  -DEXECUTORCH_SELECT_OPS_LIST={','.join(self.kernels)}"
        if others := [name for name in self.kernels if not name.startswith(_PORTABLE)]:
            yield f"  -DMAX_KERNEL_NUM={len(self.kernels) + _ROOM}"
            yield (
                f"  The list selects among the portable kernels only. For {', '.join(others)}, "
                "also link the library that has each, such as quantized_ops_lib. It registers all "
                "its kernels, and the second option makes room for those. Add the number that any "
                "other library has."
            )
        for backend in self.unknown_backends:
            yield (
                f"  The blobs of {backend} are in a format that is unknown here, so any kernels "
                "that they look up are not listed. An etbackend.Backend can name them with "
                "@kernel_lookup."
            )


def inspect(
    path_or_bytes: StrPath | bytes,
    *,
    backends: Backend | Iterable[Backend] = (),
    data_path: StrPath | None = None,
) -> Contents:
    """List the methods, delegates and tensors of a `.pte`, and the kernels that it needs.

    It needs no compiler, and no backend has to be registered. A damaged weight is an error.

    Args:
        backends: To ask for their `@kernel_lookup`, beside those that are registered or installed.
        data_path: The `.ptd` that was saved with it, to check its weights too.
    """
    integrity.check(path_or_bytes, data_path)
    lookups = Lookups(backends)
    with pte.opened(path_or_bytes) as (program, data):
        sizes = [segment.Size() for segment in pte.items(program, "Segments")]
        named = {e.Key().decode(): sizes[e.SegmentIndex()] for e in pte.items(program, "NamedData")}
        named = {key: n for key, n in named.items() if key not in (constraints.KEY, PROGRAM_KEY)}
        numbers, nbytes = pte.edge_constants(program), len(data)
        plans = [p for p in pte.items(program, "ExecutionPlan") if p.Name().decode() not in numbers]
        methods = tuple(_method(plan, program, data, lookups, numbers) for plan in plans)
        kernels = {name for plan in plans for name in pte.operators(plan)}
    delegates = [delegate for method in methods for delegate in method.delegates]
    kernels.update(name for delegate in delegates for name in delegate.kernels or ())
    unknown = {delegate.backend for delegate in delegates if delegate.kernels is None}
    return Contents(nbytes, named, methods, tuple(sorted(kernels)), tuple(sorted(unknown)))


def _method(
    plan: Any, program: Any, data: Any, lookups: Lookups, constants: Mapping[str, float]
) -> FileMethod:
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
        delegates=tuple(_delegate(d, program, data, lookups) for d in pte.items(plan, "Delegates")),
        host_operators=dict(calls.most_common()),
        host_tensors=tuple(_host_tensors(plan)),
        edges=tuple(_edges(pte.edges_of(plan, constants))),
    )


def _edges(edges: Edges) -> Iterator[FileEdge]:
    for side, held in (("input", edges.inputs), ("output", edges.outputs)):
        for index, q in enumerate(held):
            if q:
                numbers = float(q.scale), int(q.zero_point), q.min, q.max
                yield FileEdge(f"{side} {index}", str(q.dtype).removeprefix("torch."), *numbers)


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


def _delegate(delegate: Any, program: Any, data: Any, lookups: Lookups) -> FileDelegate:
    backend_id, where = delegate.Id().decode(), delegate.Processed()
    if where.Location():
        blob = pte.segment(program, data, where.Index())
    else:
        blob = bytes(pte.items(program.BackendDelegateData(where.Index()), "Data"))
    graph = operators = tensors = None
    with contextlib.suppress(EtBackendError):  # Another format, whose contents we cannot see.
        graph = serialization.read(blob)
        operators = dict(Counter(node.op for node in graph.nodes).most_common())
        tensors = tuple(
            FileTensor(value.name, _text.signature(value.dtype, value.shape), value.nbytes)
            for value in (*graph.constants, *graph.state)
        )
    return FileDelegate(
        backend_id, len(blob), operators, tensors, lookups.kernels(backend_id, blob, graph)
    )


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
