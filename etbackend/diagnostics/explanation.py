"""`explain()`: where every node and tensor of a lowered program went, and why."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from etbackend import _text
from etbackend._compat import exir
from etbackend._ir import graphs, meta, programs
from etbackend.backend.graph import Value
from etbackend.backend.views import describe
from etbackend.compiling import read_graph
from etbackend.diagnostics import page
from etbackend.diagnostics.accuracy import Accuracy, recorded
from etbackend.diagnostics.advice import advise
from etbackend.diagnostics.flow import Flow, Step, nbytes
from etbackend.diagnostics.forecast import forecast
from etbackend.diagnostics.noise import Noise
from etbackend.diagnostics.placements import (
    Block,
    Cut,
    Delegate,
    Layer,
    Method,
    Operation,
    Refusal,
    Rewrite,
    StoredTensor,
    noise_lines,
    shared_start,
)
from etbackend.diagnostics.reasons import why_on_host
from etbackend.diagnostics.steps import is_integer
from etbackend.errors import EtBackendError
from etbackend.forms.layout import Layout
from etbackend.host.kernels import without_kernel
from etbackend.validation import Lowered, methods_of


@dataclass(frozen=True)
class Explanation(page.Paged):
    """The result of `explain`. Print it, or show it in a notebook."""

    methods: tuple[Method, ...]
    layers: tuple[Layer, ...] = ()
    """Those of the `noise` that it was given."""
    accuracy: Accuracy | None = None
    """What `quantize` measured of the first method. The text has it only with `noise`."""

    def __str__(self) -> str:
        noise = ["\n".join(noise_lines(self.layers)), self.accuracy] if self.layers else []
        return "\n\n".join(map(str, [*self.methods, *filter(None, noise)]))

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if value or key == "methods"}


def explain(lowered: Lowered, *, noise: Noise | None = None) -> Explanation:
    """Report on a program that any partitioner lowered. Only etbackend's record their reasons.

    Args:
        noise: What `signal_to_noise` returned, to show it on the same page.
    """
    if not isinstance(noise, Noise | None):
        raise EtBackendError("`noise` is what etbackend.diagnostics.signal_to_noise() returns.")
    found = methods_of(lowered)
    methods = tuple(_method(*item) for item in found.items())
    accuracy = next(map(recorded, found.values()), None)
    return Explanation(methods, noise.layers if noise else (), accuracy)


def _method(name: str, program: ExportedProgram) -> Method:
    delegates = graphs.delegates(program.graph_module)
    numbers = {call: number for number, call in enumerate(delegates)}
    stored = programs.stored(program)
    flows = [Flow(body, numbers, stored) for body in graphs.bodies(program.graph_module)]
    blocks, cuts = _blocks(flows)
    missing = without_kernel(program)
    urgent = {why_on_host(node).operator for nodes in missing.values() for node in nodes}
    backends = [delegate.backend_id for delegate in delegates.values()]
    advice = advise(flows, backends, urgent, program.graph_module.meta.get(meta.TARGET) or None)
    steps = [step for flow in flows for step in flow.steps if not step.is_absorbed]
    has_layout = any(Layout.of(exir.delegate_info(each)) for each in delegates.values())
    transposes = sum(graphs.family(step.node) == "permute_copy" for step in steps)
    weights = list(map(_weights, delegates.values()))
    return Method(
        name=name,
        delegates=tuple(map(_delegate, numbers.values(), delegates, delegates.values(), weights)),
        blocks=blocks,
        cuts=cuts,
        tensors=_tensors(program, weights, numbers),
        refusals=tuple(sorted(_refusals(flows), key=lambda each: urgent.isdisjoint(each.ops))),
        advice=advice,
        unrunnable=tuple(_unrunnable(str(op), nodes) for op, nodes in missing.items()),
        rewrites=_rewrites(program),
        with_legalize=forecast(program),
        transposes=transposes if has_layout else None,
        conversions=sum(step.is_conversion for step in steps),
    )


def _unrunnable(op: str, nodes: Sequence[fx.Node]) -> Refusal:
    sources = dict.fromkeys(filter(None, map(graphs.source_line, nodes)))
    return Refusal(why_on_host(nodes[0]).reason, len(nodes), {op: len(nodes)}, tuple(sources))


def _operation(step: Step) -> Operation:
    node, why = step.node, step.why
    source, module = graphs.source_line(node), graphs.module_path(node)
    reason, origin = why.reason if why else None, graphs.users_call(node)[0]
    return Operation(node.name, graphs.op_name(node), module, source, reason, origin)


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
    blocks = (
        Block(run[0].delegate, body, tuple(_operation(s) for s in run if not s.is_absorbed))
        for body, run in runs
    )
    cuts = (Cut(*ends, len(values), sum(map(nbytes, values))) for ends, values in crossing.items())
    return tuple(blocks), tuple(cuts)


def _weights(delegate: Any) -> list[Value]:
    """Return what a delegate owns. An integer backend's scales are a part of its integers."""
    inner, backend = delegate.original_module, exir.delegate_info(delegate)
    if is_integer(delegate):
        graph = read_graph(backend, inner, {})  # type: ignore[arg-type]
        return [*graph.constants, *graph.state]
    entries = {entry.name: entry for entry in programs.stored(inner).values()}
    return [describe(name, e.tensor, is_constant=not e.is_state) for name, e in entries.items()]


