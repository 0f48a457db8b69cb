"""What chooses the scales: torchao's observers for activations, and our own for the rest."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torchao.quantization import pt2e
from torchao.quantization.pt2e.utils import create_getattr_from_value

from etbackend._ir.integers import Quantization
from etbackend._ir.spans import Span
from etbackend.backend.schemes import Integers
from etbackend.quantization import weight_scales
from etbackend.quantization.weight_scales import LEAST_SCALE

Limit = Callable[[float, float], tuple[float, float]]


class _Careful:
    """Passes over infinities, such as the padding of a max pool, which saturate anyway.

    Args:
        spans: What else is known of the range.
        limit: Has the last word on the range.
    """

    quant_min: int
    quant_max: int
    qscheme: torch.qscheme
    min_val: Tensor
    max_val: Tensor

    def __init__(self, spans: Sequence[Span] = (), limit: Limit | None = None, **spec: Any) -> None:
        super().__init__(**spec)
        self.spans, self.limit, self.least = spans, limit, math.inf

    def forward(self, x: Tensor) -> Tensor:
        finite = x.detach().nan_to_num(0.0, 0.0, 0.0)
        super().forward(finite)  # type: ignore[misc]
        if any(span.reach or span.rough for span in self.spans) and finite.any():
            self.least = min(self.least, float(finite[finite != 0].abs().min()))
        return x

    def ends(self, low: Tensor, high: Tensor) -> tuple[float, float]:
        """Return the range for what was seen between these two."""
        ends = float(low), float(high)
        for span in self.spans:
            ends = span.applied(*ends, self.least, self.quant_max - self.quant_min)
        return self.limit(*ends) if self.limit else ends

    def _calculate_qparams(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """torchao's observers all come here with the range that they have chosen."""
        if (self.spans or self.limit) and low <= high:
            low, high = (low.new_full(low.shape, end) for end in self.ends(low, high))
        return super()._calculate_qparams(low, high)  # type: ignore[misc]

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        scale, zero_point = super().calculate_qparams()  # type: ignore[misc]
        if self.min_val == self.max_val == 0 and not any(
            span.low or span.high or span.masked_terms for span in self.spans
        ):
            # Any scale holds zeros, and a tiny one harms others.
            scale = torch.full_like(scale, 1 / (self.quant_max - self.quant_min))
        if self.qscheme == torch.per_tensor_symmetric:
            zero_point = torch.full_like(zero_point, (self.quant_min + self.quant_max + 1) // 2)
        return scale, zero_point


class MinMax(_Careful, pt2e.MinMaxObserver):
    pass


class Histogram(_Careful, pt2e.HistogramObserver):
    pass


class MovingAverage(_Careful, pt2e.MovingAverageMinMaxObserver):
    pass


class Made:
    """Takes the place of a class in a spec, and remembers the observer that torchao makes of it.

    torchao's own way to reach the observers is a callback, which `ComposableQuantizer` never makes.
    """

    __name__ = "Made"

    def __init__(self) -> None:
        self.constructor: Any = None
        self.observer: Any = None

    def __call__(self, **spec: Any) -> Any:
        self.observer = self.constructor.with_args(**spec)()
        return self.observer

    @property
    def watching(self) -> Any:
        """What has seen the data. In training it is inside a fake quantize."""
        return getattr(self.observer, "activation_post_process", self.observer)

    def with_args(self, **spec: Any) -> Callable[[], Any]:
        return functools.partial(self, **spec)


def scale_of(source: Made | float) -> Tensor | float | None:
    """Return an observer's scale so far, or a fixed one. It is None before there is any data."""
    if not isinstance(source, Made):
        return source
    return source.observer.calculate_qparams()[0] if source.watching.min_val.isfinite() else None


@dataclasses.dataclass(frozen=True)
class Covering:
    """Widens a range to a multiple of what another observer has seen."""

    other: Made
    times: float

    def __call__(self, low: float, high: float) -> tuple[float, float]:
        seen = self.other.watching
        first, last = seen.ends(seen.min_val, seen.max_val)
        return min(low, first * self.times), max(high, last * self.times)


class Bias(NamedTuple):
    """A layer's bias, which must fit in int32 at the product of its two scales."""

    values: Tensor
    operand: Made | float
    """What observes the layer's operand, or else that operand's fixed scale."""


class Weight(pt2e.FakeQuantizeBase):
    """Spans each channel or block of a weight, at a scale that lets its biases fit in int32.

    Args:
        biases: None if `form` has its scales already.
    """

    def __init__(
        self, weight: Tensor, form: Quantization, biases: list[Bias] | None, qat: bool, **spec: Any
    ) -> None:
        super().__init__()
        self.form, self.biases, self.qscheme = form, biases, spec["qscheme"]
        self.symmetric = self.qscheme in (torch.per_tensor_symmetric, torch.per_channel_symmetric)
        self.dtype, self.quant_min, self.quant_max = form.dtype, form.min, form.max
        self.ch_axis = form.axis
        low, high = weight_scales.ranges(weight, form)
        self.register_buffer("low", low)
        self.register_buffer("high", high)
        self.enable_fake_quant(qat)

    def forward(self, weight: Tensor) -> Tensor:
        if self.observer_enabled[0]:
            self.low, self.high = weight_scales.ranges(weight, self.form)
        if not self.fake_quant_enabled[0]:
            return weight
        return _straight_through(weight, self._quantization().rounded(weight.detach()))

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        now = self._quantization()
        return now.scale, now.zero_point

    def _quantization(self) -> Quantization:
        if self.biases is None:
            return self.form
        scales = ((bias.values, scale_of(bias.operand)) for bias in self.biases)
        known = [(values, scale) for values, scale in scales if scale is not None]
        return weight_scales.spanning(self.form, self.symmetric, self.low, self.high, known)


class Blocks(Weight):
    def convert(self, model: fx.GraphModule, node: fx.Node) -> None:
        """torchao calls this in place of its own conversion, which has no blocks."""
        graph, (scale, zero_point), form = model.graph, self.calculate_qparams(), self.form
        with graph.inserting_before(node):
            named = {"_scale_": scale, "_zero_point_": zero_point.to(form.dtype)}
            held = [create_getattr_from_value(model, graph, *each) for each in named.items()]
            args = form.block_size, *held, form.dtype, form.min, form.max
            ops = torch.ops.torchao  # With no overload named, or torchao will not fold the weight.
            integers = graph.call_function(ops.quantize_affine, (node.args[0], *args))
            real = graph.call_function(ops.dequantize_affine, (integers, *args))
        node.replace_all_uses_with(real)
        graph.erase_node(node)


class Dynamic(pt2e.FakeQuantizeBase):
    """Stands for an operand whose scale is chosen on each call."""

    def __init__(self, integers: Integers, qat: bool, **spec: Any) -> None:
        super().__init__()
        self.integers, self.dtype = integers, integers.dtype
        self.enable_fake_quant(qat)

    def forward(self, x: Tensor) -> Tensor:
        if not self.fake_quant_enabled[0]:
            return x
        return _straight_through(x, rounded_on_each_call(self.integers, x.detach()))

    def calculate_qparams(self) -> None:
        """It has none ahead of time."""

    def convert(self, model: fx.GraphModule, node: fx.Node) -> None:
        with model.graph.inserting_before(node):
            rounded = _round_trip(self.integers, node.args[0], model.graph.call_function)
            node.replace_all_uses_with(rounded)
        model.graph.erase_node(node)


def rounded_on_each_call(form: Integers, x: Tensor) -> Tensor:
    return _round_trip(form, x, lambda op, args: op(*args))


def _round_trip(form: Integers, x: Any, call: Callable[..., Any]) -> Any:
    ops = torch.ops.quantized_decomposed
    if form.per == "token":
        choose = ops.choose_qparams_per_token_asymmetric
        choose = ops.choose_qparams_per_token if form.symmetric else choose
        both = call(choose.default, (x, form.dtype))
        there, back = ops.quantize_per_token.default, ops.dequantize_per_token.default
    else:
        choose = ops.choose_qparams_symmetric if form.symmetric else ops.choose_qparams
        both = call(choose.tensor, (x, form.min, form.max, LEAST_SCALE, form.dtype))
        there, back = ops.quantize_per_tensor.tensor, ops.dequantize_per_tensor.tensor
    chosen = (call(operator.getitem, (both, index)) for index in range(2))
    args = *chosen, form.min, form.max, form.dtype
    result = [torch.float32] if form.per == "token" else []
    return call(back, (call(there, (x, *args)), *args, *result))


def _straight_through(real: Tensor, rounded: Tensor) -> Tensor:
    """Return the rounded numbers, with the gradient of the real ones."""
    return real + (rounded - real).detach()
