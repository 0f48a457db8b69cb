"""Quantizes a case for an integer backend, and works out how far off a right one may be."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import pytree
from etbackend._ir import graphs, meta, programs, quantization, traits
from etbackend._ir.traits import Trait
from etbackend.quantization import (
    TABLE,
    edges_of,
    interpolate,
    interpolated_table,
    lookup_table,
    quantize,
)
from etbackend.testing.case import Case

_RANDOM_RUNS = 8
_OWN_METHOD = 16  # The steps, of 65,536, by which a function such as LiteRT's softmax may be off.

Call = tuple[Any, ...]
Run = Callable[..., Any]
Values = Mapping[fx.Node, Any]
Change = Callable[[fx.Node, Tensor, Values], Tensor]
"""Takes a quantize, its integers and the values so far, and gives other integers."""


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


def across_the_ranges(program: ExportedProgram, calls: Sequence[Call]) -> dict[str, Call]:
    """Return the calls in a program's integers, and further ones that reach the ends of those."""
    edges = edges_of(program).inputs
    generator = torch.Generator().manual_seed(0)

    def converted(call: Call) -> Call:
        pairs = zip(edges, call, strict=True)
        return tuple(q.quantize(x) if q and x.is_floating_point() else x for q, x in pairs)

    def filled(shares: Callable[[int, int], Tensor]) -> Call:
        """`shares(input's place, count)` says how far up its range each element is, from 0 to 1."""
        call = []
        for place, (q, x) in enumerate(zip(edges, converted(calls[0]), strict=True)):
            if q or x.is_floating_point():  # Indices and masks stay as they are.
                low, high = (q.min, q.max) if q else x.aminmax()
                if q and x.long().min() > q.zero_point:  # It may be a root's, or a logarithm's.
                    low = int(q.zero_point) + 1
                values = low + (high - low) * shares(place, x.numel()).view(x.shape)
                x = (values.round() if q else values).to(x.dtype)
            call.append(x)
        return tuple(call)

    def evenly(_: int, count: int) -> Tensor:
        return torch.linspace(0, 1, count)[torch.randperm(count, generator=generator)]

    def either(_: int, count: int) -> Tensor:
        return torch.randint(2, [count], generator=generator)

    return {f"call {n}": converted(call) for n, call in enumerate(calls, 1)} | {
        "with operands all over their ranges": filled(evenly),
        "with operands at both ends of their ranges": filled(either),
        "with operands at the top of their ranges": filled(lambda _, n: torch.ones(n)),
        "with operands at the bottom of their ranges": filled(lambda _, n: torch.zeros(n)),
        "with operands at opposite ends": filled(lambda place, n: torch.full([n], place % 2)),
    }


def exactly(program: ExportedProgram) -> Iterator[Run]:
    """Yield, without end, functions that run the program in PyTorch from its initial state."""
    fresh = (
        programs.with_own_tensors(program).module(check_guards=False) for _ in itertools.count()
    )
    has_state = any(entry.is_state for entry in programs.stored(program).values())
    return fresh if has_state else itertools.repeat(next(fresh))


def one_step_off(exact: Iterator[Run]) -> Iterator[Run]:
    """Yield the program as chips might run it whose every result is one step off.

    How far that takes the outputs is how far a right backend's may be.
    """
    generator = torch.Generator().manual_seed(0)

    def at_random(node: fx.Node, integers: Tensor, values: Values) -> Tensor:
        return integers + torch.randint(2, integers.shape, generator=generator) * 2 - 1

    changes: list[Change] = [lambda _, x, __: x + 1, lambda _, x, __: x - 1]
    for change in (*changes, *[at_random] * _RANDOM_RUNS):
        yield _Changed(next(exact), change).run


def other_right_answers(exact: Iterator[Run]) -> Iterator[Run]:
    """Yield it as chips run it that approximate in 16 bits, or give anything for a log of 0."""

    def approximated(sign: int) -> Change:
        return lambda node, x, values: x + sign * _approximation_error(node, values)

    def where_undefined(integer: int) -> Change:
        return lambda node, x, values: x.where(values[node.all_input_nodes[0]].isfinite(), integer)

    for change in (*map(approximated, (1, -1)), *map(where_undefined, (2**31, -(2**31)))):
        yield _Changed(next(exact), change).run


def _approximation_error(quantize: fx.Node, values: Values) -> Tensor | int:
    """No real chip has a table for each int16. It interpolates, or has a method of its own."""
    node = quantize.all_input_nodes[0]
    is_unary = len(node.all_input_nodes) == 1 and node.args[:1] == tuple(node.all_input_nodes)
    if not is_unary or quantization.is_conversion(node):
        return 0
    source = node.all_input_nodes[0]
    operand, result = (quantization.read(each, values.get) for each in (source, quantize))
    if not operand or not result or operand.dtype != torch.int16 or operand.scale.dim():
        return 0
    if "softmax" in graphs.family(node):
        return _OWN_METHOD
    if not traits.has(node, Trait.POINTWISE) or traits.has(node, Trait.CLAMP | Trait.COPY):
        return 0

    def function(x: Tensor) -> Tensor:
        return node.target(x, *node.args[1:], **node.kwargs)  # type: ignore[operator]

    every = replace(operand, min=-(2**15), max=2**15 - 1)
    table = interpolated_table(function, operand, result)
    interpolated = interpolate(table, torch.arange(every.min, every.max + 1))
    errors = (interpolated.double() - lookup_table(function, every, result).double()).abs()
    # Entries may be moved to spread the error, so the intervals on either side count too.
    worst = F.max_pool1d(errors[None], 3 * 128, stride=128, padding=128)[0].long()
    own = 0 if graphs.op_name(node) == TABLE else _OWN_METHOD
    return own + worst[(operand.quantize(values[source]).long() - every.min) // 128]


class _Changed(fx.Interpreter):
    """Changes each result that the chip rounds."""

    def __init__(self, module: Any, change: Change) -> None:
        super().__init__(module, garbage_collect_values=False)
        self._change = change

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if not quantization.is_quantize(n):
            return value
        source = graphs.producer(n.all_input_nodes[0])
        is_dynamic, is_rescale = len(n.all_input_nodes) > 1, quantization.is_dequantize(source)
        if not (is_dynamic or is_rescale or meta.QUANTIZED.of(source)):
            return value  # The host rounds it.
        changed = self._change(n, value.long(), self.env).long()
        return changed.clamp(*quantization.limits(n)).to(value.dtype)
