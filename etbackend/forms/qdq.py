"""The encodings of integers, and how each looks in a graph of quantizes and dequantizes (QDQ).

Their scales come of calibration. So it is torchao that writes them into a graph, from the
annotations that `quantization.annotating` makes of these. Until then each is predicted with scales
of 1.
"""

from dataclasses import dataclass

import torch
from torch import fx

from etbackend._ir import graphs, quantization
from etbackend._ir.integers import Quantization
from etbackend._ir.quantization import integers_read
from etbackend.backend.graph import Value
from etbackend.backend.schemes import Integers
from etbackend.backend.views import Views
from etbackend.forms import fitting
from etbackend.forms.form import Encoding, Found, Misfit, require

_LARGEST_EPS = 2**-12  # XNNPACK's. A larger one rounds ordinary operands more coarsely than a chip.


@dataclass(frozen=True)
class Activation(Encoding):
    """A tensor with one scale. One that holds no floats, such as indices, stays as it is."""

    what: str
    integers: Integers
    fixed: tuple[float, int] | None = None

    def predict(self, value: Value, views: Views) -> Value:
        is_float = value.dtype.is_floating_point and not value.is_scalar
        return _stand_in(value, self.integers, None, views) if is_float else value

    def find_operand(self, node: fx.Node, views: Views) -> Found:
        if not graphs.is_float(node):
            return Found(node, views.value(node))
        found = _dequantized(node, self.what, views)
        fitting.check_activation(self.what, _read(node, self.what, views), self.integers, False)
        return found

    def find_result(self, node: fx.Node, views: Views) -> Found:
        quantize: fx.Node | None = node  # So it is for `RESCALE`.
        if not quantization.is_quantize(node):
            if not graphs.is_float(node):
                return Found(node, views.value(node))
            require(any(map(quantization.is_quantize, node.users)), "its result is not quantized")
            quantize = graphs.only_reader(node)
        if quantize is None:
            raise Misfit("its result is also read in float, or at another scale")
        parameters = _read(quantize, self.what, views)
        if self.fixed:
            fitting.check_same(self.what, parameters, *self.fixed, "has them fixed at")
        fitting.check_activation(self.what, parameters, self.integers, True)
        return Found(quantize, views.value(quantize), [] if quantize is node else [quantize])


@dataclass(frozen=True)
class Weight(Encoding):
    integers: Integers
    axis: int
    """That of its output channels."""
    as_given: bool

    def predict(self, value: Value, views: Views) -> Value:
        return _stand_in(value, self.integers, self.axis, views)

    def find_operand(self, node: fx.Node, views: Views) -> Found:
        found = _dequantized(node, "its weight", views)
        if self.as_given:
            require(quantization.is_intx(node), "its weight is not from torchao's quantize_")
            fitting.check_given_weight(found.value, self.integers)
            return found
        wanted = fitting.weight(found.value, self.axis, self.integers, views.constant(found.node))
        value = views.as_integers(views.value(found.node), wanted, found.value.data)
        return found._replace(value=value)


@dataclass(frozen=True)
class Bias(Encoding):
    """PT2E quantizers leave a bias in float as often as not. The chip gets int32 either way."""

    operand: str
    weight: str
    """The two arguments whose scales it takes, in `at_its_scale`, once they are known."""
    groups: int

    def find_operand(self, node: fx.Node, views: Views) -> Found:
        if quantization.is_dequantize(node):
            return _dequantized(node, "its bias", views)
        return Found(node, views.value(node))

    def at_its_scale(
        self, node: fx.Node, x: Quantization, weight: Quantization, views: Views, with_data: bool
    ) -> Value:
        value, stored = views.value(integers_read(node)), views.constant(integers_read(node))
        wanted = fitting.bias(value, x, weight, self.groups)
        if stored is None or not with_data:
            return views.as_integers(value, wanted)
        found = views.quantization(node) if quantization.is_dequantize(node) else None
        return views.as_integers(value, wanted, fitting.bias_integers(stored, found, wanted))


@dataclass(frozen=True)
class Dynamic(Encoding):
    """An operand that the chip gets in float, and quantizes on each call."""

    integers: Integers

    def find_operand(self, node: fx.Node, views: Views) -> Found:
        steps, wanted = quantization.dynamic_steps(node), self.integers
        require(steps, "its operand is not quantized dynamically")
        choose, quantize, _ = steps
        require(
            wanted.per in set.intersection(*map(quantization.granularities, steps)),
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
        eps = quantization.least_scale(choose)
        too_coarse = f"its operand's scale has an eps of {eps:.3g}, which is over 2**-12"
        require(eps <= _LARGEST_EPS, too_coarse)
        source = quantize.all_input_nodes[0]
        return Found(source, views.value(source), steps)


def _stand_in(value: Value, wanted: Integers, axis: int | None, views: Views) -> Value:
    require(value.dtype == torch.float32, f"only float32 is quantized, and it has {value.dtype}")
    return views.as_integers(value, fitting.stand_in(value, wanted, axis))


def _dequantized(node: fx.Node, what: str, views: Views) -> Found:
    require(quantization.is_dequantize(node), f"{what} is not quantized")
    parameters, value = _read(node, what, views), views.value(integers_read(node))
    if value.is_constant:
        value = views.as_integers(value, parameters, value.data)
    require(value.quantization == parameters, f"the integers of {what} are read at two scales")
    return Found(integers_read(node), value, [node])


def _read(node: fx.Node, what: str, views: Views) -> Quantization:
    if (found := views.quantization(node)) is None:
        raise Misfit(f"{what} has no constant scale and whole zero point")
    return found
