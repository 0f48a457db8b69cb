"""Integers: an operator between dequantizes and a quantize, as a backend's scheme has it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import fx

from etbackend._ir import binding, graphs, meta, quantization, traits
from etbackend._ir.integers import Quantization
from etbackend.backend.base import Backend, rules
from etbackend.backend.graph import Node, values_in
from etbackend.backend.rules import Rules
from etbackend.backend.schemes import Scheme
from etbackend.backend.views import Views
from etbackend.forms import fitting, propagation
from etbackend.forms.form import Encoding, Form, Misfit, Wrapping, require
from etbackend.forms.qdq import Activation, Bias, Dynamic, Weight
from etbackend.forms.worklist import Worklist

_NOT_QUANTIZED = "it is not quantized, and the backend takes it only in integers"
_SHARED = "has its integers at one scale, such as"


@dataclass(frozen=True)
class IntegerForm(Form):
    declared: Rules
    name = meta.INTEGERS
    is_exact = False

    @classmethod
    def of(cls, backend: Backend) -> Self | None:
        return cls(rules(backend)) if rules(backend).has_integer_nodes else None

    @property
    def edits(self) -> bool:
        return bool(self.declared.schemes)

    def requires(self, op: str, scheme: Scheme | None = None) -> bool:
        return scheme is not None

    def wrapping(self, node: Node, views: Views) -> Wrapping:
        scheme, operands = node.scheme, encodings(node, views)
        assert scheme is not None
        if not scheme.is_static or scheme.activations is None:
            return Wrapping(operands, None)
        return Wrapping(operands, Activation("its result", scheme.activations, scheme.fixed_output))

    def complete(self, parts: list[Node], views: Views) -> list[Node]:
        absorbed = [each for part in parts for each in part.absorbed if self.converts(each)]
        activations = list(self._activations(parts, views))
        is_assumed = self.name in parts[0].assumed
        has_weights = any(value.quantization for part in parts for value in part.inputs)
        require(
            activations or has_weights if is_assumed else absorbed,
            "it has nothing that the backend's scheme would quantize",
        )
        if parts[0].scheme and parts[0].scheme.shares_scale and activations:
            first = activations[0][1]
            for what, other in activations[1:]:
                fitting.check_same(what, other, float(first.scale), int(first.zero_point), _SHARED)
        choose = next(filter(quantization.is_choosing, absorbed), None)
        least_scale = quantization.least_scale(choose) if choose else None
        entering = activations[0][1] if activations else None
        parts = [self._with_bias(part, entering, views) for part in parts]
        return [replace(part, least_scale=least_scale) for part in parts] if choose else parts

    def is_pending(self, chain: Sequence[fx.Node], scheme: Scheme | None) -> bool:
        return bool(scheme and not scheme.as_given) and all(map(meta.TO_QUANTIZE.is_on, chain))

    def why_missing(self, chain: Sequence[fx.Node], misfit: Misfit) -> Misfit:
        if misfit.kind != meta.Kind.FORM:
            return misfit
        read = (each for node in chain for each in node.all_input_nodes)
        is_quantized = any(map(quantization.is_dequantize, read))
        if not is_quantized and not any(map(quantization.is_quantize, chain[-1].users)):
            misfit = Misfit(_NOT_QUANTIZED)
        return super().why_missing(chain[:1], misfit)

    def converts(self, node: fx.Node) -> bool:
        return quantization.is_conversion(node)

    commutes = staticmethod(propagation.commutes)
    fold = staticmethod(propagation.fold_into_weight)
    merge = staticmethod(propagation.cancel_round_trip)

    def move_past(self, conversion: fx.Node, work: Worklist) -> None:
        propagation.propagate(conversion, self.declared, work)

    def finish(self, work: Worklist) -> None:
        propagation.finish(self.declared, work)

    def _activations(self, parts: list[Node], views: Views) -> Iterator[tuple[str, Quantization]]:
        """Yield the scale of each activation that enters or leaves a unit."""
        for part in parts:
            wrapping = self.wrapping(part, views)
            held = [(encoding, part.args[name]) for name, encoding in wrapping.operands.items()]
            for encoding, given in (*held, (wrapping.results, part.outputs)):
                if isinstance(encoding, Activation):
                    found = filter(None, (value.quantization for value in values_in(given)))
                    yield from ((encoding.what, each) for each in found)

    def _with_bias(self, part: Node, entering: Quantization | None, views: Views) -> Node:
        """Inside a pattern, a layer's bias takes the scale of what enters the pattern."""
        for name, bias in encodings(part, views).items():
            if isinstance(bias, Bias):
                x, weight = (part.args[each].quantization for each in (bias.operand, bias.weight))
                if not (x := x or entering) or not weight:
                    raise Misfit("its bias has no scale to take")
                node, is_real = _operand(part, name)[0], self.name not in part.assumed
                value = bias.at_its_scale(node, x, weight, views, with_data=is_real)
                return replace(part, args={**part.args, name: value})
        return part


def encodings(node: Node, views: Views) -> dict[str, Encoding]:
    """Return how its scheme holds an operator's operands, but for those that stay as they are."""
    found = {}
    for name, given in binding.arguments(node.fx).items():
        is_float = any(map(graphs.is_float, given if isinstance(given, list) else [given]))
        if is_float and (encoding := _encoding(node, name, views)):
            found[name] = encoding
    return found


def _encoding(node: Node, name: str, views: Views) -> Encoding | None:
    scheme = node.scheme
    assert scheme is not None
    roles = traits.roles(node.fx) if scheme.weights else None
    if roles and scheme.weights and name in (roles.weight, roles.bias):
        operand, axis = _operand(node, name, roles.axis)
        is_constant = views.value(quantization.integers_read(operand)).is_constant
        if name == roles.weight and is_constant and not scheme.shares_scale:
            return Weight(scheme.weights, axis, scheme.as_given)
        require(name != roles.weight or scheme.is_static, "its weight is not a constant")
        if name == roles.bias and is_constant and scheme.is_static:
            return Bias(roles.input, roles.weight, roles.groups)
    if scheme.activations is None:
        return None
    if scheme.dynamic:
        return Dynamic(scheme.activations) if roles and name == roles.input else None
    return Activation(f"its operand `{name}`", scheme.operand or scheme.activations)


def _operand(node: Node, name: str, axis: int = 0) -> tuple[fx.Node, int]:
    """Return an operand beyond the conversions of inner forms, and where an axis is there."""
    operand = binding.arguments(node.fx)[name]
    while operand in node.absorbed and not quantization.is_conversion(operand):
        if traits.has(operand, traits.Trait.TRANSPOSE):
            axis = graphs.order_of(operand)[axis]
        operand = operand.all_input_nodes[0]
    return operand, axis