def _delegate(number: int, call: fx.Node, delegate: Any, weights: Sequence[Value]) -> Delegate:
    inner = delegate.original_module
    operators = graphs.operators(inner.graph_module)
    units = (node.meta[meta.UNIT] for node in operators if meta.UNIT in node.meta)
    return Delegate(
        number=number,
        backend=delegate.backend_id,
        operators=sum(not node.meta.get(meta.ABSORBED) for node in operators),
        input_bytes=sum(map(nbytes, call.all_input_nodes)),
        output_bytes=sum(map(nbytes, call.users)),
        weight_bytes=sum(value.nbytes for value in weights),
        blob_bytes=len(delegate.processed_bytes),
        modules=_modules(operators),
        split=next((unit.split for unit in units), ""),
    )


def _tensors(
    program: ExportedProgram, weights: Sequence[Sequence[Value]], numbers: Mapping[fx.Node, int]
) -> tuple[StoredTensor, ...]:
    entries: dict[str, Value] = {}
    owners: dict[str, dict[int, None]] = defaultdict(dict)
    why_host: dict[str, str] = {}
    for number, values in enumerate(weights):
        for value in values:
            entries[value.name], owners[value.name][number] = value, None
    for node, entry in programs.stored(program).items():
        entries[entry.name] = describe(entry.name, entry.tensor, is_constant=not entry.is_state)
        reason = "the host reads it" if node.users else "nothing reads it"
        if any(user in numbers for user in node.users):
            reason = "it was not tagged, so it is passed to a delegate at run time"
        reason = "it is state" if entry.is_state else reason
        why_host[entry.name] = meta.owner(node).reason or reason
    tensors = []
    for name, value in entries.items():
        own = "only delegates read it" if value.is_constant else "the backend keeps this state"
        kind = _text.signature(value.dtype, value.shape)
        place = tuple(owners[name]), name in why_host, why_host.get(name, own)
        tensors.append(StoredTensor(name, kind, value.nbytes, not value.is_constant, *place))
    return tuple(sorted(tensors, key=lambda tensor: -tensor.nbytes))


def _refusals(flows: Sequence[Flow]) -> tuple[Refusal, ...]:
    by_call = defaultdict(list)
    for step in (step for flow in flows for step in flow.steps):
        if step.why:
            by_call[step.why.call].append((step.why, graphs.source_line(step.node)))
    by_reason = defaultdict(list)
    for parts in by_call.values():  # Each part of a decomposed operator may add a clause.
        clauses = dict.fromkeys(text for why, _ in parts for text in why.reason.split("; "))
        by_reason["; ".join(clauses)].extend(parts)
    refusals = []
    for reason, found in by_reason.items():
        calls = {why.call: why.operator for why, _ in found}
        ops = dict(Counter(calls.values()).most_common())
        sources = dict.fromkeys(source for _, source in found if source)
        refusals.append(Refusal(reason, len(calls), ops, tuple(sources)))
    return tuple(sorted(refusals, key=lambda refusal: -refusal.count))


def _rewrites(program: ExportedProgram) -> tuple[Rewrite, ...]:
    by_operator = defaultdict(list)
    for records in meta.rewrites(program.graph_module).values():
        for record in records:
            by_operator[record.operator].append(record)
    rewrites = []
    for op, records in by_operator.items():
        into = dict.fromkeys(part for record in records for part in record.into)
        # That a copy inside it was removed is no news beside what it became.
        notes = dict.fromkeys(r.note for r in records if r.note and (r.into or not into))
        sources = dict.fromkeys(record.source for record in records if record.source)
        count = len({record.node for record in records})
        rewrites.append(Rewrite(op, count, tuple(into), tuple(notes), tuple(sources)))
    return tuple(sorted(rewrites, key=lambda rewrite: (not rewrite.into, -rewrite.count)))


def _modules(nodes: Sequence[fx.Node]) -> tuple[str, ...]:
    """Split the nodes by the outermost module in which they differ, and name each share's own."""
    paths = [path.split(".") for path in dict.fromkeys(map(graphs.module_path, nodes)) if path]
    depth, shares = len(shared_start(paths)), defaultdict(list)
    for path in [path for path in paths if len(path) > depth] or paths:
        is_list = [name.isdigit() for name in path[depth : depth + 2]] == [False, True]
        shares[tuple(path[: depth + (2 if is_list else 1)])].append(path)
    return tuple(".".join(shared_start(share)) for share in shares.values())
