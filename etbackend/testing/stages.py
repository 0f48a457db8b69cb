"""The two halves of a case. They run in different processes, so only bytes carry the answer."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.exir import EdgeProgramManager, to_edge, to_edge_transform_and_lower
from torch.export import ExportedProgram

from etbackend import runtime, saving
from etbackend._compat import exir
from etbackend._ir import graphs, meta, programs, quantization
from etbackend.backend.operators import can_stay_whole
from etbackend.errors import EtBackendError, UnavailableError, summary
from etbackend.lowering import lower, prepare
from etbackend.named_backend import NamedBackend
from etbackend.quantization import with_integer_io
from etbackend.quantization.choosing import ONLY_MOVES
from etbackend.runtime import bridge
from etbackend.target import edits_graphs, integer_rules, target_of
from etbackend.testing import answers, declared, integers, ownership, scheme_suite, suites
from etbackend.testing.case import Builder, Case


@dataclass(frozen=True)
class Built:
    """A case after lowering."""

    payload: bytes = b""
    """The `.pte`, the calls and their expected results."""
    delegates: int = 0
    host_operators: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()
    cannot_run: str | None = None
    reached: tuple[str, ...] = ()
    left_out: str = ""
    """What of it the chip did not get, and why."""


class Compiler:
    """Lowers cases, and judges who owns their tensors."""

    def __init__(self, target: NamedBackend, route: str, quantize: bool = True) -> None:
        self._target, self._route, self._may_quantize = target, route, quantize
        self._quantizes = quantize and bool(integer_rules(target_of(target.partitioner())))

    def names(self, suite: str, only: Any) -> list[str]:
        return suites.names(suite, only, self._target, self._may_quantize)

    def declarations(self) -> list[str]:
        return list(map(str, declared.every(self._target.rules())))

    def is_from_declarations(self, name: str) -> bool:
        """Whether a case was made for this backend, so that no failure is the host's."""
        suites.find(name, self._target)
        return suites.is_opinfo(name) or name in scheme_suite.cases(self._target)

    def build(self, name: str, delegate: bool) -> Built:
        builder = suites.find(name, self._target)
        with warnings.catch_warnings(action="ignore"):
            case = builder()
            if case.quantize:
                return self._build_in_a_scheme(case, name.partition("/")[0])
            case = case.in_integers() if self._quantizes and case.in_integers else case
            return self._build_calls(case) if case.without else self._build(builder, delegate)

    def _build_in_a_scheme(self, case: Case, group: str) -> Built:
        """It takes and returns integers, so that they can be put at the ends of their ranges."""
        assert case.quantize
        if not case.labels:
            return Built(left_out="the backend's checks refuse every call that was offered")
        partitioner = self._target.partitioner()
        program = with_integer_io(case.quantize(partitioner))
        edge = self._lower(case, partitioner, program)
        if smaller := case.cut_down(edge.exported_program()):
            return self._build_in_a_scheme(smaller, group)
        left_out = _left_out(edge.exported_program(), group)
        calls = integers.across_the_ranges(program, case.calls)
        expected = answers.in_integers(program, calls, case.labels)
        built = _built(edge, expected.packed_with(saving.to_executorch(edge).buffer))
        return replace(built, left_out=left_out)

    def _build_calls(self, case: Case) -> Built:
        """Lower independent calls, leaving out those that the backend does not take whole."""
        if not case.labels:
            return Built(cannot_run="PyTorch has no such sample")
        partitioner, quantized = self._target.partitioner(), None
        if self._quantizes:  # Its second call has NaN and infinity, which integers do not.
            quantized = integers.quantized(replace(case, calls=case.calls[:1]), partitioner)
        edge = self._lower(case, partitioner, quantized)
        nodes = graphs.operators(edge.exported_program().graph_module)
        nodes = [node for node in nodes if not (quantized and quantization.is_conversion(node))]
        host = tuple(sorted({getattr(node.target, "__name__", "") for node in nodes}))
        if host and not self._target.is_host:
            assert case.without
            # A view is left in float for being beside a call that was refused.
            refused = [node for node in nodes if meta.why_in_float(node) != ONLY_MOVES] or nodes
            rest = case.without(set(map(graphs.module_path, refused)))
            if not rest.labels:
                return Built(host_operators=host)
            if rest.labels != case.labels:
                return self._build_calls(rest)
        if quantized:
            expected = answers.in_integers(quantized, answers.numbered(case.calls[:1]), case.labels)
        else:
            expected = answers.in_float(case)
        built = _built(edge, expected.packed_with(saving.to_executorch(edge).buffer))
        return replace(built, host_operators=host)

    def _build(self, builder: Builder, delegate: bool) -> Built:
        case = builder()
        if case.needs_lower and self._route != "lower":
            return Built(cannot_run="only etbackend.lower() can repair this model")
        try:
            expected, source = answers.in_float(builder()), _export(builder())
        except Exception as error:
            return Built(cannot_run=f"PyTorch cannot run or export it ({summary(error)})")
        excluded = case.host_ops if self._target.can_exclude else ()
        partitioner = self._target.partitioner(excluded)
        keys = list(case.model.state_dict())
        try:
            quantized = None
            # The host alone is asked whether it fails too, and a failure to quantize is not its.
            with contextlib.suppress(*[] if delegate else [Exception]):
                quantized = integers.quantized(case, partitioner) if self._quantizes else None
            partitioner = partitioner if delegate else None
            edge = self._lower(case, partitioner, quantized)
            program = edge.exported_program()
            faults = list(self._faults(program, source, partitioner, excluded))
            built = _built(edge)
            on_host = ownership.host_tensors(program)
            pte = edge.to_executorch().buffer
        except Exception as error:
            # ExecuTorch's own routes end in its own refusal, which etbackend cannot reword.
            if case.may_refuse and (isinstance(error, EtBackendError) or self._route != "lower"):
                return Built(cannot_run=summary(error))
            raise
        faults += ownership.repeats(pte, source, on_host)
        if list(case.model.state_dict()) != keys:
            faults.append("the caller's model was changed")
        if quantized:
            expected = answers.in_integers(quantized, answers.numbered(builder().calls))
        return replace(built, payload=expected.packed_with(pte), faults=tuple(faults))

    def _lower(
        self, case: Case, partitioner: Any, quantized: ExportedProgram | None
    ) -> EdgeProgramManager:
        if self._route == "lower" and quantized:
            return lower(quantized, partitioner=partitioner)
        if self._route == "lower":
            return lower(case.model, case.calls[0], partitioner, dynamic_shapes=case.dynamic_shapes)
        program = programs.copy_program(quantized) if quantized else _export(case)
        if self._route == "to_edge_transform_and_lower":
            return to_edge_transform_and_lower(
                program, partitioner=[partitioner] if partitioner else None
            )
        target, config = target_of(partitioner), None
        if quantized and partitioner:  # Its parts would have no scales.
            whole = filter(can_stay_whole, partitioner.ops_to_not_decompose(program)[0])
            config = exir.unchecked(whole)
        edge = to_edge(program, compile_config=config)
        edge = prepare(edge, partitioner) if edits_graphs(target) else edge
        return edge.to_backend(partitioner) if partitioner else edge

    def _faults(
        self, program: ExportedProgram, source: ExportedProgram, partitioner: Any, excluded: Any
    ) -> Iterator[str]:
        yield from ownership.unowned(program)
        # Other partitioners lack this option, and may pass constants in as they please.
        if not getattr(partitioner, "keep_shared_on_host", True):
            yield from ownership.passed_in(program, source, into_branches=self._route == "lower")
        if self._target.can_exclude:
            yield from ownership.needless(program, set(excluded))


