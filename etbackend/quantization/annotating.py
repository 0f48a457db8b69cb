"""Writes torchao's annotations for the places at which a model is rounded."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import fx
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantizer as ao

from etbackend._ir import graphs, meta
from etbackend._ir.integers import Quantization
from etbackend.backend.schemes import Integers
from etbackend.quantization import observers
from etbackend.quantization.groups import Group, Operand, Place
from etbackend.quantization.places import Places, Weight
from etbackend.quantization.scales import Scales, observers_for, qscheme

_ANNOTATION = "quantization_annotation"


def with_observers(module: fx.GraphModule, places: Places, kind: Any, qat: bool) -> None:
    """Annotate a module whose scales are still to be observed."""
    made = observers_for(places.groups, kind)
    if qat:
        for each in made.values():
            each.constructor = pt2e.FakeQuantize.with_args(observer=each.constructor)

    def spec(key: Group | Weight) -> Any:
        if isinstance(key, Weight):
            biases = [
                observers.Bias(
                    graphs.attribute(bias), group.fixed[0] if group.fixed else made[group]
                )
                for bias, group in places.biases[key]
            ]
            return _weight_spec(key, key.form, biases=biases, qat=qat)
        if key.fixed:
            return _fixed_spec(key.integers, *key.fixed)
        return _spec(key.integers, made[key])

    _write(module, {**places.groups.of_place, **places.weights}, places.dynamic, spec, qat)
    mark_saturated(places)


def with_scales(
    module: fx.GraphModule,
    scales: Scales,
    constants: Mapping[Operand, Group],
    dynamic: Mapping[Operand, Integers],
) -> None:
    """Annotate the weights, and these other operands, of a module whose scales are known."""

    def spec(key: Group | Weight) -> Any:
        if isinstance(key, Weight):
            return _weight_spec(key, scales.weights[key], biases=None, qat=False)
        grid = scales.activations[key]
        return _fixed_spec(key.integers, grid.scale, grid.zero_point)

    _write(module, {**constants, **scales.places.weights}, dynamic, spec, qat=False)


def mark_saturated(places: Places) -> None:
    for group in filter(places.groups.only_function, set(places.groups.of_place.values())):
        for node in group.results:
            meta.SATURATES.put(node)


def _write(
    module: fx.GraphModule,
    keys: Mapping[Any, Hashable],
    dynamic: Mapping[Operand, Integers],
    spec_of: Callable[[Any], Any],
    qat: bool,
) -> None:
    """The first place of a group or a weight holds its spec, as torchao needs."""
    roots: dict[Hashable, Place] = {}

    def spec(place: Any) -> Any:
        if form := dynamic.get(place):
            return _spec(form, observers.Dynamic.with_args(integers=form, qat=qat))
        if place not in keys:
            return None
        root = roots.setdefault(keys[place], place)
        return spec_of(keys[place]) if root == place else ao.SharedQuantizationSpec(root)

    for node in module.graph.nodes:
        inputs = {x: found for x in node.all_input_nodes if (found := spec((x, node)))}
        if inputs or node in keys:
            node.meta[_ANNOTATION] = ao.QuantizationAnnotation(inputs, spec(node), False, True)


def _spec(form: Integers, observer: Any, axis: int | None = None) -> Any:
    return ao.QuantizationSpec(form.dtype, observer, form.min, form.max, qscheme(form, axis), axis)


def _fixed_spec(form: Integers, scale: float, zero_point: int) -> Any:
    ends = form.min, form.max
    return ao.FixedQParamsQuantizationSpec(form.dtype, scale, zero_point, *ends, qscheme(form))


def _weight_spec(weight: Weight, form: Quantization, **options: Any) -> Any:
    kind = observers.Blocks if form.block_size else observers.Weight
    tensor: torch.Tensor = graphs.attribute(weight.node)
    channels = weight.encoding.axis if form.scale.dim() else None
    observer = kind.with_args(weight=tensor, form=form, **options)
    return _spec(weight.encoding.integers, observer, channels)
