"""The integer view of some operators: their dequantizes and their quantizes are part of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg

from etbackend._ir import graphs, meta, quantization
from etbackend._ir.integers import Quantization
from etbackend._ir.quantization import integers_read
from etbackend.backend import fitting
from etbackend.backend.fitting import Misfit, require
from etbackend.backend.graph import Value
from etbackend.backend.roles import Roles, roles
from etbackend.backend.schemes import Integers, Scheme
from etbackend.backend.views import Views
from etbackend.backend.wiring import Wiring, only_reader

NOT_QUANTIZED = "it is not quantized, and the backend takes it only in integers"
_SHARED = "has its integers at one scale, such as"
_PREPARE = "has other readers too: use etbackend.lower(), or call etbackend.prepare() first"
_LARGEST_EPS = 2**-12  # XNNPACK's. A larger one rounds ordinary operands more coarsely than a chip.


class IntegerView:
    """Gives the values of one chain of operators in one scheme, or raises `Misfit`.

    Operators that are still to be quantized are shown as they will be, with scales of 1.
    """

    def __init__(
        self, views: Views, scheme: Scheme, chain: Sequence[fx.Node], wirings: Sequence[Wiring]
    ) -> None:
        self._views, self._scheme = views, scheme
        self._is_assumed = not scheme.as_given and all(map(meta.is_to_be_quantized, chain))
        self._inner = {result for wiring in wirings[:-1] for result in wiring.results}
        self._inside = {*chain, *(permute for wiring in wirings for permute in wiring.permutes)}
        self._activations: list[tuple[str, Quantization]] = []
        self._has_integers = False
        self.absorbed: dict[fx.Node, None] = {}
        self.least_scale: float | None = None
        read: list[fx.Node] = []
        map_arg([dict(wiring.args) for wiring in wirings], read.append)
        is_quantized = any(map(quantization.is_dequantize, read))
        is_quantized |= any(quantization.is_quantize(user) for user in chain[-1].users)
        require(self._is_assumed or is_quantized, NOT_QUANTIZED)

    def args(self, node: fx.Node, wiring: Wiring) -> dict[str, Any]:
        role = roles(self._views.node(node)) if self._scheme.weights else None
        found: dict[str, Any] = {}
        later = role.bias if role else None  # It needs the other two.
        for name in sorted(wiring.args, key=lambda name: name == later):
            found[name] = self._operand(name, wiring.args[name], role, wiring, found)
        return {name: found[name] for name in wiring.args}

    def result(self, node: fx.Node) -> Value:
        value, wanted = self._views.value(node), self._scheme.activations
        if node in self._inner or not self._scheme.is_static:
            return value
        assert wanted is not None
        if quantization.is_quantize(node):  # It takes integers to another scale.
            return self._activation("its result", value, self._read(node, "its result"), True)
        if not value.dtype.is_floating_point:
            return value
        if self._is_assumed:
            return self._assumed(value, wanted)
        quantize = only_reader(node)
        require(any(map(quantization.is_quantize, node.users)), "its result is not quantized")
        require(quantize, "its result is also read in float, or at another scale")
        assert quantize is not None
        self.absorbed[quantize] = None
        found = self._read(quantize, "its result")
        if fixed := self._scheme.fixed_output:
            fitting.check_same("its result", found, *fixed, "has them fixed at")
        return self._activation("its result", self._views.value(quantize), found, True)

    def finish(self) -> None:
        """Check what concerns all the values together."""
        require(self._has_integers, "it has nothing that the backend's scheme would quantize")
        if self._scheme.shares_scale and self._activations:
            first = self._activations[0][1]
            for what, other in self._activations[1:]:
                fitting.check_same(what, other, float(first.scale), int(first.zero_point), _SHARED)

    def _operand(
        self, name: str, given: Any, role: Roles | None, wiring: Wiring, found: dict[str, Any]
    ) -> Any:
        if isinstance(given, list | tuple):
            return [self._operand(name, item, role, wiring, found) for item in given]
        if not isinstance(given, fx.Node):
            return given
        value, scheme = self._views.value(given), self._scheme
        if given in self._inner or value.is_scalar or not value.dtype.is_floating_point:
            return value
        is_constant = self._views.value(integers_read(given)).is_constant
        if role and name == role.weight and is_constant and not scheme.shares_scale:
            order = wiring.move.operands[name] if wiring.move else range(2)
            return self._weight(given, list(order).index(role.axis))
        if not scheme.is_static:
            require(not role or name != role.weight, "its weight is not a constant")
            is_chosen = scheme.dynamic and role and name == role.input and not self._is_assumed
            return self._dynamic(given) if is_chosen else value
        if role and name == role.bias and is_constant:
            return self._bias(given, found[role.input], found[role.weight], role.groups)
        assert scheme.activations is not None
        if self._is_assumed:
            return self._assumed(value, scheme.activations)
        what = f"its operand `{name}`"
        value = self._dequantized(given, what)
        assert value.quantization is not None
        return self._activation(what, value, value.quantization, False)

    def _activation(self, what: str, value: Value, found: Quantization, is_result: bool) -> Value:
        wanted = (None if is_result else self._scheme.operand) or self._scheme.activations
        assert wanted is not None
        fitting.check_activation(what, found, wanted, is_result)
        self._activations.append((what, found))
        self._has_integers = True
        return value

    def _assumed(self, value: Value, wanted: Integers, axis: int | None = None) -> Value:
        require(
            value.dtype == torch.float32, f"only float32 is quantized, and it has {value.dtype}"
        )
        found = fitting.stand_in(value, wanted, axis)
        self._has_integers = True
        if axis is None:
            self._activations.append(("", found))
        return self._views.as_integers(value, found)

    def _weight(self, node: fx.Node, axis: int) -> Value:
        wanted = self._scheme.weights
        assert wanted is not None
        if self._is_assumed:
            return self._assumed(self._views.value(node), wanted, axis)
        value = self._dequantized(node, "its weight")
        self._has_integers = True
        if self._scheme.as_given:
            require(quantization.is_intx(node), "its weight is not from torchao's quantize_")
            fitting.check_given_weight(value, wanted)
            return value
        found = fitting.weight(
            value, axis, wanted, lambda: self._views.constant(integers_read(node))
        )
        return self._views.as_integers(self._views.value(integers_read(node)), found, value.data)

    def _bias(self, node: fx.Node, x: Value, weight: Value, groups: int) -> Value:
        """PT2E quantizers leave a bias in float as often as not. The chip gets int32 either way."""
        is_quantized = quantization.is_dequantize(node)
        found = self._dequantized(node, "its bias").quantization if is_quantized else None
        value, stored = (
            self._views.value(integers_read(node)),
            self._views.constant(integers_read(node)),
        )
        scales = [x.quantization, *(each for _, each in self._activations)]
        first = next(filter(None, scales), None)  # Inside a pattern, that of its input.
        require(first and weight.quantization, "its bias has no scale to take")
        assert first is not None and weight.quantization is not None
        wanted = fitting.bias(value, first, weight.quantization, groups)
        if self._is_assumed or stored is None:
            return self._views.as_integers(value, wanted)
        return self._views.as_integers(value, wanted, fitting.bias_integers(stored, found, wanted))

    def _dequantized(self, node: fx.Node, what: str) -> Value:
        require(quantization.is_dequantize(node), f"{what} is not quantized")
        found, value = self._read(node, what), self._views.value(integers_read(node))
        if not self._inside.issuperset(node.users):
            raise Misfit(f"the dequantize of {what} {_PREPARE}", meta.Kind.UNPREPARED)
        self.absorbed[node] = None
        if value.is_constant:
            return self._views.as_integers(value, found, value.data)
        require(value.quantization == found, f"the integers of {what} are read at two scales")
        return value

    def _read(self, node: fx.Node, what: str) -> Quantization:
        found = self._views.quantization(node)
        require(found, f"{what} has no constant scale and whole zero point")
        assert found is not None
        return found

    def _dynamic(self, node: fx.Node) -> Value:
        steps = quantization.dynamic_steps(node)
        require(steps, "its operand is not quantized dynamically")
        choose, quantize, _ = steps
        wanted = self._scheme.activations
        assert wanted is not None
        kinds = set.intersection(*map(quantization.granularities, steps))
        require(
            wanted.per in kinds,
            f"its operand does not have one scale for each {wanted.per}, as it does on the chip",
        )
        found = Integers(
            8,
            signed=quantization.integers_of(node).dtype.is_signed,
            symmetric=quantization.chooses_symmetrically(choose),
            narrow=quantization.limits(node)[0] == -127,
            per=wanted.per,
        )
        is_same = found == wanted and quantization.limits(node) == (wanted.min, wanted.max)
        require(is_same, f"its operand becomes {found}, and on the chip {wanted}")
        self.least_scale = quantization.least_scale(choose)
        require(
            self.least_scale <= _LARGEST_EPS,
            f"its operand's scale has an eps of {self.least_scale:.3g}, which is over 2**-12",
        )
        readers = {user for step in (*steps, *choose.users) for user in step.users}
        if not {*steps, *self._inside}.issuperset(map(graphs.producer, readers)):
            raise Misfit(f"the quantize of its operand {_PREPARE}", meta.Kind.UNPREPARED)
        self.absorbed |= dict.fromkeys(steps)
        return self._views.value(quantize.all_input_nodes[0])
