"""`explain()`: where every node and tensor of a lowered program went, and why."""

import html
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from etbackend import _files, _graphs, _programs, _text
from etbackend.backend.operators import canonical
from etbackend.backend.views import obstacle
from etbackend.diagnostics import page
from etbackend.diagnostics.flow import Flow, Step, nbytes
from etbackend.diagnostics.placements import (
    Advice,
    Block,
    Cut,
    Delegate,
    Method,
    Operation,
    Refusal,
    StoredTensor,
)
from etbackend.diagnostics.report import Report
from etbackend.partitioning.validation import Lowered, programs_of

_FOR_COMPANY = ("its partition", "a quantize stays", "a dequantize stays")


@dataclass(frozen=True)
class Explanation(Report):
    """The result of `explain`. Print it, or show it in a notebook."""

    methods: tuple[Method, ...]

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.methods))

    def to_html(self) -> str:
        """Return one page that needs no other file and no network."""
        return page.render(self.methods)

    def save(self, path: _files.StrPath) -> None:
        """Write the page for a `.html` path, JSON for a `.json` path, and otherwise text."""
        formats = {".html": self.to_html, ".htm": self.to_html, ".json": self.to_json}
        _files.write_text(path, formats.get(Path(path).suffix.lower(), self.__str__)() + "\n")

    def _repr_html_(self) -> str:
        return (
            '<iframe title="Partitions" sandbox="allow-scripts" style="width: 100%; height: 640px; '
            f'border: 0" srcdoc="{html.escape(self.to_html())}"></iframe>'
        )


def explain(lowered: Lowered) -> Explanation:
    """Report on a program that any partitioner lowered. Only etbackend's record their reasons."""
    return Explanation(tuple(_method(*item) for item in programs_of(lowered).items()))


def _method(name: str, program: ExportedProgram) -> Method:
    delegates = _graphs.delegates(program.graph_module)
    numbers = {call: number for number, call in enumerate(delegates)}
    stored = _programs.stored(program)
    flows = [Flow(body, numbers, stored) for body in _graphs.bodies(program.graph_module)]
    blocks, cuts = _blocks(flows)
    operations = [operation for block in blocks for operation in block.operations]
    return Method(
        name=name,
        delegates=tuple(_delegate(numbers[call], call, d) for call, d in delegates.items()),
        blocks=blocks,
        cuts=cuts,
        tensors=_tensors(program, list(delegates.values()), numbers),
        refusals=_refusals(operations),
        advice=_advice(flows, [delegate.backend_id for delegate in delegates.values()]),
    )


def _reason(node: fx.Node) -> str:
    refusals = node.meta.get(_graphs.REFUSALS, ())
    if len({reason for _, reason in refusals}) > 1:
        return "; ".join(f"{partitioner}: {reason}" for partitioner, reason in refusals)
    return refusals[0][1] if refusals else obstacle(node) or "no partitioner took it"


def _operation(step: Step) -> Operation:
    node, reason = step.node, _reason(step.node) if step.delegate is None else None
    source, module = _graphs.source_line(node), _graphs.module_path(node)
    return Operation(node.name, canonical(node.target), module, source, reason)


def _blocks(flows: Sequence[Flow]) -> tuple[tuple[Block, ...], tuple[Cut, ...]]:
    """Return the runs of operators that execute in one place, and what passes between them."""
    runs: list[tuple[int, list[Step]]] = []
    position: dict[Step | None, int] = {}
    crossing: dict[tuple[int, int], set[fx.Node]] = defaultdict(set)
    for body, flow in enumerate(flows):
        for step in (step for step in flow.steps if step.node.op != "output"):
            if not runs or (runs[-1][0], runs[-1][1][0].delegate) != (body, step.delegate):
                runs.append((body, []))
            runs[-1][1].append(step)
            position[step] = here = len(runs) - 1
            for value in step.reads:
                maker = flow.maker[value]
                if maker and maker.delegate != step.delegate:
                    crossing[position[maker], here].add(value)
    blocks = (Block(run[0].delegate, body, tuple(map(_operation, run))) for body, run in runs)
    cuts = (Cut(*ends, len(values), sum(map(nbytes, values))) for ends, values in crossing.items())
    return tuple(blocks), tuple(cuts)


