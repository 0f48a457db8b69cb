"""`compare()`: does the `.pte` give PyTorch's numbers, and if not, whose fault is it?"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from executorch.exir import EdgeProgramManager
from torch import Tensor, nn
from torch.export import ExportedProgram

from etbackend import _files, _text
from etbackend._compat import exir, pytree
from etbackend._ir import tensors
from etbackend._ir.attributes import restoring, restoring_arrays, substitute
from etbackend.diagnostics import narrowing
from etbackend.diagnostics.reference import Reference
from etbackend.diagnostics.report import Report
from etbackend.errors import EtBackendError
from etbackend.lowering import tracing
from etbackend.numerics import difference
from etbackend.validation import Lowered, methods_of


@dataclass(frozen=True)
class Mismatch:
    call: int
    output: int
    problem: str


@dataclass(frozen=True)
class Comparison(Report):
    """The result of `compare`. It is truthy when the numbers match."""

    matches: bool
    calls: int
    error: float
    """The largest finite error in any output, over that output's largest magnitude."""
    mismatches: tuple[Mismatch, ...]
    culprit: narrowing.Culprit | None = None
    note: str | None = None
    """What is known when there is a mismatch and no culprit."""

    def __bool__(self) -> bool:
        return self.matches

    def save_repro(self, folder: _files.StrPath) -> Path:
        """Write `repro.py`, which runs the culprit alone, and its data. Return its path."""
        if not self.culprit or not self.culprit.program:
            raise EtBackendError("No operator of a delegate went wrong by itself: nothing to save.")
        return self.culprit.program.save(folder)

    def __str__(self) -> str:
        return self.describe("save_repro(folder) writes a small program that shows it.")

    def describe(self, repro_hint: str) -> str:
        """Return the text, which ends with `repro_hint` if a small program shows the fault."""
        return "\n".join(self._lines(repro_hint))

    def _lines(self, repro_hint: str) -> Iterator[str]:
        if self.matches:
            calls = _text.count(self.calls, "call")
            yield f"Matches PyTorch on {calls}, to {self.error:.1e} of the largest output."
            return
        first = self.mismatches[0]
        yield f"Output {first.output} of call {first.call} is wrong: {first.problem}."
        if self.note:
            yield self.note
        if culprit := self.culprit:
            place = f"delegate {culprit.delegate} ({culprit.backend})"
            where = "the host" if culprit.delegate is None else place
            yield f"It starts in {where}, on call {culprit.call}."
            for suspect in culprit.operators[:8]:
                module = f" in {suspect.module}" if suspect.module else ""
                part = f", rewritten with {suspect.part}" if suspect.part else ""
                yield f"  {suspect.op}{module}{part}"
                yield f"    {suspect.source or 'no source line'}"
            if culprit.state:
                yield f"They keep the state {', '.join(map(repr, culprit.state))}."
            if culprit.program:
                yield repro_hint
            elif culprit.is_dynamic and not culprit.operators:
                yield "Its operators are right with static shapes, so check how it handles sizes."
            elif not culprit.operators:
                yield "No smaller program shows it, so check what it assumes of the whole."


@exir.quiet()
def compare(
    model: nn.Module | ExportedProgram | Callable[..., Any],
    lowered: Lowered,
    calls: tuple[Any, ...] | Sequence[tuple[Any, ...]],
    *,
    kwargs: Mapping[str, Any] | None = None,
    method: str = "forward",
    tolerance: float | None = None,
    native: bool | None = None,
    narrow: bool = True,
) -> Comparison:
    """Run a lowered program in ExecuTorch's runtime and the model in PyTorch, and compare them.

    Neither the model's state nor the inputs are changed.

    Args:
        calls: A tuple of inputs, or a list of such tuples to run in order.
        kwargs: Keyword inputs for every call.
        tolerance: Relative to each element plus its tensor's median magnitude. By default 1e-4,
            or 2e-2 for 16-bit floats. Integers must be equal.
        native: Which of a backend's runtimes to use. By default the registered one, or Python.
            What is registered stays as it is.
        narrow: On a mismatch, look for the delegate and the operator that cause it.
    """
    methods_of(lowered)  # Refuses anything else.
    sequence = [calls] if isinstance(calls, tuple) else calls
    if not isinstance(sequence, list) or {type(call) for call in sequence} != {tuple}:
        raise EtBackendError(
            "`calls` is a tuple of inputs, such as (x,), or a list of such tuples."
        )
    if isinstance(lowered, ExportedProgram):
        lowered = EdgeProgramManager({method: lowered}, compile_config=exir.unchecked())
    running = narrowing.load(lowered, native)[method]
    ours, theirs = ([_copy((args, kwargs or {})) for args in sequence] for _ in range(2))
    expected, mismatches, error = _run_eagerly(model, method, theirs), [], 0.0
    for number, (own, other, want) in enumerate(zip(ours, theirs, expected, strict=True)):
        got = pytree.tree_leaves(running(*own[0], **own[1]))
        if len(got) != len(want):
            raise EtBackendError(
                f"The model returns {len(want)} values and the program {len(got)}. "
                "Pass the model that was lowered."
            )
        # The inputs come last, in case the model changes them.
        pairs = zip(got + running.flatten(*own), want + running.flatten(*other), strict=True)
        for index, found in enumerate(difference(*pair, tolerance) for pair in pairs):
            error = max(error, found.error)
            mismatches += [Mismatch(number, index, found.problem)] if found.problem else []
    culprit = note = None
    if mismatches and narrow:
        flat = [running.flatten(args, kwargs or {}) for args in sequence[: mismatches[0].call + 1]]
        culprit = narrowing.narrow(
            lowered, method, flat, {"tolerance": tolerance, "native": native}
        )
        if culprit is None:
            note = _no_culprit(lowered.exported_program(method), flat, expected, tolerance)
    return Comparison(not mismatches, len(sequence), error, tuple(mismatches), culprit, note)


def _run_eagerly(model: Any, method: str, calls: Sequence[Any]) -> list[list[Any]]:
    """Return the model's flat outputs for each call. It runs on copies of its tensors."""
    if inspect.ismethod(model):
        model, method = model.__self__, model.__name__
    if isinstance(model, ExportedProgram):
        model, method = model.module(), "forward"
    if not isinstance(model, nn.Module):
        raise EtBackendError(
            f"Cannot compare with a {type(model).__name__}. Give the nn.Module or ExportedProgram "
            "first, and the lowered program second."
        )
    function = model if method == "forward" else getattr(model, method, model)
    copy = functools.cache(tensors.copy)  # Tensors hash by identity, so ties hold.
    with tracing.exclusively(), restoring_arrays(model), restoring(model), torch.no_grad():
        substitute(model, lambda found: copy(found.value))
        return [pytree.tree_leaves(_copy(function(*args, **kwargs))) for args, kwargs in calls]


def _copy(values: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), values)


def _no_culprit(
    program: ExportedProgram, calls: list[list[Any]], expected: list[Any], tolerance: float | None
) -> str:
    reference = Reference(program)
    for inputs, want in zip(calls, expected, strict=False):
        pairs = zip(reference(inputs), want, strict=True)
        if any(difference(*pair, tolerance).problem for pair in pairs):
            return (
                "No backend is at fault: the lowered graph is wrong in PyTorch too. Check your "
                "passes, that the model is in eval mode, and that it has not changed since."
            )
    return "Each step is within the tolerance by itself, so small errors add up."
