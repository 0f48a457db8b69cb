"""Writes torchao's annotations for the operators that a plan has chosen."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantizer as ao

from etbackend._compat import pytree
from etbackend._ir import graphs, meta
from etbackend.backend import fitting
from etbackend.backend.roles import Roles
from etbackend.backend.schemes import Integers, Scheme
from etbackend.backend.views import describe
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
    roles: Roles | None
    """With no name for a weight or a bias that counts as an activation."""


@dataclass(eq=False)
class _Group:
    """Places that have one scale."""

    integers: Integers
    fixed: tuple[float, int] | None = None
    places: list[Place] = field(default_factory=list)


def annotate(module: fx.GraphModule, observer: type, qat: bool) -> None:
    groups, specs = _Groups(), dict[Place, Any]()
    weights: dict[object, Place] = {}
    operands: dict[fx.Node, list[Place]] = {}  # Of a unit, up to each of its operators.
    for node, chosen in _chosen(module):
        scheme, roles = chosen.scheme, chosen.roles
        operands[node] = []
        for name, operand in _operands(node):
            inner = graphs.producer(operand)
            if inner in operands and not inner.meta[meta.CHOSEN].is_last:
                operands[node] += operands[inner]
            elif roles and name == roles.weight:
                first = weights.setdefault((operand, scheme.weights, roles.axis), (operand, node))
                specs[operand, node] = _weight_spec(operand, scheme, roles.axis, qat)
                if first != (operand, node):
                    specs[operand, node] = ao.SharedQuantizationSpec(first)
            elif scheme.dynamic and roles and name == roles.input:
                ctr = observers.Dynamic.with_args(integers=scheme.activations, qat=qat)
                specs[operand, node] = ao.QuantizationSpec(torch.int8, ctr)
            elif scheme.is_static and not (roles and name == roles.bias):
                operands[node].append((operand, node))
        if chosen.is_last and scheme.is_static:
            groups.add_unit(scheme, list(dict.fromkeys(operands[node])), _results(node))
    _write(module, specs, groups, observer, qat)


def tell_weights(module: fx.GraphModule, made: Mapping[Place, Any]) -> None:
    """Show each weight's observer its weight, and the biases that must fit at its scale."""
    for node, chosen in _chosen(module):
        args, roles = graphs.arguments(node), chosen.roles
        if not roles or not roles.weight:
            continue
        observer = made[args[roles.weight], node]
        observer.observe(graphs.attribute(args[roles.weight]))
        operand = made.get((args.get(roles.input), node))  # type: ignore[arg-type]
        if chosen.scheme.is_static and operand and args.get(roles.bias):
            observer.biases.append((operand, graphs.attribute(args[roles.bias])))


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
    module: fx.GraphModule, specs: dict[Place, Any], groups: _Groups, observer: type, qat: bool
) -> None:
    """Annotate the nodes. A group's first place holds its spec, as torchao needs."""
    roots: dict[_Group, Place] = {}

    def spec(place: Place) -> Any:
        group = groups.of_place.get(place)
        if group is None:
            return specs.get(place)
        if roots.setdefault(group, place) != place:
            return ao.SharedQuantizationSpec(roots[group])
        return _activation_spec(group, observer, qat)

    for node in module.graph.nodes:
        inputs = {x: found for x in node.all_input_nodes if (found := spec((x, node)))}
        if inputs or node in groups.of_place:
            node.meta[_ANNOTATION] = ao.QuantizationAnnotation(inputs, spec(node), False, True)


def _activation_spec(group: _Group, observer: Any, qat: bool) -> Any:
    form = group.integers
    qscheme = torch.per_tensor_symmetric if form.symmetric else torch.per_tensor_affine
    if group.fixed:
        return ao.FixedQParamsQuantizationSpec(
            form.dtype, *group.fixed, form.min, form.max, qscheme
        )
    ctr = observer.with_args(eps=observers.LEAST_SCALE)
    if qat:
        ctr = pt2e.FakeQuantize.with_args(observer=observer, eps=observers.LEAST_SCALE)
    return ao.QuantizationSpec(form.dtype, ctr, form.min, form.max, qscheme)


def _weight_spec(weight: fx.Node, scheme: Scheme, axis: int, qat: bool) -> Any:
    assert scheme.weights is not None
    form = fitting.stand_in(describe("", graphs.attribute(weight)), scheme.weights, axis)
    observer = observers.Blocks if form.block_size else observers.Weight
    ctr = observer.with_args(form=form, symmetric=scheme.weights.symmetric, qat=qat)
    return ao.QuantizationSpec(form.dtype, ctr, form.min, form.max)


def _chosen(module: fx.GraphModule) -> list[tuple[fx.Node, Chosen]]:
    return [(n, n.meta[meta.CHOSEN]) for n in module.graph.nodes if meta.CHOSEN in n.meta]


def _operands(node: fx.Node) -> Iterator[tuple[str, fx.Node]]:
    for name, given in graphs.arguments(node).items():
        yield from ((name, leaf) for leaf in pytree.tree_leaves(given) if graphs.is_float(leaf))


def _results(node: fx.Node) -> list[fx.Node]:
    return [
        result for result in graphs.tensor_results(node) if result.users and graphs.is_float(result)
    ]
