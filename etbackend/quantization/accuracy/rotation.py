"""Rotation: spreads a residual stream's few huge channels over all of them.

This is QuaRot (Ashkboos and others, 2024). A norm without its gain does not notice a rotation, so
that and the gains go into the weights on either side. Where a weight cannot change, as in a tied
table, one more product takes the stream there or back.

The rotation is made of regular Hadamard matrices. Those keep a row's mean, as a layer norm needs,
and all their entries have one size, so that integers of any width hold them exactly.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from etbackend import _progress, numerics
from etbackend._compat import fakes
from etbackend._ir import graphs, meta
from etbackend.fx import attributes
from etbackend.quantization import twins
from etbackend.quantization.accuracy.judge import Score
from etbackend.quantization.accuracy.layers import Layer
from etbackend.quantization.accuracy.running import Net, Run, Sample
from etbackend.quantization.accuracy.streams import Norm, Stream, streams
from etbackend.quantization.joint import Joint
from etbackend.quantization.places import Plan, plan_in
from etbackend.quantization.sequences import Call

NAME = "rotation of the residual stream"
"""Also what its products go by in the place of an operator's name."""

_THE_SAME, _LEAST_GAIN = 60, 1  # Decibels.
_LINEAR = torch.ops.aten.linear.default


class Outcome(NamedTuple):
    joint: Joint
    """The one to go on with."""
    is_kept: bool
    gain: float
    plain: float
    """The figure without it, in the narrowest schemes."""


def tried(
    joint: Joint, calls: Sequence[Call], scores: Callable[[Joint], Iterator[Score]], goal: float
) -> Outcome | None:
    """Rotate a copy if there is a stream and a need, and keep whichever measures better.

    Args:
        scores: Yields that of the narrowest schemes, and then that of the widest.
    """
    net, plan = Net(copy := Joint(joint.originals)), plan_in(copy.module)
    if not (found := _rotatable(net, plan)):
        return None
    _progress.report("rotating the residual stream")
    if (narrow := next(measuring := scores(joint))).figure >= goal:
        return None
    before = [narrow, *measuring]
    _rotate(net, plan, found)
    if not _computes_the_same(Net(joint), Net(copy), calls):
        return None
    after = list(scores(copy))
    gains = [x.figure - y.figure for x, y in zip(after, before, strict=True)]
    typical = sum(x.typical - y.typical for x, y in zip(after, before, strict=True))
    is_enough = after[0].figure >= goal
    is_kept = is_enough or (typical > _LEAST_GAIN and after[1].decibels > before[1].decibels - 1)
    return Outcome(copy if is_kept else joint, is_kept, gains[0 if is_enough else 1], narrow.figure)


def _computes_the_same(before: Net, after: Net, calls: Sequence[Call]) -> bool:
    """This is the test of whether all that was taken for norms are norms."""
    for call in {call.method: call for call in calls}.values():
        runs = [
            Run(x, x.tensors, Sample(call.method, call.inputs, x.state)) for x in (before, after)
        ]
        for run in runs:
            list(run.steps())
        for want, got in zip(*([*run.results(), *run.state.values()] for run in runs), strict=True):
            is_float = isinstance(want, Tensor) and want.is_floating_point()
            if is_float and not numerics.decibels(got, want) > _THE_SAME:
                return False
    return True


def _rotatable(net: Net, plan: Plan) -> list[Stream]:
    return [stream for stream in streams(net) if _suits_the_chip(stream, plan)]


def _suits_the_chip(stream: Stream, plan: Plan) -> bool:
    """A product that is added must be no delegate of its own, nor be in what is left in float."""
    layers = [layer.node for layer in stream.writers]
    if any(map(meta.PINNED.is_on, stream.nodes)) or not all(node in plan for node in layers):
        return False
    shifts = [None for _ in stream.entries] + [norm.shift for norm in stream.exits]
    if not all(_model_for(stream, plan, bool(shift)) for shift in shifts):
        return False
    on_host = {graphs.producer(node) for node in stream.nodes} - plan.keys() - set(stream.entries)
    return not (shifts and on_host and plan[layers[0]].scheme.is_static)


def _model_for(stream: Stream, plan: Plan, needs_bias: bool) -> Layer | None:
    """Return a layer that the chip takes, as it will take one more that is like it."""
    linear = (x for x in stream.writers if x.node.target is _LINEAR and plan[x.node].is_last)
    return next((layer for layer in linear if layer.bias or not needs_bias), None)


