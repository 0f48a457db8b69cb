"""Schemes: the integers that a chip computes an operator in."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch

from etbackend._ir import tables
from etbackend.errors import EtBackendError


@dataclass(frozen=True)
class Integers:
    """The form of one kind of tensor."""

    bits: int = 8
    """From 2 to 16. They are held in the smallest dtype that has room."""
    signed: bool = True
    symmetric: bool = False
    """Whether the zero point is 0, or for unsigned integers the middle of the range."""
    narrow: bool = False
    """Whether the least integer goes unused, as in -127 to 127."""
    per: Literal["tensor", "channel", "token"] = "tensor"
    """What has a scale of its own. Channels are for weights, tokens for dynamic activations."""
    block_size: int | None = None
    """For a matrix of weights: so many of one output channel's elements share a scale."""

    def __post_init__(self) -> None:
        if not isinstance(self.bits, int) or not 2 <= self.bits <= 16:
            raise EtBackendError(f"Integers have from 2 to 16 bits, not {self.bits!r}.")
        if self.per not in ("tensor", "channel", "token"):
            raise EtBackendError(f'`per` is "tensor", "channel" or "token", not {self.per!r}.')
        size = self.block_size
        if size is not None and (not isinstance(size, int) or size < 2):
            raise EtBackendError(f"block_size must be a whole number from 2 up, not {size!r}.")

    @property
    def dtype(self) -> torch.dtype:
        if self.bits <= 8:
            return torch.int8 if self.signed else torch.uint8
        return torch.int16 if self.signed else torch.uint16

    @property
    def min(self) -> int:
        return (-(2 ** (self.bits - 1)) if self.signed else 0) + (1 if self.narrow else 0)

    @property
    def max(self) -> int:
        return 2 ** (self.bits - 1 if self.signed else self.bits) - 1

    @property
    def middle(self) -> int:
        """The zero point when it is symmetric."""
        return 0 if self.signed else 2 ** (self.bits - 1)


@dataclass(frozen=True)
class Scheme:
    """The integer form of an operator, for `@op(..., quantized=scheme)`."""

    activations: Integers | None
    """Of its results, and of the operands that are no weights. None leaves them in float."""
    weights: Integers | None = None
    """Of the constant that a convolution, a matrix product or a lookup reads.

    Its bias is int32 at the product of the two scales, unless the result is in float.
    """
    dynamic: bool = False
    """Whether the chip gets and returns floats, and quantizes its operand on each call."""
    shares_scale: bool = False
    """Whether the operands and the results all have one scale and one zero point."""
    fixed_output: tuple[float, int] | None = None
    """The scale and the zero point that the result must have."""
    operand: Integers | None = None
    """For `RESCALE` alone, the integers that it reads, if they are not `activations`."""
    as_given: bool = False
    """Whether it takes a weight just as torchao's `quantize_` left it, with any blocks or bits that
    fit in `weights`. `quantize` never chooses it, and it has no effect on any other model."""

    def __post_init__(self) -> None:
        activations, weights = self.activations, self.weights
        if not all(isinstance(each, Integers | None) for each in (activations, weights)):
            raise EtBackendError("A scheme's activations and weights are each Integers(), or None.")
        if weights is None and not self.is_static:
            raise EtBackendError("A scheme whose results are floats needs `weights`.")
        if self.dynamic and (activations is None or activations.bits != 8):
            raise EtBackendError("A dynamic scheme needs activations of 8 bits.")
        if self.as_given and self.is_static:
            raise EtBackendError("`as_given` is for a scheme whose results are floats.")
        if weights and weights.per == "token":
            raise EtBackendError('Weights have no tokens. Give per="channel".')
        granularities = ("tensor", "token") if self.dynamic else ("tensor",)
        if activations and (activations.per not in granularities or activations.block_size):
            raise EtBackendError(
                "Activations have one scale for a tensor, or in a dynamic scheme for a token."
            )
        if (self.shares_scale or self.fixed_output) and not self.is_static:
            raise EtBackendError("This scheme's results are floats, and have no scale to tie down.")
        if self.shares_scale and self.fixed_output:
            raise EtBackendError("A result's scale is either shared or fixed. Choose one.")
        if self.fixed_output and activations:
            scale, zero_point = self.fixed_output
            integers = range(activations.min, activations.max + 1)
            if not 0 < scale < math.inf or zero_point not in integers:
                raise EtBackendError(
                    f"A fixed scale must be above 0, and its zero point a whole number from "
                    f"{activations.min} to {activations.max}. These are {scale} and {zero_point}."
                )

    @property
    def is_static(self) -> bool:
        """Whether integers enter and leave the operator."""
        return self.activations is not None and not self.dynamic

    def shared(self) -> "Scheme":
        """Return it for an operator that only moves or picks integers, such as a max pool."""
        return replace(self, shares_scale=True)

    def fixed(self, scale: float, zero_point: int) -> "Scheme":
        """Return it for an operator whose result has a known range, such as a sigmoid."""
        return replace(self, fixed_output=(scale, zero_point))

    def reading(self, other: "Scheme") -> "Scheme":
        """Return it for a `RESCALE` whose operand has the activations of `other`."""
        if not isinstance(other, Scheme) or not (self.is_static and other.is_static):
            raise EtBackendError("RESCALE joins two static schemes, as in INT16.reading(INT8).")
        return replace(self, operand=other.activations)


