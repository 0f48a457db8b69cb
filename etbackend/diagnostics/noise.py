"""`signal_to_noise()`: what quantization costs each layer, against the float model."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from etbackend import numerics
from etbackend._compat import pytree
from etbackend._ir import graphs, meta, programs, quantization, tensors
from etbackend._ir.reference import Reference, as_calls
from etbackend.diagnostics import layers as finding
from etbackend.diagnostics import page
from etbackend.diagnostics.accuracy import Accuracy, recorded
from etbackend.diagnostics.placements import OUTPUT, Layer, noise_lines
from etbackend.errors import EtBackendError
from etbackend.lowering import capture, tracing
from etbackend.quantization import Edges, edges_of

Sums = dict[fx.Node | int, Tensor]
"""For each layer and each output, the energies of its signal and of its noise."""

_MAGNIFIED = 3  # Decibels below the last layer, from which an output has a row of its own.


@dataclass(frozen=True)
class Noise(page.Paged):
    """The result of `signal_to_noise`. Print it, show it in a notebook, or give it to `explain`."""

    layers: tuple[Layer, ...]
    """In the order in which they run, and then any output that is far noisier than the last."""
    accuracy: Accuracy | None = None
    """What `quantize` measured, if it made the program."""

    @property
    def worst(self) -> Layer:
        """The layer that loses the most by itself."""
        return min(self.layers, key=lambda layer: layer.alone)

    def __str__(self) -> str:
        return "\n".join(noise_lines(self.layers))


@tracing.exclusively()
def signal_to_noise(
    model: nn.Module | ExportedProgram | Callable[..., Any],
    quantized: ExportedProgram,
    calls: tuple[Any, ...] | Sequence[tuple[Any, ...]],
    *,
    kwargs: Mapping[str, Any] | None = None,
) -> Noise:
    """Run a float model and its quantized form in PyTorch, and compare them after each layer.

    Args:
        quantized: What `quantize` returned, or any other exported PT2E program.
        calls: A tuple of inputs, or a list of such tuples. Where the program takes integers,
            give those or the floats.
        kwargs: Keyword inputs for every call.
    """
    sequence = as_calls(calls)
    if not isinstance(quantized, ExportedProgram):
        raise EtBackendError(
            f"`quantized` is a {type(quantized).__name__}. Give the float model first, and then "
            "the ExportedProgram that was quantized from it, before it is lowered."
        )
    quantized = programs.with_own_tensors(quantized)
    runs = [Reference(quantized) for _ in range(2)]
    sums: list[Sums] = [defaultdict(lambda: torch.zeros(2, dtype=torch.float64)) for _ in runs]
    exported: dict[str, Reference] = {}
    edges = edges_of(quantized)
    for given in sequence:
        inputs, (args, kwargs) = _both_ways(given, kwargs, quantized, edges)
        if (shapes := str([getattr(each, "shape", each) for each in inputs])) not in exported:
            program = capture.capture_one(model, args, kwargs)
            exported[shapes] = Reference(programs.with_own_tensors(program))
        taps, wanted = finding.taps(quantized, exported[shapes].program), dict[str, Tensor]()
        record = _recorder({tap.reference for tap in taps}, wanted)
        in_its_order = _inputs(args, kwargs, exported[shapes].program)
        outputs = exported[shapes](tensors.clones(in_its_order), record)
        for run, totals, is_alone in zip(runs, sums, (False, True), strict=True):
            results = run(tensors.clones(inputs), _comparer(taps, wanted, totals, is_alone))
            for index, (got, want) in enumerate(zip(results, outputs, strict=False)):
                if meaning := edges.outputs[index]:
                    got = meaning.dequantize(got)
                if isinstance(want, Tensor) and want.is_floating_point() and _is_like(got, want):
                    totals[index] += _energies(got, want)
    is_quantized = any(map(quantization.is_dequantize, quantized.graph.nodes))
    return Noise(tuple(_layers(taps, sums, is_quantized)), recorded(quantized))


def _layers(taps: Sequence[finding.Tap], sums: Sequence[Sums], is_quantized: bool) -> list[Layer]:
    figures = {key: [numerics.ratio(*each[key].tolist()) for each in sums] for key in sums[0]}
    layers = [Layer(t.module, t.op, t.source, *figures[t.node]) for t in taps if t.node in figures]
    outputs = [Layer("", f"{OUTPUT} {n}", None, *figures[n]) for n in figures if isinstance(n, int)]
    if not layers and not (outputs and is_quantized):
        raise EtBackendError(
            "No quantized layer comes from an operator of this model. Give the float model first, "
            "and what was quantized from it second."
        )
    last = layers[-1].so_far if layers else math.inf  # A recurrent layer has no rows of its own.
    return layers + [each for each in outputs if each.so_far < last - _MAGNIFIED]


def _energies(got: Tensor, want: Tensor) -> Tensor:
    finite, exact = want.isfinite(), want.double()
    return torch.stack([x[finite].square().sum() for x in (exact, got - exact)])


def _is_like(given: Any, val: Any) -> bool:
    if not isinstance(given, Tensor) or not isinstance(val, Tensor):
        return isinstance(given, Tensor) == isinstance(val, Tensor)
    return given.dtype == val.dtype and tensors.fits(given.shape, val.shape)


def _both_ways(args: Any, kwargs: Any, program: ExportedProgram, edges: Edges) -> tuple[Any, Any]:
    """Return a call's inputs as the quantized program takes them, and the call in float."""
    leaves, structure = pytree.tree_flatten((args, programs.in_its_order(program, kwargs)))
    integers, floats = list(leaves), list(leaves)
    for index, (x, meaning) in enumerate(zip(leaves, edges.inputs, strict=False)):
        if meaning and isinstance(x, Tensor) and x.is_floating_point():
            integers[index] = meaning.quantize(x)
        elif meaning and isinstance(x, Tensor):
            floats[index] = meaning.dequantize(x)
    args, kwargs = structure.unflatten(integers)
    return _inputs(args, kwargs, program), structure.unflatten(floats)