class Runner:
    """Runs what `Compiler` built in ExecuTorch's runtime."""

    def __init__(self, target: NamedBackend, native: bool, tolerance: float | None) -> None:
        self._tolerance = tolerance
        self._backend = target.backend(native)
        if self._backend:
            runtime.register(self._backend, native=native)

    def why_unavailable(self) -> str | None:
        """Return the reason, if the backend says that its hardware is absent."""
        try:
            if self._backend:
                bridge.require_hardware(bridge.runtime_of(self._backend.id))
        except UnavailableError as error:
            return str(error)
        return None

    def run(self, payload: bytes) -> str | None:
        """Return the first difference from PyTorch, or None."""
        pte, expected = answers.unpacked(payload)
        return expected.first_difference(runtime.load(pte), self._tolerance)


def _built(edge: EdgeProgramManager, payload: bytes = b"") -> Built:
    program = edge.exported_program()
    counts = len(ownership.delegates(program)), ownership.host_operators(program)
    return Built(payload, *counts, reached=declared.reached(program))


def _left_out(program: ExportedProgram, group: str) -> str:
    """Return the first reason for which the host has what a case was to put to the test."""
    for node in graphs.operators(program.graph_module):
        for each in meta.refusals(node):
            if declared.short(each.operator) == group or each.kind == meta.Kind.TOO_LARGE:
                return f"a call of {each.operator} stayed on the host, since {each.reason}"
    return ""


def _export(case: Case) -> ExportedProgram:
    return torch.export.export(case.model, case.calls[0], dynamic_shapes=case.dynamic_shapes)