def plain(scheme: Scheme) -> Scheme:
    """Return it as it was before `shared` or `fixed`."""
    return replace(scheme, shares_scale=False, fixed_output=None)


def is_narrower(scheme: Scheme, than: Scheme) -> bool:
    """Whether both are static, and the first has fewer bits for its activations."""
    bits = [each.activations.bits for each in (scheme, than) if each.is_static and each.activations]
    return len(bits) == 2 and bits[0] < bits[1]


RESCALE = "quantized_decomposed.quantize_per_tensor.default"
"""Declared with a scheme, the operator that takes integers from one scale to another."""
TABLE = tables.NAME
"""Declared with a scheme, any function of one tensor, element by element. See `Node.function`."""

_CHANNELS = Integers(8, symmetric=True, narrow=True, per="channel")
_BLOCKS = Integers(4, symmetric=True, block_size=32)

INT8 = Scheme(Integers(8), _CHANNELS)
"""Activations in int8 with a zero point, and symmetric int8 weights with a scale per channel."""
INT8_PER_TENSOR = Scheme(Integers(8), replace(_CHANNELS, per="tensor"))
"""`INT8`, with one scale for a weight."""
INT8_SYMMETRIC = Scheme(Integers(8, symmetric=True), _CHANNELS)
"""`INT8`, with symmetric activations."""
UINT8 = Scheme(Integers(8, signed=False), Integers(8, signed=False))
"""Activations and weights in uint8, each with one scale and a zero point."""
INT8_INT4 = Scheme(Integers(8), Integers(4, symmetric=True, per="channel"))
"""`INT8`, with weights of 4 bits."""
INT16 = Scheme(Integers(16, symmetric=True), _CHANNELS)
"""`INT8`, with symmetric int16 activations."""
INT16_INT4 = Scheme(INT16.activations, INT8_INT4.weights)
"""`INT16`, with weights of 4 bits."""
INT16_INT4_BLOCKS = Scheme(INT16.activations, _BLOCKS)
"""`INT16`, with symmetric weights of 4 bits in blocks of 32."""
WEIGHT_INT8 = Scheme(None, _CHANNELS)
"""Floats, with the weights of `INT8`."""
WEIGHT_INT4 = Scheme(None, _BLOCKS)
"""Floats, with symmetric weights of 4 bits in blocks of 32."""
DYNAMIC_INT8 = Scheme(Integers(8), _CHANNELS, dynamic=True)
"""`WEIGHT_INT8`, on a chip that quantizes the operand to int8 on each call."""
DYNAMIC_INT4 = Scheme(Integers(8, per="token"), _BLOCKS, dynamic=True)
"""`WEIGHT_INT4`, on a chip that quantizes each token of the operand to int8."""
WEIGHT_INTX = Scheme(None, Integers(8), as_given=True)
"""Floats, with whatever weights torchao's `IntxWeightOnlyConfig` made."""
DYNAMIC_INTX = replace(DYNAMIC_INT4, weights=Integers(8), as_given=True)
"""Tokens in int8, with whatever weights torchao's `Int8DynamicActivationIntxWeightConfig` made."""
