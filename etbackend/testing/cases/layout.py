"""Constants of every dtype and memory layout."""

import torch
from torch import Tensor, nn

from etbackend.testing.case import Case, Model, random_calls


def zero_dim() -> Case:
    """A tensor attribute with no dimensions."""
    return Case(Model(lambda m, x: x * m.y, y=torch.tensor(1.5)), random_calls(4))


def empty() -> Case:
    """A tensor attribute with no elements."""
    model = Model(lambda m, x: torch.cat([m.prefix, x]) * 2, prefix=torch.empty(0, 4))
    return Case(model, random_calls(2, 4))


def strided() -> Case:
    """A tensor attribute that skips every other element of its storage."""
    return Case(Model(lambda m, x: x * m.y, y=torch.randn(8)[::2]), random_calls(4))


def transposed() -> Case:
    """A tensor attribute that is a transposed view."""
    return Case(Model(lambda m, x: x @ m.y, y=torch.randn(3, 4).t()), random_calls(2, 4))


def channels_last() -> Case:
    """A convolution kernel stored channels-last."""
    model = Model(
        lambda m, x: nn.functional.conv2d(x, m.kernel),
        kernel=torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
    )
    return Case(model, random_calls(1, 3, 4, 4))


def views_of_one_storage() -> Case:
    """Two tensor attributes that are different windows on one storage."""
    storage = torch.randn(8)
    model = Model(lambda m, x: x * m.low + m.high, low=storage[:4], high=storage[4:])
    return Case(model, random_calls(4))


def dtype_bool() -> Case:
    """A boolean mask attribute."""
    mask = torch.tensor([True, False, False, True])
    return Case(Model(lambda m, x: torch.where(m.mask, x, -x), mask=mask), random_calls(4))


def dtype_int64() -> Case:
    """An index attribute."""
    model = Model(lambda m, x: torch.index_select(x, 0, m.order), order=torch.tensor([3, 1, 0, 2]))
    return Case(model, random_calls(4))


def dtype_float16() -> Case:
    """A half-precision attribute."""
    model = Model(lambda m, x: x * m.y, y=torch.randn(4).to(torch.float16))
    return Case(model, [(torch.randn(4).to(torch.float16),)])


def dtype_float64() -> Case:
    """A double-precision attribute."""
    model = Model(lambda m, x: x * m.y, y=torch.randn(4).to(torch.float64))
    return Case(model, [(torch.randn(4).to(torch.float64),)])


def channels_last_parameter() -> Case:
    """A parameter and an input that are both laid out channels-last."""

    def image() -> Tensor:
        return torch.randn(1, 3, 2, 4).contiguous(memory_format=torch.channels_last)

    model = Model(lambda m, x: x - m.background, background=nn.Parameter(image()))
    return Case(model, [(image(),), (image(),)])
