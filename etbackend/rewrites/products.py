"""Rules for matrix products."""

import math

import torch
from torch import Tensor

from etbackend._compat import OpOverload
from etbackend.rewrites.rule import LONG_RANGE, WIDE, Arguments, general, require, rule
from etbackend.rewrites.tools import MOST_PIECES, aten, losing, part, static

Bias = Tensor | None
_MOST_PRODUCTS = 1 << 22  # That are held at once, to be added up.


@rule("mm.default")
def mm_as_bmm(x: Tensor, other: Tensor) -> Tensor:
    """`bmm`, on a batch of one."""
    return x.reshape(1, *x.shape).bmm(other.reshape(1, *other.shape)).reshape(-1, other.shape[1])


@rule("mm.default")
def mm_as_linear(x: Tensor, other: Tensor) -> Tensor:
    """`linear`, with the second operand transposed."""
    return aten.linear(x, other.t())


@rule("mm.default")
def mm_as_addmm(x: Tensor, other: Tensor) -> Tensor:
    """`addmm`, with a bias of zeros."""
    static(other.shape[1])
    return torch.addmm(x.new_zeros(other.shape[1]), x, other)


@rule("mm.default")
def mm_transposed(x: Tensor, other: Tensor) -> Tensor:
    """The transpose of the product of the transposes, which puts a constant on the other side."""
    return other.t().mm(x.t()).t()


@general("mm.default", "bmm.default")
def product_as_matmul(op: OpOverload, args: Arguments) -> Tensor:
    """`matmul`"""
    return torch.matmul(*args.values())


@rule("bmm.default")
def bmm_one_by_one(x: Tensor, other: Tensor) -> Tensor:
    """`mm`, for each member of the batch."""
    static(batch := x.shape[0])
    require(batch <= MOST_PIECES)
    results = []
    for n in range(batch):
        left, right = (part(each, 0, n, n + 1).reshape(each.shape[1:]) for each in (x, other))
        results.append(left.mm(right))
    return torch.cat(results).reshape(batch, x.shape[1], other.shape[2])


@rule("bmm.default", dtypes=WIDE)
def bmm_as_sum(x: Tensor, other: Tensor) -> Tensor:
    """A broadcast multiplication and a `sum`, if it is small."""
    (batch, rows, terms), columns = x.shape, other.shape[2]
    require(x.numel() * columns <= _MOST_PRODUCTS)
    products = x.reshape(batch, rows, terms, 1) * other.reshape(batch, 1, terms, columns)
    return losing(products, 7).sum(2)


@rule("addmm.default")
def addmm_as_mm(bias: Tensor, x: Tensor, other: Tensor, *, beta: float, alpha: float) -> Tensor:
    """`mm` and an addition."""
    require(x.dtype in LONG_RANGE or alpha == 1)
    product = x.mm(other) * alpha
    return product + bias * beta if beta else product


@rule("addmm.default")
def addmm_as_linear(bias: Tensor, x: Tensor, other: Tensor) -> Tensor:
    """`linear`, with the weight transposed."""
    require(bias.shape == other.shape[1:])
    return aten.linear(x, other.t(), bias)


@rule("linear.default")
def linear_as_mm(x: Tensor, weight: Tensor, bias: Bias) -> Tensor:
    """`addmm` or `mm`, with the weight transposed."""
    rows = _rows(x, weight, bias)
    result = rows.mm(weight.t()) if bias is None else torch.addmm(bias, rows, weight.t())
    return result.reshape(*x.shape[:-1], weight.shape[0])


@rule("linear.default")
def linear_with_the_weight_first(x: Tensor, weight: Tensor, bias: Bias) -> Tensor:
    """`mm` with the weight first, so that a tied weight need not be transposed."""
    result = weight.mm(_rows(x, weight, bias).t()).t().reshape(*x.shape[:-1], weight.shape[0])
    return result if bias is None else result + bias


@rule("linear.default", adapts=True)
def linear_on_a_matrix(x: Tensor, weight: Tensor, bias: Bias) -> Tensor:
    """The same, on a matrix."""
    result = aten.linear(_rows(x, weight, bias), weight, bias)
    return result.reshape(*x.shape[:-1], weight.shape[0])


@rule("linear.default", adapts=True)
def linear_with_or_without_bias(x: Tensor, weight: Tensor, bias: Bias) -> Tensor:
    """The same, with the bias added afterwards, or with zeros for a missing one."""
    require(weight.dim() == 2)
    if bias is None:
        return aten.linear(x, weight, x.new_zeros(weight.shape[0]))
    return aten.linear(x, weight) + bias


@rule("linear.default")
def linear_as_a_batch_of_pixels(x: Tensor, weight: Tensor, bias: Bias) -> Tensor:
    """A 1x1 convolution, on a batch of single pixels."""
    pixels = _rows(x, weight, bias).reshape(-1, x.shape[-1], 1, 1)
    return _one_by_one(pixels, weight, bias).reshape(*x.shape[:-1], weight.shape[0])


@rule("linear.default")
def linear_as_a_row_of_pixels(x: Tensor, weight: Tensor, bias: Bias) -> Tensor:
    """A 1x1 convolution, on one row of pixels."""
    image = _rows(x, weight, bias).reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
    result = _one_by_one(image, weight, bias).permute(0, 2, 3, 1)
    return result.reshape(*x.shape[:-1], weight.shape[0])


def _rows(x: Tensor, weight: Tensor, bias: Bias) -> Tensor:
    require(weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1]))
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _one_by_one(image: Tensor, weight: Tensor, bias: Bias) -> Tensor:
    kernel = weight.reshape(*weight.shape, 1, 1)
    return aten.convolution(image, kernel, bias, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
