"""Finds the channels that can be scaled between layers without changing what the model computes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, fx

from etbackend._ir import binding, graphs, traits
from etbackend._ir.traits import Trait
from etbackend.quantization import twins
from etbackend.quantization.accuracy.layers import Layer, layer_at
from etbackend.quantization.accuracy.points import Points
from etbackend.quantization.accuracy.running import Net
from etbackend.quantization.places import Plan

Spread = Callable[[Tensor], Tensor]
"""From a number for each channel to the factor of a stored tensor."""

_KEEPING_ZERO = ("relu", "leaky_relu", "abs", "neg")
_SUMS = ("add", "sub", "maximum", "minimum")
_REDUCTIONS = ("mean", "sum", "amax", "amin")


@dataclass(eq=False)
class Stretch:
    """Tensors that have the same channels, from the layers that make those to their readers."""

    axes: dict[fx.Node, int] = field(default_factory=dict)
    """Each tensor's axis of channels, from the end."""
    constants: list[tuple[fx.Node, Spread]] = field(default_factory=list)
    """What must be multiplied when the channels are divided."""


def stretches(net: Net, plan: Plan, points: Points) -> list[Stretch]:
    """Each ends at a quantized layer. None has a tensor that is judged."""
    found, seen = [], set[fx.Node]()
    for layer in filter(None, map(layer_at, net.steps)):
        for start in (layer.operand, layer.node):
            if start not in seen and layer.node in plan:
                stretch = Stretch({start: layer.axis})
                is_whole = _grow(stretch, net)
                seen.update(stretch.axes)
                if is_whole and points.names.keys().isdisjoint(stretch.axes):
                    found.append(stretch)
    return found


def _grow(stretch: Stretch, net: Net) -> bool:
    """Take in all that must be scaled with it. Return whether all of that can be."""
    waiting, users = list(stretch.axes.items()), set[tuple[object, ...]]()

    def take(
        user: fx.Node, value: fx.Node, constants: list[tuple[fx.Node, Spread]]
    ) -> list[tuple[fx.Node, int | None]]:
        """Note an operator's constants once for all its twins, and return their `value`s."""
        alike, index = net.twins.get(twins.key(user), [user]), _near(user).index(value)
        if (key := (twins.key(user), index, constants[0][0])) not in users:
            users.add(key)
            stretch.constants += constants
        return [(_near(twin)[index], stretch.axes[value]) for twin in alike]

    for node, axis in waiting:
        if not graphs.is_float(node) or not isinstance(_size(node, axis), int):
            return False
        joining: list[tuple[fx.Node, int | None]] = []
        if made := _making(node, axis):
            joining += take(node, node, made)
        elif carried := _carried(node):
            for x in carried:
                if x.op == "get_attr" and _has_only_channels(x, axis, node):
                    joining += take(node, node, [(x, _dividing(axis))])
                else:
                    joining.append((x, _before(node, x, axis)))
        else:
            return False
        for reader in (user for user in node.users if graphs.family(user) != "sym_size"):
            if read := _reading(reader, node, axis):
                joining += take(reader, node, [read])
            elif node in _carried(reader):
                joining.append((reader, _after(reader, node, axis)))
            else:
                return False
        for other, its in joining:
            if its is None or stretch.axes.get(other, its) != its:
                return False
            if other not in stretch.axes:
                stretch.axes[other] = its
                waiting.append((other, its))
    return all(net.is_own(node) for node, _ in stretch.constants)


def _near(node: fx.Node) -> list[fx.Node]:
    return [node, *node.all_input_nodes]


def _making(node: fx.Node, axis: int) -> list[tuple[fx.Node, Spread]]:
    """Return the constants by which a node's channels can be divided."""
    if (layer := layer_at(node)) and layer.axis == axis and not layer.is_transposed:
        weight = layer.weight, _dividing(layer.outputs - graphs.val(layer.weight).dim())
        return [weight, (layer.bias, _dividing(-1))] if layer.bias else [weight]
    if gain := _gain(node, axis):
        return [(gain, _dividing(axis))]
    norm = graphs.producer(node)
    is_first = norm is node or node.args[1] == 0
    if graphs.family(norm) in ("native_layer_norm", "layer_norm", "rms_norm") and is_first:
        args = binding.arguments(norm)
        if axis == -1 and args["weight"]:
            return [(x, _dividing(-1)) for x in (args["weight"], args.get("bias")) if x]
    return []


