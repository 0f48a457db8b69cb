"""Running the calibration data, and refusing what no scale can come of."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend import _progress
from etbackend._compat import pytree
from etbackend._ir import graphs, meta, programs, tensors
from etbackend._ir.reference import Reference
from etbackend.errors import EtBackendError, summary
from etbackend.quantization import unfit
from etbackend.quantization.masks import Hiding, Masks
from etbackend.quantization.samples import Call

_FAINT = 0.5
_FEW_KEPT = (1, 2, 4) * 4  # The scores that a mask keeps of a row, in each further call.


def survey(program: ExportedProgram, calls: Sequence[Call], masks: Masks) -> tuple[Any, unfit.Seen]:
    """Make each call from the initial state. Return the first results, and what was seen.

    It marks each `sigmoid` and `tanh` whose steps are too fine for a rule that rounds near 1.
    """
    seen, largest = unfit.Seen(program), dict[fx.Node, float]()

    def observe(node: fx.Node, value: Any) -> Any:
        value = masks.observe(node, value)
        seen.observe(node, value)
        if graphs.family(node) in ("sigmoid", "tanh") and value.numel():
            largest[node] = max(largest.get(node, 0.0), float(value.abs().max()))
        return value

    def call(*args: Any, **kwargs: Any) -> list[Any]:
        return Reference(program)(pytree.tree_leaves((args, kwargs)), observe)

    first = run(call, calls, "measuring sample")
    for node in (node for node, size in largest.items() if size < _FAINT):
        meta.FAINT.put(node)
    return first, seen


def calibrate(module: fx.GraphModule, calls: Sequence[Call]) -> None:
    """Make every call. If the samples hardly use a mask, make some again with it at work."""
    run(module, calls, "calibrating on sample")
    if any(meta.KEPT in node.meta for node in module.graph.nodes):
        for count, call in zip(_FEW_KEPT, itertools.cycle(calls)):
            with torch.no_grad():
                inputs = pytree.tree_leaves(tensors.clones(call))
                Hiding(module, count).run(*inputs, enable_io_processing=False)


def run(function: Callable[..., Any], calls: Sequence[Call], doing: str) -> Any:
    """Make every call, on copies of its inputs. Return the results of the first."""
    first = None
    for number, call in enumerate(calls):
        _progress.report(f"{doing} {number + 1} of {len(calls)}")
        args, kwargs = tensors.clones(call)
        try:
            with torch.no_grad():
                results = function(*args, **kwargs)
        except Exception as error:
            raise EtBackendError(
                f"The model fails on calibration call {number} ({summary(error)}). Give inputs "
                "that it can run."
            ) from error
        first = first if number else tensors.clones(results)
    return first


def refuse_zeros(calls: Sequence[Call], chosen: ExportedProgram) -> None:
    """Raise if an operator would get a scale from inputs that are zeros in every sample."""
    inputs = programs.user_inputs(chosen)
    columns = dict(zip(inputs, zip(*map(pytree.tree_leaves, calls), strict=True), strict=True))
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
