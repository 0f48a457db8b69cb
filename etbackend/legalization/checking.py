"""Checks an author's rule against the operator that it replaces, on each call that it meets."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_arg

from etbackend._compat import pytree
from etbackend._ir import tensors
from etbackend.errors import EtBackendError, summary
from etbackend.legalization.calls import Call
from etbackend.numerics import difference
from etbackend.rewrites.rule import Rule

Change = Callable[[Tensor], Tensor]
_LARGE = (0.0, 1.0, -1.0, 100.0, -100.0)
_EXTREME = (math.inf, -math.inf, math.nan)
_ENOUGH, _MOST_DRAWS = 256, 32  # Small tensors are drawn several times, to get this many results.


def check(rule: Rule, call: Call, in_integers: bool) -> None:
    """Raise if it is wrong. Integers have no infinity and no NaN to be wrong at."""
    generator = torch.Generator().manual_seed(0)

    def among(values: tuple[float, ...]) -> Change:
        def sprinkle(x: Tensor) -> Tensor:
            picks = torch.randint(5 * len(values), x.shape, generator=generator)
            chosen = torch.tensor(values, dtype=x.dtype)[picks % len(values)]
            return torch.where(picks < len(values), chosen, x)

        return sprinkle

    for change in (torch.clone, torch.abs, among(_LARGE)):
        if problem := _problem(rule, call, change, generator):
            raise EtBackendError(
                f"The rule {rule.name} does not compute {call.op}: on random inputs, {problem}. "
                "Correct it, or give @rewrite a `tolerance` if it is meant as an approximation."
            )
    if in_integers or rule.finite_only:
        return
    if problem := _problem(rule, call, among(_EXTREME), generator, is_extreme=True):
        raise EtBackendError(
            f"The rule {rule.name} differs from {call.op} at infinities or NaN: {problem}. Correct "
            "it, or give @rewrite `finite_only=True` if the operator never meets those."
        )


def wrong(rule: Rule, call: Call, error: Exception) -> EtBackendError:
    cause = str(error) if isinstance(error, TypeError) else summary(error)
    return EtBackendError(
        f"The rule {rule.name} cannot stand for {call.op} ({cause}). It must take "
        f"({', '.join(call.arguments)}), and compute the same results in plain PyTorch."
    )


def _problem(
    rule: Rule, call: Call, change: Change, generator: torch.Generator, is_extreme: bool = False
) -> str | None:
    assert call.op is not None
    read = [index for index, result in enumerate(call.results) if result is not None]
    got: list[list[Tensor]] = [[] for _ in read]
    want: list[list[Tensor]] = [[] for _ in read]
    # Integers may be indices, so they come from ever smaller ranges until the operator takes them.
    ranges = [(-9, 10), (0, 2), (0, 1)]
    while len(got[0]) < _MOST_DRAWS and sum(x.numel() + 1 for x in got[0]) < _ENOUGH:
        arguments = _sample(call, change, ranges[0], generator)
        try:
            expected = pytree.tree_leaves(call.op(**arguments))
        except (RuntimeError, IndexError) as error:
            if ranges := ranges[1:]:
                continue
            raise EtBackendError(
                f"The rule {rule.name} cannot be checked, since {call.op} fails on random inputs "
                f"({summary(error)}). Leave it out."
            ) from error
        try:
            found = rule.apply(call.op, arguments)
        except Exception as error:
            raise wrong(rule, call, error) from error
        for place, index in enumerate(read):
            got[place].append(found[index])
            want[place].append(expected[index])
    for ours, theirs in zip(map(torch.stack, got), map(torch.stack, want), strict=True):
        if is_extreme:  # Where PyTorch makes NaN of an infinity, its own kernels often disagree.
            ours = ours.where(~theirs.isnan(), theirs)
        if problem := difference(ours, theirs, rule.tolerance).problem:
            return problem
    return None


def _sample(call: Call, change: Change, ends: tuple[int, int], generator: torch.Generator) -> Any:
    values = {}
    for node, fact in call.operands.items():
        like = tensors.example(node.meta["val"])
        if fact.value is not None or not isinstance(like, Tensor):
            values[node] = like if fact.value is None else fact.value
        elif like.is_floating_point() or like.is_complex():
            values[node] = change(like.normal_(generator=generator))
        else:
            low, high = (0, 2) if like.dtype == torch.bool else ends
            values[node] = like.copy_(torch.randint(low, high, like.shape, generator=generator))
    return map_arg(call.arguments, values.__getitem__)
