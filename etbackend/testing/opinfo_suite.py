"""Cases made from the operators that a backend declares, and PyTorch's samples for them."""

import contextlib
import functools
import itertools
import math
import random
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from etbackend import _compat
from etbackend._compat import OpOverload, exir
from etbackend.backend.operators import can_stay_whole, is_decomposed, overload, spellings
from etbackend.numerics import difference
from etbackend.testing import opinfo_calls, opinfo_variants
from etbackend.testing.case import Builder, Case, seeded
from etbackend.testing.opinfo_calls import Call, family_of

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_DTYPES = (*_FLOATS, *_INTEGERS, torch.complex64)
_MOST_CALLS, _FEWER_CALLS = 40, 8  # In an operator's first dtype, and in each of its other cases.
_INTEGER_CALLS = 12  # Quantizing them takes as long again, and each has its conversions to lower.
_LAYERS = {"conv1d", "conv2d", "convolution", "linear"}
_UNDEFINED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty"}
_ANY_INDEX_OF_A_TIE = {"kthvalue", "median", "mode", "sort", "topk"}
_AS_IN_ATEN = {
    "dim_order_ops._clone_dim_order.default": "aten.clone.default",
    "dim_order_ops._to_dim_order_copy.default": "aten._to_copy.default",
}


@functools.cache
def cases(operators: frozenset[str] | None) -> dict[str, Builder]:
    """Return a case for each operator in each dtype, and for each variant that applies to it.

    Args:
        operators: None for those that the host has.
    """
    ops = set(map(_in_the_edge_dialect, operators or _host_operators()))
    found: dict[str, Builder] = {}
    for op in sorted(ops, key=str):
        group = str(op).removeprefix("aten.").removesuffix(".default")
        if op.namespace == "aten" and (can_stay_whole(op) or not is_decomposed(op)):
            for dtype, variant, most in _variants(op):
                name = f"{group}/{str(dtype).removeprefix('torch.')}{variant and '-'}{variant}"
                found[name] = functools.partial(_case, op, dtype, variant, most)
    return found


def _in_the_edge_dialect(name: str) -> OpOverload:
    last = spellings(overload(name))[-1]
    return overload(_AS_IN_ATEN.get(last, last))


def _variants(op: OpOverload) -> Iterator[tuple[torch.dtype, str, int]]:
    infos = [] if family_of(op) in _UNDEFINED else opinfo_calls.infos(op)
    dtypes = [d for d in _DTYPES if any(info.supports_dtype(d, "cpu") for info in infos)]
    for dtype in dtypes:
        yield dtype, "", _MOST_CALLS if dtype == dtypes[0] else _FEWER_CALLS
        if dtype == dtypes[0]:
            yield dtype, "empty", _FEWER_CALLS
            yield dtype, "channels_last", _FEWER_CALLS
        if dtype in _FLOATS and family_of(op) in opinfo_variants.LONG:
            yield dtype, "long", _FEWER_CALLS


@dataclass(frozen=True)
class _Trial:
    """A call, the same with special values, and how many of its results are worth comparing."""

    call: Call
    special: Call
    results: int
    has_weights: bool = False
    """Whether its tensors but the first are constants, as an integer chip wants them."""

    def inputs(self, call: Call) -> list[Tensor]:
        return call.tensors[:1] if self.has_weights else call.tensors


def _case(op: OpOverload, dtype: torch.dtype, variant: str, most: int) -> Case:
    return _case_of(_trials(op, dtype, variant, most))


@functools.lru_cache(maxsize=1)  # A case is built several times in a row.
def _trials(op: OpOverload, dtype: torch.dtype, variant: str, most: int) -> list[_Trial]:
    with seeded(), warnings.catch_warnings(action="ignore"):
        calls = _calls(op, dtype, variant)
        chosen = _first_answerable(op, calls, most)
        if not variant:  # They have a share of their own, or they would crowd the samples out.
            chosen += _first_answerable(op, opinfo_variants.with_numbers(calls), _MOST_CALLS)
        return [_trial(call, special=variant != "long") for call in chosen]


def _first_answerable(op: OpOverload, calls: Iterable[Call], most: int) -> list[Call]:
    """Return distinct calls of `op` itself, made from calls of any of its overloads."""
    distinct = {}
    for recorded in calls:
        if not _gives_a_tensor_for_a_number(call := replace(recorded, op=op)):
            distinct[str(call), *map(Tensor.stride, call.tensors)] = call
    return list(itertools.islice(filter(_has_one_answer, distinct.values()), most))


def _gives_a_tensor_for_a_number(call: Call) -> bool:
    """PyTorch takes a tensor of one element there, and export cannot."""
    pairs = zip(call.args, _compat.schema(call.op).arguments, strict=False)
    return any(isinstance(arg, Tensor) and "Tensor" not in str(to.type) for arg, to in pairs)


def _calls(op: OpOverload, dtype: torch.dtype, variant: str) -> list[Call]:
    if variant == "long":
        return opinfo_variants.long_reductions(op, dtype)
    calls = _samples(op, dtype)
    empty = [call for call in calls if not all(map(Tensor.numel, call.tensors))]
    calls = [call for call in calls if call not in empty]
    if variant == "empty":
        return empty
    if variant == "channels_last":
        calls = [*reversed(calls), *opinfo_variants.with_numbers(calls)]
        return [each for call in calls for each in opinfo_variants.channels_last(call)]
    return calls


