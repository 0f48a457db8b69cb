"""The data in an `Explanation`, and its text form."""

from collections.abc import Iterator
from dataclasses import dataclass

from etbackend import _text

_SHOWN = 8  # Rows of each table in the text. The data and the page have them all.


@dataclass(frozen=True)
class Operation:
    name: str
    op: str
    module: str
    source: str | None
    reason: str | None
    """Why it is on the host, or None if it was delegated."""


@dataclass(frozen=True)
class Block:
    """Operators that run one after another in one place."""

    delegate: int | None
    """None for the host."""
    body: int
    """0 for the method's own graph, and then the bodies of its control flow."""
    operations: tuple[Operation, ...]


@dataclass(frozen=True)
class Cut:
    """What one block passes to another on each call. The ends index `Method.blocks`."""

    source: int
    target: int
    tensors: int
    nbytes: int


@dataclass(frozen=True)
class Delegate:
    number: int
    backend: str
    operators: int
    input_bytes: int
    output_bytes: int
    weight_bytes: int
    blob_bytes: int

    def row(self) -> list[object]:
        sizes = (self.input_bytes, self.output_bytes, self.weight_bytes, self.blob_bytes)
        return [self.number, self.backend, self.operators, *map(_text.size, sizes)]


DELEGATE_COLUMNS = ("delegate", "backend", "operators", "in", "out", "weights", "blob")


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: str
    nbytes: int
    is_state: bool
    delegates: tuple[int, ...]
    """The delegates that own it."""
    on_host: bool
    reason: str

    def row(self) -> list[object]:
        numbers = ", ".join(map(str, self.delegates))
        owners = ["host"] * self.on_host + [f"delegate {numbers}"] * bool(numbers)
        return [self.name, self.type, _text.size(self.nbytes), " and ".join(owners), self.reason]


TENSOR_COLUMNS = ("tensor", "type", "size", "owner", "why")


@dataclass(frozen=True)
class Refusal:
    """All the operators that stayed on the host for one reason."""

    reason: str
    count: int
    ops: dict[str, int]
    sources: tuple[str, ...]

    def operators(self) -> str:
        return ", ".join(f"{op} x{count}" if count > 1 else op for op, count in self.ops.items())


@dataclass(frozen=True)
class Advice:
    """What delegating one more operator would gain. A negative gain is a cost."""

    op: str
    nodes: int
    delegates_saved: int
    bytes_saved: int

    def __str__(self) -> str:
        delegates = _text.count(abs(self.delegates_saved), "delegate")
        return (
            f"{self.op}: {_text.count(self.nodes, 'more node')}, "
            f"{delegates} {'fewer' if self.delegates_saved >= 0 else 'more'}, "
            f"{_text.size(abs(self.bytes_saved))} {'less' if self.bytes_saved >= 0 else 'more'} "
            "across cuts"
        )


@dataclass(frozen=True)
class Method:
    name: str
    delegates: tuple[Delegate, ...]
    blocks: tuple[Block, ...]
    cuts: tuple[Cut, ...]
    tensors: tuple[StoredTensor, ...]
    """Largest first."""
    refusals: tuple[Refusal, ...]
    advice: tuple[Advice, ...]
    """What the host cannot run, and then the greatest gain."""
    unrunnable: tuple[Refusal, ...] = ()
    """The host's operators that have no kernel in the installed runtime, one to an entry."""

    def summary(self) -> str:
        total = sum(len(block.operations) for block in self.blocks)
        taken = sum(delegate.operators for delegate in self.delegates)
        owned = sum(bool(tensor.delegates) for tensor in self.tensors)
        return (
            f"{taken:,} of {_text.count(total, 'operator')} in "
            f"{_text.count(len(self.delegates), 'delegate')}, "
            f"which own{'s' * (len(self.delegates) == 1)} {owned:,} of "
            f"{_text.count(len(self.tensors), 'tensor')}"
        )

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        for entry in self.unrunnable:
            yield f"{self.name} will not load: the host has no kernel for {entry.operators()}."
            yield f"  It is there because {entry.reason}."
            yield from (f"    {source}" for source in entry.sources[:3])
        yield f"{self.name}: {self.summary()}"
        yield from _table(DELEGATE_COLUMNS, [delegate.row() for delegate in self.delegates])
        yield from _table(
            TENSOR_COLUMNS, [t.row() for t in self.tensors if t.on_host or t.is_state]
        )
        for refusal in self.refusals:
            yield f"On the host, because {refusal.reason}:"
            yield f"  {refusal.operators()}"
            yield from (f"    {source}" for source in refusal.sources[:3])
        if self.advice:
            yield "Add next:"
            yield from (f"  {advice}" for advice in self.advice[:3])


def _table(columns: tuple[str, ...], rows: list[list[object]]) -> Iterator[str]:
    if rows:
        yield _text.table([columns, *rows[:_SHOWN]])
    if len(rows) > _SHOWN:
        yield f"  and {len(rows) - _SHOWN:,} more"
