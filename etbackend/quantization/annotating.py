"""Writes torchao's annotations for the operators that a plan has chosen."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantizer as ao

from etbackend._compat import pytree
from etbackend._ir import binding, graphs, meta
from etbackend.backend.schemes import Integers, Scheme
from etbackend.backend.views import describe
from etbackend.forms import fitting, qdq
from etbackend.forms.form import Encoding
from etbackend.quantization import observers
from etbackend.quantization.flatness import Flatness
from etbackend.quantization.groups import Group, Groups, Operand, Place

_ANNOTATION = "quantization_annotation"


@dataclass(frozen=True)
class Chosen:
    """What the backend will make of one operator."""

    scheme: Scheme
    is_last: bool
    """Whether it ends its unit. Inside a pattern nothing is rounded."""
    encodings: Mapping[str, Encoding]
    """Of its operands, by argument."""


def annotate(module: fx.GraphModule, observer: type, qat: bool) -> None:
    groups, specs = Groups(), dict[Place, Any]()
    weights: dict[object, Place] = {}
    biases: dict[Place, list[observers.Bias]] = defaultdict(list)  # By a weight's first place.
    layers: list[tuple[Place, Place, fx.Node]] = []  # The weight, the operand and the bias.
    operands: dict[fx.Node, list[Operand]] = {}  # Of a unit, up to each of its operators.
    for node, chosen in _chosen(module):
        scheme, args = chosen.scheme, binding.arguments(node)
        operands[node] = []
        for name, operand in _operands(node):
            inner, place = graphs.producer(operand), (operand, node)
            encoding = chosen.encodings.get(name)
            if inner in operands and not inner.meta[meta.CHOSEN].is_last:
                operands[node] += operands[inner]
            elif isinstance(encoding, qdq.Weight):
                first = weights.setdefault((operand, encoding), place)
                if first == place:
                    specs[place] = _weight_spec(operand, encoding, biases[place], qat)
                else:
                    specs[place] = ao.SharedQuantizationSpec(first)
                for other, each in chosen.encodings.items():
                    if isinstance(each, qdq.Bias):
                        layers.append((first, (args[each.operand], node), args[other]))
            elif isinstance(encoding, qdq.Dynamic):
                specs[place] = _dynamic_spec(encoding.integers, qat)
            elif isinstance(encoding, qdq.Activation):
                operands[node].append(place)
        if chosen.is_last and scheme.is_static:
            groups.add_unit(node, scheme, list(dict.fromkeys(operands[node])), _results(node))
    made = _observers(groups, observer, qat)
    for weight, read, bias in layers:
        if group := groups.of_place.get(read):
            scale = group.fixed[0] if group.fixed else made[group]
            biases[weight].append(observers.Bias(graphs.attribute(bias), scale))
    _write(module, specs, groups, made)


def _write(
    module: fx.GraphModule, specs: dict[Place, Any], groups: Groups, made: Mapping[Group, Any]
) -> None:
    """Annotate the nodes. A group's first place holds its spec, as torchao needs."""
    roots: dict[Group, Place] = {}

    def spec(place: Place) -> Any:
        group = groups.of_place.get(place)
        if group is None:
            return specs.get(place)
        if roots.setdefault(group, place) != place:
            return ao.SharedQuantizationSpec(roots[group])
        return _activation_spec(group, made[group])

    for node in module.graph.nodes:
        inputs = {x: found for x in node.all_input_nodes if (found := spec((x, node)))}
        if inputs or node in groups.of_place:
            node.meta[_ANNOTATION] = ao.QuantizationAnnotation(inputs, spec(node), False, True)


def _observers(groups: Groups, kind: Any, qat: bool) -> dict[Group, observers.Made]:
    made = {group: observers.Made() for group in groups.of_place.values()}
    for group, each in made.items():
        limit: observers.Limit | None = None
        if covered := groups.covered(group):
            limit = observers.Covering(made[covered[0]], covered[1])
        elif reader := groups.only_function(group):
            result = groups.of_place[reader]
            limit = Flatness.of(reader, result.fixed[0] if result.fixed else made[result])
            for node in group.results:
                meta.SATURATES.put(node)
        observer = kind.with_args(spans=group.spans, limit=limit, eps=observers.LEAST_SCALE)
        each.constructor = pt2e.FakeQuantize.with_args(observer=observer) if qat else observer
    return made


def _activation_spec(group: Group, observer: observers.Made) -> Any:
    form, qscheme = group.integers, _qscheme(group.integers, None)
    if group.fixed:
        return ao.FixedQParamsQuantizationSpec(
            form.dtype, *group.fixed, form.min, form.max, qscheme
        )
    return ao.QuantizationSpec(form.dtype, observer, form.min, form.max, qscheme)


def _dynamic_spec(form: Integers, qat: bool) -> Any:
    observer = observers.Dynamic.with_args(integers=form, qat=qat)
    return ao.QuantizationSpec(form.dtype, observer, form.min, form.max, _qscheme(form, None))


def _weight_spec(
    node: fx.Node, encoding: qdq.Weight, biases: list[observers.Bias], qat: bool
) -> Any:
    weight, axis = graphs.attribute(node), encoding.axis
    form = fitting.stand_in(describe("", weight), encoding.integers, axis)
    kind = observers.Blocks if form.block_size else observers.Weight
    observer = kind.with_args(weight=weight, form=form, biases=biases, qat=qat)
    channels = axis if form.scale.dim() else None
    qscheme = _qscheme(encoding.integers, channels)
    return ao.QuantizationSpec(form.dtype, observer, form.min, form.max, qscheme, channels)


def _qscheme(integers: Integers, axis: int | None) -> torch.qscheme:
    if axis is None:
        return torch.per_tensor_symmetric if integers.symmetric else torch.per_tensor_affine
    return torch.per_channel_symmetric if integers.symmetric else torch.per_channel_affine


def _chosen(module: fx.GraphModule) -> list[tuple[fx.Node, Chosen]]:
    return [(n, n.meta[meta.CHOSEN]) for n in module.graph.nodes if meta.CHOSEN in n.meta]


def _operands(node: fx.Node) -> Iterator[tuple[str, fx.Node]]:
    for name, given in binding.arguments(node).items():
        yield from ((name, leaf) for leaf in pytree.tree_leaves(given) if graphs.is_float(leaf))


def _results(node: fx.Node) -> list[fx.Node]:
    return [each for each in graphs.tensor_results(node) if each.users and graphs.is_float(each)]
