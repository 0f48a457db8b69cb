"""Which of OpInfo's samples make a fair test: those that have one right answer."""

import contextlib
import functools
import random
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from etbackend import _compat
from etbackend._compat import OpOverload
from etbackend.numerics import difference
from etbackend.testing import opinfo_calls, opinfo_variants
from etbackend.testing.case import seeded
from etbackend.testing.opinfo_calls import Call, family_of


def answerable(op: OpOverload, calls: Iterable[Call]) -> Iterator[Call]:
    """Return distinct calls of `op` itself, made from calls of any of its overloads."""
    distinct = {}
    for recorded in calls:
        if not _gives_a_tensor_for_a_number(call := replace(recorded, op=op)):
            distinct[str(call), *map(Tensor.stride, call.tensors)] = call
    return filter(has_one_answer, distinct.values())


def _gives_a_tensor_for_a_number(call: Call) -> bool:
    """PyTorch takes a tensor of one element there, and export cannot."""
    pairs = zip(call.args, _compat.schema(call.op).arguments, strict=False)
    return any(isinstance(arg, Tensor) and "Tensor" not in str(to.type) for arg, to in pairs)


@functools.lru_cache(maxsize=1)
def samples(op: OpOverload, dtype: torch.dtype) -> list[Call]:
    """Return calls in an order that differs by dtype, so that the first few cover the most."""
    random.seed(0)  # A few samples are drawn with these.
    np.random.seed(0)
    with seeded():
        calls = list(opinfo_calls.from_samples(op, dtype))
    random.Random(str(dtype)).shuffle(calls)
    return calls


def has_one_answer(call: Call) -> bool:
    """Whether PyTorch runs it, and any right implementation would agree with it."""
    if family_of(call.op) == "topk" and (call.args[4:] == (False,)):  # It is not sorted.
        return False
    try:
        results = results_of(call)
    except Exception:
        return False
    if not results or not all(isinstance(x, Tensor) and x.is_cpu for x in results):
        return False
    # A small random result, such as one element's dropout, often repeats by chance.
    for _ in range(32 if torch.Tag.nondeterministic_seeded in call.op.tags else 1):
        if any(
            difference(*pair, 0).problem for pair in zip(results, results_of(call), strict=True)
        ):
            return False
    if opinfo_variants.is_pointwise(call.op):
        return True
    with contextlib.suppress(RuntimeError):  # Some refuse float64 beside their `dtype` argument.
        exact = results_of(call.map(_for_a_second_opinion))
        pairs = [(x, y.to(x.dtype)) for x, y in zip(results, exact, strict=True)]
        # Both ways: where the exact answer is zero, PyTorch's rounding noise would set the scale.
        return not any(difference(x, y).problem or difference(y, x).problem for x, y in pairs)
    return True


def _for_a_second_opinion(x: Tensor) -> Tensor:
    """Widen floats to float64. Nudge those that already are, which moves the rounding noise."""
    if x.dtype == torch.float64:
        return x * (1 + 1e-10 / 3)
    return x.double() if x.is_floating_point() else x


def results_of(call: Call) -> list[Tensor]:
    """Run the call. A bag's later results are notes for the gradient, which differ by kernel."""
    return call.run()[:1] if family_of(call.op) == "embedding_bag" else call.run()