def _reading(reader: fx.Node, value: fx.Node, axis: int) -> tuple[fx.Node, Spread] | None:
    """Return the constant by which a reader can multiply the channels back."""
    if layer := layer_at(reader):
        is_plain = layer.operand is value and layer.axis == axis and not layer.is_transposed
        return (layer.weight, _by_input(layer)) if is_plain else None
    if (gain := _gain(reader, axis)) and _size(value, axis) == _size(reader, axis):
        return gain, lambda sizes: _dividing(axis)(1 / sizes)
    return None


def _gain(node: fx.Node, axis: int) -> fx.Node | None:
    """Return the constant of a product that has a factor for each channel."""
    if graphs.family(node) != "mul":
        return None
    stored = (x for x in node.all_input_nodes if x.op == "get_attr")
    return next((x for x in stored if _has_only_channels(x, axis, node)), None)


def _carried(node: fx.Node) -> list[fx.Node]:
    """Return the operands that, multiplied by a positive number, multiply the result by that."""
    family, operands = graphs.family(node), list(filter(graphs.is_float, node.all_input_nodes))
    if family in _SUMS:
        return operands if len(operands) == 2 else []
    if family == "mul":  # Of a gate and what it lets through, the second.
        is_scalable = (x for x in operands if layer_at(x) or _is_homogeneous(x) or _is_sum(x))
        return [] if traits.is_square(node) else list(is_scalable)[:1]
    return operands if _is_homogeneous(node) else []


def _is_sum(node: fx.Node) -> bool:
    return graphs.family(node) in _SUMS


def _is_homogeneous(node: fx.Node) -> bool:
    if traits.has(node, Trait.PAD):
        return not binding.arguments(node)["value"]
    is_named = graphs.family(node) in (*_KEEPING_ZERO, *_REDUCTIONS)
    return is_named or traits.has(node, Trait.RESHAPE | Trait.TRANSPOSE | Trait.COPY | Trait.POOL)


def _after(node: fx.Node, x: fx.Node, axis: int) -> int | None:
    """Return where the result has an operand's channels, if it keeps those apart."""
    if not graphs.is_float(node):
        return None
    before, after, family = graphs.val(x).shape, graphs.val(node).shape, graphs.family(node)
    moved: int | None = axis
    if traits.has(node, Trait.RESHAPE):
        inside = str((before[axis], math.prod(before[axis:])))
        axes = range(-len(after), 0)
        moved = next((a for a in axes if str((after[a], math.prod(after[a:]))) == inside), None)
    elif traits.has(node, Trait.TRANSPOSE):
        is_permute = node.target is graphs.PERMUTE or family == "permute_copy"
        moved = graphs.order_of(node).index(axis % len(before)) - len(after) if is_permute else None
    elif traits.has(node, Trait.POOL):
        moved = axis if axis < -int(family.partition("pool")[2][0]) else None
    elif traits.has(node, Trait.PAD):
        moved = None if any(binding.arguments(node)["pad"][-2 * axis - 2 : -2 * axis]) else axis
    elif family in _REDUCTIONS:
        dims = [dim % len(before) - len(before) for dim in binding.arguments(node).get("dim") or ()]
        dropped = sum(dim > axis for dim in dims) if len(after) < len(before) else 0
        moved = axis + dropped if dims and axis not in dims else None
    return moved if moved is not None and str(after[moved]) == str(before[axis]) else None


def _before(node: fx.Node, x: fx.Node, axis: int) -> int | None:
    """Return where an operand has the result's channels."""
    return next((a for a in range(-graphs.val(x).dim(), 0) if _after(node, x, a) == axis), None)


def _size(node: fx.Node, axis: int) -> object:
    shape = graphs.val(node).shape
    return shape[axis] if len(shape) >= -axis else None


def _has_only_channels(constant: fx.Node, axis: int, beside: fx.Node) -> bool:
    size = _size(beside, axis)
    return isinstance(size, int) and graphs.val(constant).numel() == size == _size(constant, axis)


def _dividing(axis: int) -> Spread:
    return lambda sizes: (1 / sizes).view(-1, *[1] * (-1 - axis))


def _by_input(layer: Layer) -> Spread:
    shape = graphs.val(layer.weight).shape

    def spread(sizes: Tensor) -> Tensor:
        if layer.outputs:
            return sizes[:, None]
        rows = sizes.view(layer.groups, -1)
        if layer.groups > 1:
            rows = rows.repeat_interleave(shape[0] // layer.groups, 0)
        return rows.view(*rows.shape, *[1] * (len(shape) - 2))

    return spread
