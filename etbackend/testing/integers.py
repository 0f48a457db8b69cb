"""Quantizes a case for an integer backend, and works out how far off a right one may be."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import pytree
from etbackend._ir import graphs, meta, programs, quantization
from etbackend.quantization import quantize
from etbackend.testing.case import Case

_RANDOM_RUNS = 8

Nudge = Callable[[Tensor], Tensor | int]
"""Gives the steps to add to some integers."""


def quantized(case: Case, partitioner: Any) -> ExportedProgram | None:
    """Return None if the inputs have no place among integers."""
    tensors = [x for x in pytree.tree_leaves(case.calls) if isinstance(x, Tensor)]
    if not all(x.isfinite().all() for x in tensors):
        return None
    # Zeros alone give no scale, and a sample may well be a single 0.
    ones = pytree.tree_map_only(Tensor, _ones_for_zeros, case.calls[0])
    options = {"calibration": [*case.calls, ones], "dynamic_shapes": case.dynamic_shapes}
    return quantize(case.model, case.calls[0], partitioner, goal=None, **options)


def _ones_for_zeros(x: Tensor) -> Tensor:
    return x + 1 if x.is_floating_point() and not x.any() else x


def exactly(program: ExportedProgram) -> Callable[..., Any]:
    """Return a function that runs the program in PyTorch, from its initial state."""
    return programs.with_own_tensors(program).module(check_guards=False)


def one_step_off(program: ExportedProgram) -> Iterator[Callable[..., Any]]:
    """Yield the program as chips might run it whose every result is one step off.

    How far that takes the outputs is how far a right backend's may be.
    """
    generator = torch.Generator().manual_seed(0)

    def at_random(integers: Tensor) -> Tensor:
        return torch.randint(2, integers.shape, generator=generator) * 2 - 1

    nudges: list[Nudge] = [lambda _: 1, lambda _: -1, *[at_random] * _RANDOM_RUNS]
    for nudge in nudges:
        yield _Nudged(exactly(program), nudge).run


class _Nudged(fx.Interpreter):
    def __init__(self, module: Any, nudge: Nudge) -> None:
        super().__init__(module)
        self._nudge = nudge

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if not quantization.is_quantize(n):
            return value
        is_dynamic = len(n.all_input_nodes) > 1
        if not is_dynamic and not meta.QUANTIZED.of(graphs.producer(n.all_input_nodes[0])):
            return value  # The host rounds it.
        return (value.long() + self._nudge(value)).clamp(*quantization.limits(n)).to(value.dtype)