def _inputs(args: Any, kwargs: Any, program: ExportedProgram) -> list[Any]:
    inputs = pytree.tree_leaves((args, programs.in_its_order(program, kwargs)))
    vals = programs.input_vals(program)
    if len(inputs) != len(vals) or not all(map(_is_like, inputs, vals)):
        given, wanted = (", ".join(map(tensors.kind, each)) for each in (inputs, vals))
        raise EtBackendError(
            f"The program takes {wanted}, and the model is given {given}. Give inputs like the "
            "example."
        )
    return inputs


def _recorder(names: set[str], values: dict[str, Tensor]) -> Callable[..., Any]:
    def record(node: fx.Node, value: Any) -> Any:
        if node.name in names and isinstance(first := pytree.tree_leaves(value)[0], Tensor):
            values[node.name] = first.clone()
        return value

    return record


def _comparer(
    taps: Sequence[finding.Tap], wanted: Mapping[str, Tensor], sums: Sums, is_alone: bool
) -> Callable[..., Any]:
    """Alone, each layer hands on what the float model has, so that no noise reaches the next."""
    by_node = {tap.node: tap for tap in taps}

    def compare(node: fx.Node, value: Any) -> Any:
        tap = by_node.get(node)
        if tap is None or (want := wanted.get(tap.reference)) is None:
            return value
        if want.numel() != value.numel():
            return value
        want = tap.arranged(want, value.shape) if tap.arrangement else want.reshape(value.shape)
        is_integer = quantization.is_quantize(node)
        made_by = graphs.producer(node.all_input_nodes[0] if is_integer else node)
        if meta.ROTATED.is_on(made_by):  # The float model has no such tensor.
            return value
        if sizes := meta.DIVISORS.of(made_by):
            want = want / torch.tensor(sizes)
        got = (value.double() - node.args[2]) * node.args[1] if is_integer else value.double()
        if is_integer and meta.SATURATES.is_on(node.all_input_nodes[0]):  # That costs nothing.
            given = quantization.arguments(node)
            ends = [
                (end - given["zero_point"]) * given["scale"] for end in quantization.limits(node)
            ]
            want = want.clamp(*ends)
        sums[node] += _energies(got, want)
        if not is_alone:
            return value
        return node.target(want, *node.args[1:]) if is_integer else want  # type: ignore[operator]

    return compare