@functools.lru_cache(maxsize=1)
def _samples(op: OpOverload, dtype: torch.dtype) -> list[Call]:
    """Return calls in an order that differs by dtype, so that the first few cover the most."""
    random.seed(0)  # A few samples are drawn with these.
    np.random.seed(0)
    with seeded():
        calls = list(opinfo_calls.from_samples(op, dtype))
    random.Random(str(dtype)).shuffle(calls)
    return calls


def _has_one_answer(call: Call) -> bool:
    """Whether PyTorch runs it, and any right implementation would agree with it."""
    if family_of(call.op) == "topk" and (call.args[4:] == (False,)):  # It is not sorted.
        return False
    try:
        results = _results(call)
    except Exception:
        return False
    if not results or not all(isinstance(x, Tensor) and x.is_cpu for x in results):
        return False
    # A small random result, such as one element's dropout, often repeats by chance.
    for _ in range(32 if torch.Tag.nondeterministic_seeded in call.op.tags else 1):
        if any(difference(*pair, 0).problem for pair in zip(results, _results(call), strict=True)):
            return False
    if opinfo_variants.is_pointwise(call.op):
        return True
    with contextlib.suppress(RuntimeError):  # Some refuse float64 beside their `dtype` argument.
        exact = _results(call.map(_for_a_second_opinion))
        pairs = [(x, y.to(x.dtype)) for x, y in zip(results, exact, strict=True)]
        # Both ways: where the exact answer is zero, PyTorch's rounding noise would set the scale.
        return not any(difference(x, y).problem or difference(y, x).problem for x, y in pairs)
    return True


def _for_a_second_opinion(x: Tensor) -> Tensor:
    """Widen floats to float64. Nudge those that already are, which moves the rounding noise."""
    if x.dtype == torch.float64:
        return x * (1 + 1e-10 / 3)
    return x.double() if x.is_floating_point() else x


def _results(call: Call) -> list[Tensor]:
    """Run the call. A bag's later results are notes for the gradient, which differ by kernel."""
    return call.run()[:1] if family_of(call.op) == "embedding_bag" else call.run()


def _trial(call: Call, special: bool) -> _Trial:
    results = _results(call)
    other = opinfo_variants.with_special_values(call) if special else call
    casts = family_of(call.op) in ("copy", "to_copy") or call.kwargs.get("dtype")
    # What an infinity becomes as an integer is undefined.
    if (casts and not results[0].is_floating_point()) or not _has_one_answer(other):
        other = call
    if family_of(call.op) in _ANY_INDEX_OF_A_TIE:
        values = [each.tensors[0].nan_to_num(1e3) for each in (call, other)]
        if any(x.unique().numel() < x.numel() for x in values):
            return _Trial(call, other, 1)
    return _Trial(call, other, len(results))


def _case_of(trials: Sequence[_Trial]) -> Case:
    def without(modules: Collection[str]) -> Case:
        return _case_of([t for n, t in enumerate(trials) if f"calls.{n}" not in modules])

    def in_integers() -> Case:
        finite = [t for t in trials if all(x.isfinite().all() for x in t.call.tensors)]
        some = finite[:: math.ceil(len(finite) / _INTEGER_CALLS) or 1]
        return _case_of([replace(t, has_weights=family_of(t.call.op) in _LAYERS) for t in some])

    ordinary = tuple(x.clone() for trial in trials for x in trial.inputs(trial.call))
    special = tuple(x.clone() for trial in trials for x in trial.inputs(trial.special))
    labels = tuple(f"result {n} of {trial.call}" for trial in trials for n in range(trial.results))
    return Case(
        _Calls(trials), [ordinary, special], labels=labels, without=without, in_integers=in_integers
    )


class _Calls(nn.Module):
    """Makes independent calls, since one lowering for each would take ten times as long."""

    def __init__(self, trials: Sequence[_Trial]) -> None:
        super().__init__()
        self.calls = nn.ModuleList(map(_OneCall, trials))

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        given = iter(inputs)
        return [result for call in self.calls for result in call(given)]


class _OneCall(nn.Module):
    def __init__(self, trial: _Trial) -> None:
        super().__init__()
        self.run = lambda given: trial.call.map(lambda _: next(given)).run()[: trial.results]
        self.inputs = len(trial.inputs(trial.call))
        self.weights = nn.ParameterList(
            nn.Parameter(x.clone(), requires_grad=False) for x in trial.call.tensors[self.inputs :]
        )

    def forward(self, given: Iterator[Any]) -> list[Tensor]:
        return self.run(iter([*itertools.islice(given, self.inputs), *self.weights]))


def _host_operators() -> list[str]:
    """Return the ATen operators for which the host has a kernel."""
    kernels = exir.host_kernels()
    packets = {name.partition(".")[0].removeprefix("aten::") for name in kernels}
    known = [getattr(torch.ops.aten, name) for name in packets if hasattr(torch.ops.aten, name)]
    ops = [getattr(packet, variant) for packet in known for variant in packet.overloads()]
    ops = [op for op in ops if not _compat.schema(op).is_mutable]
    return [*_AS_IN_ATEN, *(str(op) for op in ops if exir.kernel_name(op) in kernels)]
