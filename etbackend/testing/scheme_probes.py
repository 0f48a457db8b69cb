"""Calls of an operator or a pattern that one of a backend's declarations takes."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from etbackend._compat import OpOverload, exir, pytree
from etbackend._ir import binding, graphs, meta, traits
from etbackend._ir.programs import Stored
from etbackend._ir.traits import Trait
from etbackend.backend.graph import Node
from etbackend.backend.operators import overload
from etbackend.backend.schemes import plain
from etbackend.backend.views import Views
from etbackend.target import Target
from etbackend.testing import opinfo_samples, opinfo_variants
from etbackend.testing.case import seeded
from etbackend.testing.declared import Declared
from etbackend.testing.opinfo_calls import Call, record
from etbackend.testing.probes import Probe

_MOST_ASKED = 100  # The calls to put to a check, before concluding that it takes no more.
_MOST_OWN = 8
_DEEP = 2048  # Products of int16 and int8 can pass 32 bits from 517 on.
_SIZES = [factor << power for power in range(12) for factor in (2, 3)]
_SMALL = 256  # A call is not cut down once its tensors have no more elements than this.


def taken(declared: Declared, target: Target, most: int) -> list[Probe]:
    """Return up to `most` probes that this very declaration takes, with the most options."""
    assert declared.scheme
    block = declared.scheme.weights.block_size if declared.scheme.weights else None
    first, *later = map(overload, declared.ops)
    calls = _calls(first, math.lcm(32, block or 1) * 2)
    order = list(calls)
    if later:  # Arithmetic with one number would join the later steps in a table.
        order.sort(key=lambda call: -sum(x.numel() > 1 for x in call.tensors))
    chains = (chain for call in order for chain in _from([call], later))
    probes, shown, put_off = list[Probe](), set[Hashable](), []
    for turn, chain in enumerate(itertools.islice(chains, _MOST_ASKED)):
        if calls[chain[0]] <= shown:
            put_off.append((turn, chain))
        elif probe := _largest_taken(chain, declared, target, turn):
            probes.append(probe)
            shown |= calls[chain[0]]
        if len(probes) == most:
            return probes
    rest = (_largest_taken(chain, declared, target, turn) for turn, chain in put_off)
    return [*probes, *itertools.islice(filter(None, rest), most - len(probes))]


def _layers(width: int) -> Iterator[tuple[Callable[..., Any], tuple[Any, ...]]]:
    """OpInfo's samples are too odd for many a chip, and too small to fill a block or a sum."""

    def large(*shape: int) -> Tensor:
        return torch.rand(shape) / 2 + 0.5

    new = torch.randn
    yield F.linear, (new(2, 3, width), new(7, width), new(7))
    yield F.linear, (new(3, width), new(8, width))
    yield F.linear, (large(1, _DEEP), large(3, _DEEP))
    yield F.conv2d, (new(1, 3, 7, 6), new(5, 3, 3, 3), new(5), 1, 1)
    yield F.conv2d, (new(1, 4, 8, 7), new(4, 1, 3, 3), new(4), 2, 1, 1, 4)
    yield F.conv2d, (large(1, _DEEP, 1, 1), large(2, _DEEP, 1, 1))
    yield F.conv2d, (large(1, _DEEP // 8, 3, 3), large(2, _DEEP // 8, 3, 3))
    yield torch.bmm, (new(2, 3, 17), new(2, 17, 5))
    yield torch.bmm, (large(1, 2, _DEEP), large(1, _DEEP, 3))
    yield F.embedding, (torch.tensor([[10, 0, 3, 3, 7]]), new(11, width))
    yield F.interpolate, (new(1, 3, 4, 5), None, 2)
    yield F.interpolate, (new(1, 3, 4, 5), None, 2, "bilinear")
    yield torch.mean, (new(1, 5, 7, 7), (2, 3), True)
    yield torch.softmax, (new(2, 3, 17), -1)
    yield torch.clamp, (new(3, 50), -0.2, 1.5)

    # One option at a time: a chip may refuse another, and another may hide it.
    image = new(1, 3, 8, 10)
    yield F.conv2d, (image, new(4, 3, 2, 3))
    for option in ("stride", "padding", "dilation"):
        yield functools.partial(F.conv2d, **{option: (2, 1)}), (image, new(4, 3, 3, 3))
    for pool in (F.max_pool2d, F.avg_pool2d):
        for window in ([2], [(3, 2), 1], [2, (1, 2)], [3, 2, (0, 1)]):
            yield pool, (image, *window)
        yield functools.partial(pool, ceil_mode=True), (image, 3, 2)
    yield functools.partial(F.max_pool2d, dilation=(2, 1)), (image, 2)
    yield functools.partial(F.avg_pool2d, count_include_pad=False), (image, 3, 1, 1)


@functools.lru_cache(maxsize=8)  # An operator's schemes follow one another.
def _calls(op: OpOverload, width: int) -> dict[Call, set[Hashable]]:
    """Return our own calls and then PyTorch's, with what each would put to the test."""
    with seeded():
        layers = [
            call for function, args in _layers(width) for call in record(op, function, args, {})
        ]
        samples = opinfo_samples.samples(op, torch.float32)
        samples = [*samples, *opinfo_variants.with_numbers(samples)]
        usable = [c for c in samples if all(map(_gives_a_scale, c.tensors))]
        usable.sort(key=lambda call: all(x.numel() < 4 for x in call.tensors))
        kinds: dict[str, Call] = {}
        for call in opinfo_samples.answerable(op, usable):
            kinds.setdefault(str(call.map(lambda x: [size > 1 for size in x.shape])), call)
        # The moves and the arithmetic that those layers are made of would add nothing.
        is_a_part = traits.has(op, Trait.MOVEMENT | Trait.POINTWISE) and not traits.has(
            op, Trait.CLAMP
        )
        own = () if is_a_part else opinfo_samples.answerable(op, layers)
        tested = {call: {call, *_options(call)} for call in itertools.islice(own, _MOST_OWN)}
        tested |= {call: _options(call) for call in kinds.values()}
        return {
            each: options | _options(each)
            for call, options in tested.items()
            for each in _in_both_index_widths(call.map(_lopsided))
        }


def _options(call: Call) -> set[Hashable]:
    """Return each argument's place, with as much of its value as a kernel may branch on."""

    def kind(value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return value.dtype, value.dim(), 1 in value.shape
        if isinstance(value, list | tuple):
            return frozenset(map(kind, value))
        if isinstance(value, int | float):
            return value if value in (0, 1) else math.copysign(2, value)
        return value

    return {(place, kind(value)) for place, value in (*enumerate(call.args), *call.kwargs.items())}


def _gives_a_scale(x: Tensor) -> bool:
    return bool(x.isfinite().all() and x.any() if x.is_floating_point() else x.numel())


def _in_both_index_widths(call: Call) -> list[Call]:
    narrow = call.map(lambda x: x.int() if x.dtype == torch.int64 else x)
    is_other = str(narrow) != str(call) and opinfo_samples.has_one_answer(narrow)
    return [call, narrow] if is_other else [call]


def _lopsided(x: Tensor) -> Tensor:
    """With as much below zero as above it, a zero point would be 0, and could be forgotten."""
    return x.where(x > 0, x / 3) if x.is_floating_point() else x


def _from(chain: Sequence[Call], later: Sequence[OpOverload]) -> Iterator[Sequence[Call]]:
    """Yield a few ways to go on from the result of a chain, with each of the later operators."""
    if not later:
        yield chain
        return
    result, found = chain[-1].run()[0], []
    for call in _calls(later[0], 64):
        rest = call.tensors[1:]
        if opinfo_variants.is_pointwise(call.op):
            rest = [torch.randn(result.shape[-1:]) for _ in rest]
        with contextlib.suppress(RuntimeError, IndexError):  # It does not fit that result.
            (step := call.on([result, *rest])).run()
            found.append(step)
    for step in found[:3]:
        yield from _from([*chain, step], later[1:])


def _largest_taken(
    chain: Sequence[Call], declared: Declared, target: Target, turn: int
) -> Probe | None:
    """A chip with a limit gets the longest sum that it takes, rather than none."""

    def smaller() -> Probe | None:
        call = None if chain[1:] else _cut_down(chain[0])
        return _largest_taken([call], declared, target, turn) if call else None

    probe = _as_taken(chain, declared, target, turn)
    return replace(probe, smaller=smaller) if probe else smaller()


def _cut_down(call: Call) -> Call | None:
    longest = max((size for x in call.tensors for size in x.shape), default=1)
    if longest == 1 or all(x.numel() <= _SMALL for x in (*call.tensors, *call.run())):
        return None
    most = max((size for size in _SIZES if size < longest), default=1)
    cut = call.map(lambda x: x[(slice(most),) * x.dim()].contiguous())
    is_usable = all(map(_gives_a_scale, cut.tensors)) and opinfo_samples.has_one_answer(cut)
    return cut if is_usable else None


def _as_taken(chain: Sequence[Call], declared: Declared, target: Target, turn: int) -> Probe | None:
    """Try the chain with each likely choice of which tensors are constants."""

    def function(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        results = chain[0].on(given).run()
        for call in chain[1:]:
            results = call.on(itertools.chain(results[:1], given)).run()
        return [x for x in results if x.is_floating_point()]  # No chip rounds an index.

    tensors = [*chain[0].tensors, *(x for call in chain[1:] for x in call.tensors[1:])]
    probe = Probe(" then ".join(map(str, chain)), function, tensors)
    module = _traced(probe)
    places, operators = module.graph.find_nodes(op="placeholder"), graphs.operators(module)
    if not operators or any(map(traits.is_idle, operators)):
        return None
    choices = [set[fx.Node](), set(places[1:])][:: -1 if turn % 2 else 1]
    if weights := {node for each in operators for node in _weights(each)}:
        choices = [weights, set(places[1:]), set()]
    for node in operators:
        meta.TO_QUANTIZE.put(node, declared.scheme and plain(declared.scheme))
    wanted = "+".join(declared.ops), declared.scheme
    for constants in choices:
        views = Views({node: Stored(node, node.name, node.meta["val"]) for node in constants})
        unit = target.judge(module.graph, views).get(operators[0])
        is_taken = isinstance(unit, Node) and (unit.op, unit.scheme) == wanted
        if is_taken and len(constants) < len(places):
            return replace(probe, constants=[places.index(node) for node in constants])
    return None


def _traced(probe: Probe) -> fx.GraphModule:
    """Return it in the edge dialect, with its operators whole."""
    traced = make_fx(probe.function, tracing_mode="fake", pre_dispatch=True)(*probe.tensors)
    traced.graph.eliminate_dead_code()
    for node in graphs.operators(traced):
        node.target = exir.edge(node.target)
    return traced


def _weights(node: fx.Node) -> list[fx.Node]:
    roles, arguments = traits.roles(node), binding.arguments(node)
    held = [arguments.get(roles.weight), arguments.get(roles.bias)] if roles else []
    return [x for x in pytree.tree_leaves(held) if x and x.op == "placeholder"]
