"""The data in an `Explanation`, and its text form."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from etbackend import _text

_SHOWN = 8  # Rows of each table in the text. The data and the page have them all.
_INSTALLED = re.compile(r"^[^:]*/(site|dist)-packages/")


@dataclass(frozen=True)
class Operation:
    name: str
    op: str
    module: str
    source: str | None
    reason: str | None
    """Why it is on the host, or None if it was delegated."""
    origin: str = ""
    """The operator that the model called, of which `op` may be a part or a rewrite."""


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
    modules: tuple[str, ...] = ()
    """The outermost submodules that it holds, wholly or in part."""
    split: str = ""
    """Why it is one of the pieces of a larger partition, if it is."""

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
        owners = filter(None, ["host" if self.on_host else "", numbers and f"delegate {numbers}"])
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
        return ", ".join(_times(op, count) for op, count in self.ops.items())


@dataclass(frozen=True)
class Rewrite:
    """What legalization made of one of the model's operators."""

    op: str
    count: int
    into: tuple[str, ...]
    notes: tuple[str, ...]
    """What became of it if not operators, and the limit of a lossy rule."""
    sources: tuple[str, ...]

    def result(self) -> str:
        return "; ".join(filter(None, [", ".join(map(short_name, self.into)), *self.notes]))


@dataclass(frozen=True)
class Forecast:
    """What `legalize = True` would give, from trying it."""

    delegates: int
    host_operators: int


@dataclass(frozen=True)
class Advice:
    """What delegating one more operator would gain, or several that pay only together."""

    op: str
    """Several are joined by a plus sign."""
    nodes: int
    delegates_saved: int
    bytes_saved: int

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple(self.op.split(" + "))

    def __str__(self) -> str:
        delegates = _text.count(abs(self.delegates_saved), "delegate")
        return (
            f"{self.op}: {_text.count(self.nodes, 'more node')}, "
            f"{delegates} {'fewer' if self.delegates_saved >= 0 else 'more'}, "
            f"{_text.size(abs(self.bytes_saved))} {'less' if self.bytes_saved >= 0 else 'more'} "
            "across cuts"
        )


@dataclass(frozen=True)
class Layer:
    """One quantized layer, with its signal-to-noise against the float model in decibels."""

    module: str
    op: str
    source: str | None
    so_far: float
    """With the noise of the layers before it."""
    alone: float
    """On the float model's own inputs."""

    @property
    def name(self) -> str:
        return f"{self.module} ({self.op})" if self.module else self.op

    def row(self) -> list[object]:
        return [self.module, self.op, f"{self.alone:.1f}", f"{self.so_far:.1f}"]


OUTPUT = "output"
"""With its number, the `op` of a row that stands for one of the model's outputs."""
LAYER_COLUMNS = ("module", "operator", "dB alone", "dB so far")
_STEEP = 10  # Decibels below the lowest so far. Every layer adds some noise.


def noise_lines(layers: Sequence[Layer]) -> Iterator[str]:
    yield "Signal-to-noise against the float model:"
    yield _text.table([LAYER_COLUMNS, *(layer.row() for layer in layers)])
    yield noise_advice(layers)