def _rotate(net: Net, plan: Plan, found: Sequence[Stream]) -> None:
    """Edit the net's module. It gets new tensors, and the old ones stay as they are."""
    tensors, done = dict(net.tensors), set[object]()
    products: dict[object, tuple[fx.Node, ...]] = {}

    def is_new(*key: object) -> bool:
        """Twins share their constants, and each is to change once."""
        was_done = key in done
        done.add(key)
        return not was_done

    def read(layer: Layer, norm: Norm | None) -> None:
        weight = tensors[layer.weight].movedim(layer.outputs, 0)
        if norm and norm.shift and layer.bias:
            tensors[layer.bias] = tensors[layer.bias] + weight @ net.tensors[norm.shift].flatten()
        if norm and norm.gain:
            weight = weight * net.tensors[norm.gain].flatten()
        tensors[layer.weight] = rotated(weight).movedim(0, layer.outputs).contiguous()

    for stream in found:
        pairs = [(layer, norm) for norm in stream.norms for layer in norm.readers]
        for layer, norm in (*pairs, *((layer, None) for layer in stream.readers)):
            if is_new("read", layer.weight):
                read(layer, norm)
    for stream in found:
        written = [(layer.weight, layer.outputs) for layer in stream.writers]
        written += [(layer.bias, -1) for layer in stream.writers if layer.bias]
        for node, axis in (*written, *((node, -1) for node in stream.rows)):
            if is_new("written", node):
                tensors[node] = rotated(tensors[node].movedim(axis, -1)).movedim(-1, axis)
        for norm in stream.norms:
            for vector, value in ((norm.gain, 1), (norm.shift, 0)):
                if vector:
                    tensors[vector] = torch.full_like(tensors[vector], value)
        for node in stream.nodes.difference(stream.entries):
            meta.ROTATED.put(graphs.producer(node))
        _add_products(stream, net, plan, products)
    for node, tensor in tensors.items():
        if tensor is not net.tensors[node]:
            attributes.replace(node, tensor.contiguous())
    twins.mark(net.output.graph)


def rotated(rows: Tensor) -> Tensor:
    """To do it twice gives them back."""
    return rows @ _matrix(rows.shape[-1]).to(rows.dtype)


@functools.lru_cache(1)
def _matrix(width: int) -> Tensor:
    blocks, left = [], width
    while left:
        block = torch.ones(1, 1)
        while 4 * len(block) <= left:
            block = torch.kron(block, 0.5 - torch.eye(4))
        blocks.append(block)
        left -= len(block)
    order = torch.randperm(width, generator=torch.Generator().manual_seed(0))
    return torch.block_diag(*blocks)[order][:, order]


def _add_products(
    stream: Stream, net: Net, plan: Plan, made: dict[object, tuple[fx.Node, ...]]
) -> None:
    """Add them after the stream's entries and exits. `made` has their constants so far."""
    ends: list[tuple[fx.Node, Norm | None]] = [(entry, None) for entry in stream.entries]
    for source, norm in (*ends, *((norm.last, norm) for norm in stream.exits)):
        model = _model_for(stream, plan, bool(norm and norm.shift))
        assert model is not None
        if (key := (norm and norm.gain, stream.width, bool(model.bias))) not in made:
            weight, bias = _matrix(stream.width).clone(), torch.zeros(stream.width)
            if norm and norm.gain:
                weight *= net.tensors[norm.gain].reshape(-1, 1)
            if norm and norm.shift:
                bias += net.tensors[norm.shift].flatten()
            first = graphs.first_step(source.graph)
            held = {"rotation": weight} | ({"rotation_bias": bias} if model.bias else {})
            made[key] = tuple(graphs.add_attribute(first, *each) for each in held.items())
        readers = list(source.users)
        with source.graph.inserting_before(min(readers)):
            product = source.graph.call_function(_LINEAR, (source, *made[key]))
        product.meta = model.node.meta | {meta.LIKE: meta.QUANTIZED.of(model.node)}
        product.meta["val"] = fakes.fake_empty(source.meta["val"].fake_mode, source.meta["val"])
        graphs.inherit_place(product, source)
        meta.QUANTIZED.put(product, NAME)
        meta.ROTATED.put(product)
        for reader in readers:
            reader.replace_input_with(source, product)
