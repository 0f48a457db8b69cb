"""What PyTorch gives for a case's calls, and how far from that a right backend may be."""

import copy
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from etbackend._compat import pytree
from etbackend.numerics import difference
from etbackend.quantization import edges_of
from etbackend.testing import integers
from etbackend.testing.case import Case
from etbackend.testing.integers import Call

_MARGIN = 1.001  # One step in float32 is not always the same size.

Place = tuple[str, str]
"""The name of a call, and such a name as `output 0`."""


@dataclass(frozen=True)
class Answers:
    calls: Mapping[str, Call]
    """In order, under what to call them in a message."""
    tensors: Mapping[Place, Tensor]
    labels: Sequence[str] = ()
    """What to call each output in a message."""
    slack: Mapping[Place, Tensor] = field(default_factory=dict)
    limits: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """Where each output of integers saturates."""

    def packed_with(self, pte: bytes) -> bytes:
        torch.save((pte, self), buffer := io.BytesIO())
        return buffer.getvalue()

    def first_difference(self, run: Any, tolerance: float | None) -> str | None:
        names = {f"output {index}": label for index, label in enumerate(self.labels)}
        for name, call in self.calls.items():
            found = dict(_observe(run, call))
            wanted = {label: x for (each, label), x in self.tensors.items() if each == name}
            if found.keys() != wanted.keys():
                return f"{name} has {', '.join(found)}, and PyTorch has {', '.join(wanted)}"
            for label, want in wanted.items():
                got = _snapped(found[label], want, self._slack(name, label, tolerance))
                if problem := difference(got, want, tolerance).problem:
                    if _differs_only_at(self.limits.get(label), got, want):
                        problem += ". It is wrong only at saturation"
                    return f"{name}, {names.get(label, label)}: {problem}"
        return None

    def _slack(self, name: str, label: str, tolerance: float | None) -> Tensor | None:
        """For integers, a tolerance is a share of their range."""
        slack, (low, high) = self.slack.get((name, label)), self.limits.get(label, (0, 0))
        return None if slack is None else slack + (tolerance or 0) * (high - low)


def unpacked(payload: bytes) -> tuple[bytes, Answers]:
    return torch.load(io.BytesIO(payload), weights_only=False)


def numbered(calls: Sequence[Call]) -> dict[str, Call]:
    return {f"call {number}": call for number, call in enumerate(calls, 1)}


def in_float(case: Case) -> Answers:
    calls = numbered(case.calls)
    return Answers(calls, _observed(case.model, calls), case.labels)


def in_integers(
    program: ExportedProgram, calls: Mapping[str, Call], labels: Sequence[str] = ()
) -> Answers:
    exact = integers.exactly(program)
    expected = _observed(next(exact), calls)

    def furthest(runs: Iterator[Any]) -> dict[Place, Tensor]:
        errors = {place: torch.zeros(want.shape).double() for place, want in expected.items()}
        for run in runs:
            for place, found in _observed(run, calls).items():
                if found.shape == expected[place].shape and not found.is_complex():
                    error = (found.double() - expected[place].double()).abs().nan_to_num(0.0, 0.0)
                    errors[place] = errors[place].maximum(error)
        return errors

    steps = furthest(integers.one_step_off(exact))
    others = furthest(integers.other_right_answers(exact))
    slack = {place: steps[place].max() + x for place, x in others.items() if x.numel()}
    limits = {f"output {n}": (q.min, q.max) for n, q in enumerate(edges_of(program).outputs) if q}
    return Answers(calls, expected, labels, slack, limits)


def _observed(run: Any, calls: Mapping[str, Call]) -> dict[Place, Tensor]:
    given = copy.deepcopy(calls)
    return {(name, label): x for name in given for label, x in _observe(run, given[name])}


def _observe(run: Any, call: Call) -> Iterator[tuple[str, Tensor]]:
    """Make one call. Yield its outputs, and its inputs, which it may have changed."""
    for kind, values in (("output", run(*call)), ("input", call)):
        for index, value in enumerate(pytree.tree_leaves(values)):
            if isinstance(value, Tensor):
                yield f"{kind} {index}", value.detach().clone()


def _is_like(got: Tensor, want: Tensor) -> bool:
    return (got.dtype, got.shape) == (want.dtype, want.shape) and not want.is_complex()


def _snapped(got: Tensor, want: Tensor, slack: Tensor | None) -> Tensor:
    """Return what is expected in place of each element that is within `slack` of it."""
    if slack is None or not _is_like(got, want):
        return got
    return torch.where((got.double() - want.double()).abs() <= slack * _MARGIN, want, got)


def _differs_only_at(limits: tuple[int, int] | None, got: Tensor, want: Tensor) -> bool:
    if limits is None or not _is_like(got, want):
        return False
    return set(want.long()[got.long() != want.long()].tolist()) <= set(limits)
