"""Judges each integer operator in steps, on the integers that it was really given.

One step of rounding is nobody's fault, but it spreads: later operators get other inputs, and the
outputs drift apart. So each delegate is compiled again with all its values as outputs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir import EdgeProgramManager
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import TensorArgument

from etbackend import _text, numerics
from etbackend._compat import exir, fakes
from etbackend._ir import graphs, meta, programs, quantization
from etbackend._ir.reference import Reference
from etbackend.backend.device import OWN_SPECS
from etbackend.backend.graph import Node, members
from etbackend.compiling import read_graph
from etbackend.diagnostics import narrowing, repro
from etbackend.diagnostics.narrowing import Culprit
from etbackend.errors import EtBackendError, summary
from etbackend.partitioning import AutoTagPartitioner
from etbackend.quantization import edges_of

_DYNAMIC_TOLERANCE = 2e-2  # One of the operand's integers may round the other way.
_NOISY = 48.0  # Decibels. An operand that is not rounded at all gives 42 to 47.
_MANY = 32  # Integers, for their mean error to say anything.
_ROUNDING_ALONE = 15.0  # Decibels that a right backend keeps against the quantized model.
_ALIKE = 25.0  # Decibels between two compilations, of which one may fuse what the other rounds.


@dataclass(frozen=True)
class Judged:
    """How far one of a delegate's integer operators was from PyTorch, at its worst."""

    op: str
    module: str
    source: str | None
    delegate: int
    steps: int
    problem: str | None
    drift: float = 0.0
    """Its mean error in steps. A right operator's is near 0, and one that truncates has -0.5."""
    decibels: float | None = None
    """Its signal-to-noise, if its results are floats and so have no steps."""
    is_noisy: bool = False
    """Whether that is less than an operand's integer that rounds the other way accounts for."""


def has_integers(program: ExportedProgram) -> bool:
    return any(map(is_integer, graphs.delegates(program.graph_module).values()))


def is_integer(delegate: Any) -> bool:
    units = (node.meta.get(meta.UNIT) for node in delegate.original_module.graph.nodes)
    return any(unit and unit.scheme for unit in units)


def decibels(got: Any, want: Any) -> float:
    """Return the signal-to-noise of an output that is not exactly what the model gave."""
    are_tensors = isinstance(got, Tensor) and isinstance(want, Tensor)
    if not are_tensors or (got.dtype, got.shape) != (want.dtype, want.shape):
        return numerics.ratio(0, 1)
    if want.dtype in (torch.bool, torch.int32, torch.int64):
        return numerics.ratio(1, 0)  # One step can turn a choice, such as that of `argmax`.
    middle = 0 if want.is_floating_point() else want.float().mean()
    return numerics.decibels(got - middle, want - middle)


def least_decibels(model: Any) -> float:
    """Return how near to this model the outputs are, at the least, if nothing is wrong."""
    return _ROUNDING_ALONE if _is_quantized(model) else numerics.MOSTLY_NOISE


def check_edges(model: Any, program: ExportedProgram, inputs: Sequence[Any]) -> None:
    """Refuse floats where a program with integer operators takes or returns its integers."""
    if not has_integers(program):
        return
    edges = edges_of(program)
    given = zip(inputs, edges.inputs, strict=True)
    has_floats = any(q and isinstance(x, Tensor) and x.is_floating_point() for x, q in given)
    is_float_model = isinstance(model, torch.nn.Module) and not isinstance(model, fx.GraphModule)
    takes_floats = is_float_model and any(p.is_floating_point() for p in model.parameters())
    if has_floats or (takes_floats and any((*edges.inputs, *edges.outputs))):
        raise EtBackendError(
            "This program takes or returns integers. Compare it with the quantized program, on "
            "inputs such as etbackend.quantization.edges_of(lowered).inputs[0].quantize(x)."
        )


def _is_quantized(model: Any) -> bool:
    nodes = model.graph.nodes if isinstance(model, ExportedProgram | fx.GraphModule) else ()
    return any(map(quantization.is_dequantize, nodes))


