"""Cases made from the operators that a backend declares, and PyTorch's samples for them."""

import functools
import itertools
import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from etbackend import _compat
from etbackend._compat import OpOverload, exir
from etbackend.backend.operators import can_stay_whole, is_decomposed, overload, spellings
from etbackend.testing import declared, opinfo_calls, opinfo_variants
from etbackend.testing.case import Builder, Case, seeded
from etbackend.testing.opinfo_calls import Call, family_of
from etbackend.testing.opinfo_samples import answerable, has_one_answer, results_of, samples
from etbackend.testing.probes import Probe, Probes, inputs_of, labels_of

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
def cases(operators: frozenset[str], in_integers: frozenset[str]) -> dict[str, Builder]:
    """Return a case for each operator in each dtype, and for each variant that applies to it.

    Args:
        operators: Empty for those that the host has.
        in_integers: Those that are declared only with a scheme. Only float32 is quantized.
    """
    ops = set(map(_in_the_edge_dialect, operators or _host_operators()))
    only_quantized = set(map(_in_the_edge_dialect, in_integers))
    found: dict[str, Builder] = {}
    for op in sorted(ops, key=str):
        group = declared.short(str(op))
        if op.namespace == "aten" and (can_stay_whole(op) or not is_decomposed(op)):
            for dtype, variant, most in _variants(op):
                name = f"{group}/{str(dtype).removeprefix('torch.')}{variant and '-'}{variant}"
                if dtype == torch.float32 or op not in only_quantized:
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

    def probe(self, call: Call) -> Probe:
        weights = range(1, len(call.tensors)) if self.has_weights else ()
        return Probe(
            str(call), lambda *xs: call.on(xs).run()[: self.results], call.tensors, weights
        )


def _case(op: OpOverload, dtype: torch.dtype, variant: str, most: int) -> Case:
    return _case_of(_trials(op, dtype, variant, most))


@functools.lru_cache(maxsize=1)  # A case is built several times in a row.
def _trials(op: OpOverload, dtype: torch.dtype, variant: str, most: int) -> list[_Trial]:
    with seeded(), warnings.catch_warnings(action="ignore"):
        calls = _calls(op, dtype, variant)
        chosen = list(itertools.islice(answerable(op, calls), most))
        if not variant:  # They have a share of their own, or they would crowd the samples out.
            with_numbers = answerable(op, opinfo_variants.with_numbers(calls))
            chosen += itertools.islice(with_numbers, _MOST_CALLS)
        return [_trial(call, special=variant != "long") for call in chosen]


def _calls(op: OpOverload, dtype: torch.dtype, variant: str) -> list[Call]:
    if variant == "long":
        return opinfo_variants.long_reductions(op, dtype)
    calls = samples(op, dtype)
    empty = [call for call in calls if not all(map(Tensor.numel, call.tensors))]
    calls = [call for call in calls if call not in empty]
    if variant == "empty":
        return empty
    if variant == "channels_last":
        calls = [*reversed(calls), *opinfo_variants.with_numbers(calls)]
        return [each for call in calls for each in opinfo_variants.channels_last(call)]
    return calls


def _trial(call: Call, special: bool) -> _Trial:
    results = results_of(call)
    other = opinfo_variants.with_special_values(call) if special else call
    casts = family_of(call.op) in ("copy", "to_copy") or call.kwargs.get("dtype")
    # What an infinity becomes as an integer is undefined.
    if (casts and not results[0].is_floating_point()) or not has_one_answer(other):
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

    ordinary = [trial.probe(trial.call) for trial in trials]
    calls = [inputs_of(ordinary), inputs_of([trial.probe(trial.special) for trial in trials])]
    labels = labels_of(ordinary)
    return Case(Probes(ordinary), calls, labels=labels, without=without, in_integers=in_integers)


def _host_operators() -> list[str]:
    """Return the ATen operators for which the host has a kernel."""
    kernels = exir.host_kernels()
    packets = {name.partition(".")[0].removeprefix("aten::") for name in kernels}
    known = [getattr(torch.ops.aten, name) for name in packets if hasattr(torch.ops.aten, name)]
    ops = [getattr(packet, variant) for packet in known for variant in packet.overloads()]
    ops = [op for op in ops if not _compat.schema(op).is_mutable]
    return [*_AS_IN_ATEN, *(str(op) for op in ops if exir.kernel_name(op) in kernels)]
