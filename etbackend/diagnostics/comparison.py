"""`compare()`: does the `.pte` give PyTorch's numbers, and if not, whose fault is it?"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from executorch.exir import EdgeProgramManager
from torch import Tensor, nn
from torch.export import ExportedProgram

from etbackend import _files, _text, numerics
from etbackend._compat import exir, pytree
from etbackend._ir import tensors
from etbackend._ir.attributes import restoring, restoring_arrays, substitute
from etbackend._ir.reference import Reference, as_calls
from etbackend.diagnostics import narrowing
from etbackend.diagnostics import steps as stepwise
from etbackend.diagnostics.report import Report
from etbackend.diagnostics.steps import Judged
from etbackend.errors import EtBackendError
from etbackend.lowering import tracing
from etbackend.validation import Lowered, method_of, methods_of

_LEANING = 0.3  # Steps, on average. Such errors add up from layer to layer.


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
    operators: tuple[Judged, ...] = ()
    """The integer operators of the delegates, the furthest off first."""
    decibels: float | None = None
    """With those, the signal-to-noise of the worst output against the model."""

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
        yield from self._in_steps() if self.decibels is not None else self._headline()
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
        if others := [each for each in self.operators if each.problem][1:]:
            yield "These are off too:"
            yield _text.table([(each.op, each.module, each.problem) for each in others[:8]])

    def _headline(self) -> Iterator[str]:
        if self.matches:
            calls = _text.count(self.calls, "call")
            yield f"Matches PyTorch on {calls}, to {self.error:.1e} of the largest output."
        else:
            first = self.mismatches[0]
            yield f"Output {first.output} of call {first.call} is wrong: {first.problem}."

    def _in_steps(self) -> Iterator[str]:
        if self.culprit:
            yield f"An operator is wrong for the inputs that it got: {self.culprit.problem}."
        elif not self.matches:
            yield from self._headline()
        else:
            steps = [each.steps for each in self.operators if each.decibels is None]
            most = _text.count(max(steps, default=0), "step")
            limit = f"more than {most} off" if steps else "outside the tolerance"
            yield (
                f"Matches PyTorch on {_text.count(self.calls, 'call')}: none of "
                f"{_text.count(len(self.operators), 'integer operator')} is {limit}."
            )
        leaning = [o for o in self.operators if abs(o.drift) > _LEANING and not o.problem]
        for each in sorted(leaning, key=lambda each: -abs(each.drift))[:3]:
            place = f" in {each.module}" if each.module else ""
            yield f"{each.op}{place} is {each.drift:+.2f} steps off on average: check its rounding."
        for each in [o for o in self.operators if o.is_noisy and not o.problem][:3]:
            place = f" in {each.module}" if each.module else ""
            yield (
                f"{each.op}{place} has only {each.decibels:.0f} dB of signal to noise: check its "
                "scales, and how it rounds its operand."
            )
        if not self.error and not self.mismatches:
            yield "The outputs are exactly the model's."
        else:
            yield f"The worst output's signal-to-noise is {self.decibels:.1f} dB against the model."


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
    steps: int = 1,
) -> Comparison:
    """Run a lowered program in ExecuTorch's runtime and the model in PyTorch, and compare them.

    Neither the model's state nor the inputs are changed.

    Args:
        calls: A tuple of inputs, or a list of such tuples to run in order.
        kwargs: Keyword inputs for every call.
        tolerance: Relative to each element plus its tensor's median magnitude. By default 1e-4,
            or 2e-2 for 16-bit floats, and then a steady bias fails too. Integers must be equal.
        native: Which of a backend's runtimes to use. By default the registered one, or Python.
            What is registered stays as it is.
        narrow: On a mismatch, look for the delegate and the operator that cause it.
        steps: How far an integer operator may be off. A program with those is judged operator by
            operator, and `model` may be the quantized program or the float model.
    """
    if not isinstance(steps, int) or steps < 0:
        raise EtBackendError(f"`steps` must be a whole number from 0 up, not {steps!r}.")
    methods_of(lowered)  # Refuses anything else.
    method_of(lowered, method)
    sequence = as_calls(calls)
    if isinstance(lowered, ExportedProgram):
        lowered = EdgeProgramManager({method: lowered}, compile_config=exir.unchecked())
    running = narrowing.load(lowered, native)[method]
    options, program = {"tolerance": tolerance, "native": native}, lowered.exported_program(method)
    stepwise.check_edges(model, program, running.flatten(sequence[0], kwargs or {}))
    ours, theirs = ([tensors.clones((args, kwargs or {})) for args in sequence] for _ in range(2))
    # The runtime goes first, since it says best what is wrong with an input.
    results = [pytree.tree_leaves(running(*own[0], **own[1])) for own in ours]
    expected = _run_eagerly(model, method, theirs)
    pairs: dict[tuple[int, int], tuple[Any, Any]] = {}
    for number, (got, want) in enumerate(zip(results, expected, strict=True)):
        if len(got) != len(want):
            raise EtBackendError(
                f"The model returns {len(want)} values and the program {len(got)}. "
                "Pass the model that was lowered."
            )
        # The inputs come last, in case the model changes them.
        own, other = (running.flatten(*each[number]) for each in (ours, theirs))
        both = zip(got + own, want + other, strict=True)
        pairs |= {(number, index): pair for index, pair in enumerate(both)}
    found = {place: numerics.difference(*pair, tolerance) for place, pair in pairs.items()}
    error = max((each.error for each in found.values()), default=0.0)
    mismatches = [Mismatch(*place, each.problem) for place, each in found.items() if each.problem]
    flat = [running.flatten(*tensors.clones((args, kwargs or {}))) for args in sequence]
    if stepwise.has_integers(program):
        judged, culprit = stepwise.judge(lowered, method, flat, options | {"steps": steps}, narrow)
        plain = Comparison(False, len(sequence), error, tuple(mismatches), culprit)
        return _of_integers(replace(plain, operators=tuple(judged)), pairs, model)
    culprit = note = None
    if mismatches and narrow:
        flat = flat[: mismatches[0].call + 1]
        culprit = narrowing.narrow(lowered, method, flat, options)
        if culprit is None:
            note = _no_culprit(program, flat, expected, tolerance)
    return Comparison(not mismatches, len(sequence), error, tuple(mismatches), culprit, note)


def _of_integers(
    plain: Comparison, pairs: Mapping[tuple[int, int], tuple[Any, Any]], model: Any
) -> Comparison:
    """Rounding makes the outputs differ. That is a mismatch if it cannot account for them."""
    least = stepwise.least_decibels(model)
    ratios = {each: stepwise.decibels(*pairs[each.call, each.output]) for each in plain.mismatches}
    outputs = [stepwise.decibels(*pair) for pair in pairs.values() if isinstance(pair[1], Tensor)]
    worst = min([*ratios.values(), *outputs], default=numerics.ratio(1, 0))
    if plain.culprit:
        first = Mismatch(plain.culprit.call, 0, plain.culprit.problem)
        return replace(plain, mismatches=plain.mismatches or (first,), decibels=worst)
    wrong = tuple(each for each, ratio in ratios.items() if ratio < least)
    note = (
        "No backend is at fault: each operator is right for its inputs. A model that is too "
        "sensitive for these integers magnifies single steps, and signal_to_noise() shows where. "
        "Otherwise check your passes, and that this is the model that was lowered."
    )
    return replace(
        plain, matches=not wrong, mismatches=wrong, note=note if wrong else None, decibels=worst
    )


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
        return [
            pytree.tree_leaves(tensors.clones(function(*args, **kwargs))) for args, kwargs in calls
        ]


def _no_culprit(
    program: ExportedProgram, calls: list[list[Any]], expected: list[Any], tolerance: float | None
) -> str:
    reference = Reference(program)
    for inputs, want in zip(calls, expected, strict=False):
        pairs = zip(reference(inputs), want, strict=True)
        if any(numerics.difference(*pair, tolerance).problem for pair in pairs):
            return (
                "No backend is at fault: the lowered graph is wrong in PyTorch too. Check your "
                "passes, that the model is in eval mode, and that it has not changed since."
            )
    return "Each step is within the tolerance by itself, so small errors add up."
