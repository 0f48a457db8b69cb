"""Running the calibration data, and refusing what no scale can come of."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend import _progress
from etbackend._ir import graphs, meta, programs
from etbackend._ir.reference import Reference
from etbackend.errors import EtBackendError, summary
from etbackend.quantization import sequences, unfit
from etbackend.quantization.masks import Masks
from etbackend.quantization.sequences import Call

_FAINT = 0.5


def survey(
    methods: Mapping[str, ExportedProgram], calls: Sequence[Call], masks: Mapping[str, Masks]
) -> dict[str, unfit.Seen]:
    """Make the calls, and return what was seen of each method.

    It marks each `sigmoid` and `tanh` whose steps are too fine for a rule that rounds near 1.
    """
    seen = {name: unfit.Seen(program) for name, program in methods.items()}
    references = {name: Reference(program) for name, program in methods.items()}
    largest, state = dict[fx.Node, float](), dict[str, Tensor]()

    def observe(method: str, node: fx.Node, value: Any) -> Any:
        value = masks[method].observe(node, value)
        seen[method].observe(node, value)
        if graphs.family(node) in ("sigmoid", "tanh") and value.numel():
            largest[node] = max(largest.get(node, 0.0), float(value.abs().max()))
        return value

    def make(_: int, call: Call) -> None:
        if call.is_first:
            state.clear()
        references[call.method].state = state
        references[call.method](call.inputs, functools.partial(observe, call.method))

    nodes = [node for program in methods.values() for node in program.graph.nodes]
    run(make, calls, "measuring sample", sequences.thinned(calls, nodes))
    for node in (node for node, size in largest.items() if size < _FAINT):
        meta.FAINT.put(node)
    return seen


def run(
    function: Callable[[int, Call], object],
    calls: Sequence[Call],
    doing: str,
    numbers: Sequence[int] | None = None,
) -> None:
    """Give a function each call with its number, or only the calls that have these."""
    for number in range(len(calls)) if numbers is None else numbers:
        _progress.report(f"{doing} {number + 1} of {len(calls)}")
        try:
            with torch.no_grad():
                function(number, calls[number])
        except Exception as error:
            raise EtBackendError(
                f"The model fails on calibration {sequences.place_of(number, calls)} "
                f"({summary(error)}). Give inputs that it can run."
            ) from error


def refuse_zeros(calls: Sequence[Sequence[Any]], chosen: ExportedProgram) -> None:
    """Raise if an operator would get a scale from inputs that are zeros in every sample."""
    inputs = programs.user_inputs(chosen)
    columns = dict(zip(inputs, zip(*calls, strict=True), strict=True))
    filled = {n: xs for n, xs in columns.items() if isinstance(xs[0], Tensor) and xs[0].numel()}
    zeros = [node for node, values in filled.items() if not any(x.any() for x in values)]
    if len(zeros) < len(filled):  # Beside other data, an index or a flag may well be zero.
        zeros = list(filter(graphs.is_float, zeros))
    from_zeros: dict[fx.Node, fx.Node] = {node: node for node in zeros}
    from_data = filled.keys() - from_zeros.keys()
    for node in chosen.graph.nodes:
        sources = [from_zeros[each] for each in node.all_input_nodes if each in from_zeros]
        if sources and meta.CHOSEN in node.meta and node.meta[meta.CHOSEN].scheme.is_static:
            raise EtBackendError(
                f"Input {inputs.index(sources[0])} is all zeros in the calibration data, so its "
                "scales would fit no real input. Give inputs like those that the model will meet."
            )
        if meta.MASK in node.meta or not from_data.isdisjoint(node.all_input_nodes):
            from_data.add(node)
        elif sources:
            from_zeros[node] = sources[0]