def judge(
    manager: EdgeProgramManager,
    method: str,
    calls: Sequence[Sequence[Any]],
    options: Mapping[str, Any],
    wants_repro: bool,
) -> tuple[list[Judged], Culprit | None]:
    """Return the integer operators, the worst first, and whatever is most at fault."""
    reference, elsewhere = _Stepwise(manager.exported_program(method), options), None
    for number, actual in enumerate(narrowing.tapped(manager, method, calls, options["native"])):
        reference.call = number
        faults = reference.check(calls[number], actual)
        if faults and not elsewhere:
            elsewhere = reference.blame(*faults[0])
    judged = sorted(reference.findings.values(), key=lambda each: each.rank, reverse=True)
    culprit = elsewhere
    if judged and judged[0].judged.problem:
        culprit = judged[0].culprit(options if wants_repro else None)
    return [each.judged for each in judged if each.unit.scheme], culprit


@dataclass(frozen=True)
class _Finding:
    judged: Judged
    call: int
    delegate: Any
    unit: Node
    values: repro.Values

    @property
    def rank(self) -> tuple[bool, int, float]:
        return self.judged.problem is not None, self.judged.steps, -(self.judged.decibels or 0)

    def culprit(self, options: Mapping[str, Any] | None) -> Culprit:
        """With `options`, it has a small program, if that shows the fault too."""
        assert self.judged.problem is not None
        piece = options and repro.build(self.delegate, members(self.unit), [self.values], options)
        return Culprit(
            call=self.call,
            problem=self.judged.problem,
            delegate=self.judged.delegate,
            backend=self.delegate.backend_id,
            operators=tuple(narrowing.suspect(part.fx) for part in self.unit.operators),
            program=piece if piece and piece.fails(exir.delegate_info(self.delegate)) else None,
        )


class _Stepwise(Reference):
    """Goes on from what the chip made of each operator."""

    def __init__(self, program: ExportedProgram, options: Mapping[str, Any]) -> None:
        super().__init__(program)
        self.call = 0
        self.findings: dict[fx.Node, _Finding] = {}
        self._options = options
        self._numbers = list(graphs.delegates(program.graph_module).values())
        self._opened: dict[Any, _Opened] = {}

    def check(self, inputs: Sequence[Any], actual: Mapping[str, Any]) -> list[tuple[fx.Node, str]]:
        """Make one call. Return what is wrong outside the integer operators."""
        faults = []

        def observe(node: fx.Node, expected: Any) -> Any:
            if node.name not in actual:
                return expected
            if problem := self._problem(graphs.producer(node), actual[node.name], expected):
                faults.append((graphs.producer(node), problem))
            return actual[node.name]

        self(inputs, observe)
        return faults

    def blame(self, node: fx.Node, problem: str) -> Culprit:
        delegate = self._integer_delegate(node)
        if delegate is None:
            return narrowing.blame(self, self.call, node, problem, self._options)
        return Culprit(self.call, problem, self._numbers.index(delegate), delegate.backend_id, ())

    def call_delegate(self, delegate: Any, *inputs: Any) -> list[Any]:
        if not is_integer(delegate):
            return super().call_delegate(delegate, *inputs)
        if delegate not in self._opened:
            self._opened[delegate] = _Opened(delegate, self._options["native"])
        opened = self._opened[delegate]
        actual, values = opened.run(inputs), dict[fx.Node, Any]()

        def observe(node: fx.Node, expected: Any) -> Any:
            values[node] = actual.get(node, expected)
            if node in actual and node in opened.units:
                self._note(delegate, opened.units[node], actual[node], expected, values)
            return values[node]

        return opened.reference(inputs, observe)

    def _note(self, delegate: Any, unit: Node, got: Any, want: Any, values: repro.Values) -> None:
        tolerance = self._options["tolerance"]
        if unit.scheme and unit.scheme.dynamic and tolerance is None:
            problem = numerics.difference(got, want, _DYNAMIC_TOLERANCE).problem
            problem = problem or numerics.steady_bias(got, want)
        else:
            problem = numerics.difference(got, want, tolerance).problem
        steps, drift, noise, is_noisy = 0, 0.0, None, False
        if any(value.quantization for value in unit.outputs) and _are_integers(got, want):
            steps, problem = _in_steps(got, want, self._options["steps"])
            drift = float((got.double() - want).mean()) if want.numel() >= _MANY else 0.0
        elif isinstance(want, Tensor):
            noise = decibels(got, want)
            is_noisy = noise < _NOISY and want.dtype == torch.float32
        place = unit.module, graphs.source_line(unit.fx), self._numbers.index(delegate)
        judged = Judged(unit.op, *place, steps, problem, drift, noise, is_noisy)
        found = _Finding(judged, self.call, delegate, unit, values)
        if unit.fx not in self.findings or found.rank > self.findings[unit.fx].rank:
            self.findings[unit.fx] = found

    def _problem(self, node: fx.Node, got: Any, want: Any) -> str | None:
        problem = numerics.difference(got, want, self._options["tolerance"]).problem
        is_rounded = quantization.is_quantize(node) or self._integer_delegate(node)
        if problem and is_rounded and _are_integers(got, want):
            problem = _in_steps(got, want, self._options["steps"])[1]
        if problem and self._integer_delegate(node) and decibels(got, want) >= _ALIKE:
            return None
        return problem

    def _integer_delegate(self, node: fx.Node) -> Any:
        delegate = graphs.is_delegate_call(node) and graphs.attribute(node.all_input_nodes[0])
        return delegate if delegate in self._opened else None


