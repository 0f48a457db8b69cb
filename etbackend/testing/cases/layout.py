"""Constants of every dtype and memory layout."""

import torch
from torch import Tensor, nn

from etbackend.testing.case import Case, case, random_calls


@case
def zero_dim() -> Case:
    """A tensor attribute with no dimensions."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.tensor(1.5)

        def forward(self, x: Tensor) -> Tensor:
            return x * self.y

    return Case(Model(), random_calls(4))


@case
def empty() -> Case:
    """A tensor attribute with no elements."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.prefix = torch.empty(0, 4)

        def forward(self, x: Tensor) -> Tensor:
            return torch.cat([self.prefix, x]) * 2

    return Case(Model(), random_calls(2, 4))


@case
def strided() -> Case:
    """A tensor attribute that skips every other element of its storage."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(8)[::2]

        def forward(self, x: Tensor) -> Tensor:
            return x * self.y

    return Case(Model(), random_calls(4))


@case
def transposed() -> Case:
    """A tensor attribute that is a transposed view."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(3, 4).t()

        def forward(self, x: Tensor) -> Tensor:
            return x @ self.y

    return Case(Model(), random_calls(2, 4))


@case
def channels_last() -> Case:
    """A convolution kernel stored channels-last."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.kernel = torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last)

        def forward(self, x: Tensor) -> Tensor:
            return nn.functional.conv2d(x, self.kernel)

    return Case(Model(), random_calls(1, 3, 4, 4))


@case
def views_of_one_storage() -> Case:
    """Two tensor attributes that are different windows on one storage."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            storage = torch.randn(8)
            self.low = storage[:4]
            self.high = storage[4:]

        def forward(self, x: Tensor) -> Tensor:
            return x * self.low + self.high

    return Case(Model(), random_calls(4))


@case
def dtype_bool() -> Case:
    """A boolean mask attribute."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.mask = torch.tensor([True, False, False, True])

        def forward(self, x: Tensor) -> Tensor:
            return torch.where(self.mask, x, -x)

    return Case(Model(), random_calls(4))


@case
def dtype_int64() -> Case:
    """An index attribute."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.order = torch.tensor([3, 1, 0, 2])

        def forward(self, x: Tensor) -> Tensor:
            return torch.index_select(x, 0, self.order)

    return Case(Model(), random_calls(4))


@case
def dtype_float16() -> Case:
    """A half-precision attribute."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(4).to(torch.float16)

        def forward(self, x: Tensor) -> Tensor:
            return x * self.y

    return Case(Model(), [(torch.randn(4).to(torch.float16),)])


@case
def dtype_float64() -> Case:
    """A double-precision attribute."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(4).to(torch.float64)

        def forward(self, x: Tensor) -> Tensor:
            return x * self.y

    return Case(Model(), [(torch.randn(4).to(torch.float64),)])


@case
def channels_last_parameter() -> Case:
    """A parameter and an input that are both laid out channels-last."""

    def image() -> Tensor:
        return torch.randn(1, 3, 2, 4).contiguous(memory_format=torch.channels_last)

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.background = nn.Parameter(image())

        def forward(self, x: Tensor) -> Tensor:
            return x - self.background

    return Case(Model(), [(image(),), (image(),)])
