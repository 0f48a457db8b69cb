"""Writes torchao's annotations for the operators that a plan has chosen."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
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

_ANNOTATION = "quantization_annotation"

Place = fx.Node | tuple[fx.Node, fx.Node]
"""A result, or an operand with its reader."""


@dataclass(frozen=True)
class Chosen:
    """What the backend will make of one operator."""

    scheme: Scheme
    is_last: bool
    """Whether it ends its unit. Inside a pattern nothing is rounded."""
    encodings: Mapping[str, Encoding]
    """Of its operands, by argument."""


@dataclass(eq=False)
class _Group:
    """Places that have one scale."""

    integers: Integers
    fixed: tuple[float, int] | None = None
    places: list[Place] = field(default_factory=list)


def annotate(module: fx.GraphModule, observer: type, qat: bool) -> None:
    groups, specs = _Groups(), dict[Place, Any]()
    weights: dict[object, Place] = {}
    biases: dict[Place, list[observers.Bias]] = defaultdict(list)  # By a weight's first place.
    layers: list[tuple[Place, Place, fx.Node]] = []  # The weight, the operand and the bias.
    operands: dict[fx.Node, list[Place]] = {}  # Of a unit, up to each of its operators.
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
            groups.add_unit(scheme, list(dict.fromkeys(operands[node])), _results(node))
    made = {group: _observer(observer, qat) for group in groups.of_place.values()}
    for weight, read, bias in layers:
        if group := groups.of_place.get(read):
            scale = group.fixed[0] if group.fixed else made[group]
            biases[weight].append(observers.Bias(graphs.attribute(bias), scale))
    _write(module, specs, groups, made)


class _Groups:
    def __init__(self) -> None:
        self.of_place: dict[Place, _Group] = {}
        self._of_value: dict[tuple[fx.Node, Integers], _Group] = {}

    def add_unit(self, scheme: Scheme, operands: list[Any], results: list[fx.Node]) -> None:
        integers = scheme.activations
        assert integers is not None
        found = [self._of_value.setdefault((x, integers), _Group(integers)) for x, _ in operands]
        shared = self._merged(found, integers) if scheme.shares_scale else None
        for place, group in zip(operands, found, strict=True):
            self._add(place, shared or group)
        for result in results:
            group = shared or _Group(integers, scheme.fixed_output)
            self._of_value[result, integers] = group
            self._add(result, group)

    def _add(self, place: Place, group: _Group) -> None:
        self.of_place[place] = group
        group.places.append(place)

    def _merged(self, groups: list[_Group], integers: Integers) -> _Group:
        """Join groups into one. A fixed scale cannot widen, so among others it is left out."""
        if len({group.fixed for group in groups}) == 1 and groups[0].fixed:
            return groups[0]
        free = [group for group in dict.fromkeys(groups) if not group.fixed]
        if len(free) == 1:
            return free[0]
        merged = _Group(integers)
        for place in (place for group in free for place in group.places):
            self._add(place, merged)
        self._of_value |= {key: merged for key, group in self._of_value.items() if group in free}
        return merged


def _write(
    module: fx.GraphModule, specs: dict[Place, Any], groups: _Groups, made: Mapping[_Group, Any]
) -> None:
    """Annotate the nodes. A group's first place holds its spec, as torchao needs."""
    roots: dict[_Group, Place] = {}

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


def _observer(kind: Any, qat: bool) -> observers.Made:
    if qat:
        return observers.Made(pt2e.FakeQuantize.with_args(observer=kind, eps=observers.LEAST_SCALE))
    return observers.Made(kind.with_args(eps=observers.LEAST_SCALE))


def _activation_spec(group: _Group, observer: observers.Made) -> Any:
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