def noise_advice(layers: Sequence[Layer]) -> str:
    worst = min(layers, key=lambda layer: layer.alone)
    text = f"{worst.name} loses the most by itself, at {worst.alone:.1f} dB."
    if worst.module:
        text += f" in_float=[{worst.module!r}], or --in-float, leaves it alone."
    elif worst.op.startswith(OUTPUT) and not layers[0].op.startswith(OUTPUT):
        text += " An operator in float magnifies the rounding before it: leave its layers in float."
    lowest = itertools.accumulate((layer.so_far for layer in layers), min)
    falls = {layer: low - layer.so_far for low, layer in zip(lowest, layers[1:], strict=False)}
    steepest = max(falls, key=falls.__getitem__, default=worst)
    if steepest != worst and falls[steepest] > _STEEP:
        text += (
            f" The model so far falls the most at {steepest.name}: by {falls[steepest]:.1f} dB, "
            f"to {steepest.so_far:.1f}."
        )
    return text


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
    rewrites: tuple[Rewrite, ...] = ()
    with_legalize: Forecast | None = None
    """For a backend that has it off, if turning it on would gain anything."""
    transposes: int | None = None
    """For a backend with `channels_last`, the permutes that remain, on the chip and on the host."""
    conversions: int = 0
    """The host's quantizes and dequantizes beside integer delegates. `summary` sets them apart."""

    def gain(self) -> str | None:
        """Return what `with_legalize` says, beside what there is now."""
        if not (then := self.with_legalize):
            return None
        now = sum(len(block.operations) for block in self.blocks if block.delegate is None)
        return (
            f"With legalize = True: {_text.count(then.delegates, 'delegate')} in place of "
            f"{len(self.delegates):,}, and {_text.count(then.host_operators, 'operator')} on the "
            f"host in place of {now:,}."
        )

    def splits(self) -> list[str]:
        """Return a sentence for each reason for which a partition was split."""
        numbers = defaultdict(list)
        for delegate in self.delegates:
            if delegate.split:
                numbers[delegate.split].append(str(delegate.number))
        return [
            f"Split into delegate{'s' if found[1:] else ''} {', '.join(found)}, because {reason}."
            for reason, found in numbers.items()
        ]

    def summary(self) -> str:
        total = sum(len(block.operations) for block in self.blocks) - self.conversions
        taken = sum(delegate.operators for delegate in self.delegates)
        owned = sum(bool(tensor.delegates) for tensor in self.tensors)
        extras = []
        if self.conversions:
            extras.append(f"{_text.count(self.conversions, 'conversion')} on the host")
        if self.transposes is not None:
            extras.append(_text.count(self.transposes, "transpose"))
        return (
            f"{taken:,} of {_text.count(total, 'operator')} in "
            f"{_text.count(len(self.delegates), 'delegate')}, "
            f"which own{'s' if len(self.delegates) == 1 else ''} {owned:,} of "
            f"{_text.count(len(self.tensors), 'tensor')}"
            f"{'; ' if extras else ''}{' and '.join(extras)}"
        )

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        for entry in self.unrunnable:
            yield f"{self.name} will not load: the host has no kernel for {entry.operators()}."
            yield f"  It is there because {entry.reason}."
            yield from (f"    {_without_install_path(source)}" for source in entry.sources[:3])
        yield f"{self.name}: {self.summary()}"
        yield from _table(DELEGATE_COLUMNS, [delegate.row() for delegate in self.delegates])
        yield from _table(
            TENSOR_COLUMNS, [t.row() for t in self.tensors if t.on_host or t.is_state]
        )
        yield from self.splits()
        if self.rewrites:
            yield "Rewritten:"
            by_result = defaultdict(list)
            for rewrite in self.rewrites:
                by_result[rewrite.result()].append(_times(rewrite.op, rewrite.count))
            yield from (f"  {', '.join(ops)}: {result}" for result, ops in by_result.items())
        for refusal in self.refusals:
            yield f"On the host, because {refusal.reason}:"
            yield f"  {refusal.operators()}"
            yield from (f"    {_without_install_path(source)}" for source in refusal.sources[:3])
        if gain := self.gain():
            yield gain
        if self.advice:
            yield "Add next:"
            yield from (f"  {advice}" for advice in self.advice[:3])


def shared_start(paths: Sequence[Sequence[str]]) -> list[str]:
    """Return the names with which all the paths begin."""
    columns = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return [names[0] for names in columns]


def short_name(op: str) -> str:
    """Return `view` for `aten.view_copy.default`."""
    return op.split(".")[1].removesuffix("_copy") if "." in op else op


def _without_install_path(source: str) -> str:
    """The user's own files keep their whole path, which a terminal can open."""
    return _INSTALLED.sub("", source)


def _times(op: str, count: int) -> str:
    return f"{op} x{count}" if count > 1 else op


def _table(columns: tuple[str, ...], rows: list[list[object]]) -> Iterator[str]:
    if rows:
        yield _text.table([columns, *rows[:_SHOWN]])
    if len(rows) > _SHOWN:
        yield f"  and {len(rows) - _SHOWN:,} more"