def _delegate(number: int, call: fx.Node, delegate: Any) -> Delegate:
    inner = delegate.original_module
    weights = {entry.name: entry.tensor.nbytes for entry in _programs.stored(inner).values()}
    return Delegate(
        number=number,
        backend=delegate.backend_id,
        operators=sum(map(_graphs.is_operator, inner.graph.nodes)),
        input_bytes=sum(map(nbytes, call.all_input_nodes)),
        output_bytes=sum(map(nbytes, call.users)),
        weight_bytes=sum(weights.values()),
        blob_bytes=len(delegate.processed_bytes),
    )


def _tensors(
    program: ExportedProgram, delegates: Sequence[Any], numbers: Mapping[fx.Node, int]
) -> tuple[StoredTensor, ...]:
    entries: dict[str, _programs.Stored] = {}
    owners: dict[str, dict[int, None]] = defaultdict(dict)
    why_host: dict[str, str] = {}
    for number, delegate in enumerate(delegates):
        for entry in _programs.stored(delegate.original_module).values():
            entries[entry.name], owners[entry.name][number] = entry, None
    for node, entry in _programs.stored(program).items():
        entries[entry.name] = entry
        reason = "the host reads it" if node.users else "nothing reads it"
        if any(user in numbers for user in node.users):
            reason = "it was not tagged, so it is passed to a delegate at run time"
        why_host[entry.name] = node.meta.get(_graphs.HOST_REASON) or (
            "it is state" if entry.is_state else reason
        )
    tensors = []
    for name, entry in entries.items():
        own = "the backend keeps this state" if entry.mutated else "only delegates read it"
        kind = _text.signature(entry.tensor.dtype, entry.tensor.shape)
        place = tuple(owners[name]), name in why_host, why_host.get(name, own)
        tensors.append(StoredTensor(name, kind, entry.tensor.nbytes, entry.is_state, *place))
    return tuple(sorted(tensors, key=lambda tensor: -tensor.nbytes))


def _refusals(operations: Sequence[Operation]) -> tuple[Refusal, ...]:
    by_reason = defaultdict(list)
    for operation in operations:
        if operation.reason:
            by_reason[operation.reason].append(operation)
    refusals = []
    for reason, group in by_reason.items():
        ops = dict(Counter(operation.op for operation in group).most_common())
        sources = dict.fromkeys(operation.source for operation in group if operation.source)
        refusals.append(Refusal(reason, len(group), ops, tuple(sources)))
    return tuple(sorted(refusals, key=lambda refusal: -refusal.count))


def _advice(flows: Sequence[Flow], backends: Sequence[str]) -> tuple[Advice, ...]:
    """Regroup the graph once for each refused operator, as if the main backend took it."""
    steps = [step for flow in flows for step in flow.steps if step.node.op != "output"]
    sizes = Counter(backends[step.delegate] for step in steps if step.delegate is not None)
    main = max(sizes, key=sizes.__getitem__, default=None)
    taken = {s for s in steps if s.delegate is not None and backends[s.delegate] == main}
    willing, wanted = set(), defaultdict(set)
    for step in (s for s in steps if s.delegate is None and not obstacle(s.node)):
        if _reason(step.node).startswith(_FOR_COMPANY):
            willing.add(step)
        else:
            wanted[canonical(step.node.target)].add(step)

    def cost(extra: set[Step]) -> Iterator[int]:
        return map(sum, zip(*(flow.cost(taken | extra, willing) for flow in flows), strict=True))

    delegates, crossing = cost(set())
    advice = []
    for op, nodes in wanted.items():
        fewer, smaller = cost(nodes)
        advice.append(Advice(op, len(nodes), delegates - fewer, crossing - smaller))
    if not taken:
        return tuple(sorted(advice, key=lambda a: -a.nodes))
    return tuple(sorted(advice, key=lambda a: (-a.delegates_saved, -a.bytes_saved, -a.nodes)))