class _Opened:
    """One delegate, compiled again so that it returns the results of all its operators."""

    def __init__(self, delegate: Any, native: bool | None) -> None:
        inner, backend = delegate.original_module, exir.delegate_info(delegate)
        self.reference = Reference(inner)
        self.units: dict[fx.Node, Node] = {}
        for unit in read_graph(backend, inner, {}).nodes:  # type: ignore[arg-type]
            inside = set(members(unit))
            for result in (each for node in members(unit) for each in graphs.tensor_results(node)):
                if not inside.issuperset(result.users):
                    self.units[result] = unit
        copy = programs.copy_program(inner)
        copies = dict(zip(inner.graph.nodes, copy.graph.nodes, strict=True))
        hidden = [node for node in self.units if node not in graphs.results(inner.graph)]
        narrowing.return_too(copy, [copies[node] for node in hidden])
        _take_sizes_as_tensors(copy)
        self._results = [*programs.user_outputs(inner), *hidden]
        partitioner = AutoTagPartitioner(
            backend,  # type: ignore[arg-type]
            ops=map(graphs.op_name, graphs.operators(inner.graph_module)),
            compile_specs=[spec for spec in delegate.compile_specs if spec.key not in OWN_SPECS],
            legalize=False,
        )
        manager = EdgeProgramManager({"forward": copy}, compile_config=exir.unchecked())
        try:
            self._running = narrowing.load(manager.to_backend(partitioner), native)["forward"]
        except Exception as error:
            raise EtBackendError(
                f"To judge its operators one by one, compare() has {delegate.backend_id} compile a "
                f"partition with every value as an output, and that failed ({summary(error)}). Let "
                "compile() take a value that is both read and returned."
            ) from error

    def run(self, inputs: Sequence[Any]) -> dict[fx.Node, Any]:
        given = [torch.empty(x, dtype=torch.uint8) if type(x) is int else x for x in inputs]
        results = self._running.execute(given)[-len(self._results) :]
        return dict(zip(self._results, results, strict=True))


def _take_sizes_as_tensors(program: ExportedProgram) -> None:
    """A delegate can be given a dynamic size, but a method only a tensor of that length."""
    for node, spec in programs.inputs(program).items():
        if isinstance(size := node.meta.get("val"), torch.SymInt):
            with fakes.faking(program.graph):
                node.meta["val"] = torch.empty(size, dtype=torch.uint8)
            spec.arg, readers = TensorArgument(node.name), list(node.users)
            length = graphs.add_call(graphs.place_after(node), torch.ops.aten.sym_size.int, node, 0)
            for reader in readers:
                reader.replace_input_with(node, length)
    program.graph_module.recompile()


def _are_integers(got: Any, want: Any) -> bool:
    are_tensors = isinstance(got, Tensor) and isinstance(want, Tensor)
    is_alike = are_tensors and (got.dtype, got.shape) == (want.dtype, want.shape)
    return is_alike and not want.is_floating_point() and want.numel() > 0


def _in_steps(got: Tensor, want: Tensor, allowed: int) -> tuple[int, str | None]:
    errors = (got.long() - want.long()).abs()
    if (most := int(errors.max())) <= allowed:
        return most, None
    return most, (
        f"{int((errors > allowed).sum()):,} of {want.numel():,} integers are more than "
        f"{_text.count(allowed, 'step')} off, by up to {most}"
    )
