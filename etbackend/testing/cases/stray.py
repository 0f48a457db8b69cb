"""Tensors that are neither parameters nor persistent buffers."""

# torch types an attribute that is set through a call as `Tensor | Module`.
# mypy: disable-error-code="operator"

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from etbackend.testing.case import SIN, Case, case, random_calls

_GLOBAL_GAIN: Tensor


@case
def stray_attribute() -> Case:
    """A division by a plain tensor attribute."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(3, 3)

        def forward(self, x: Tensor) -> tuple[Tensor]:
            return (x / self.y,)

    return Case(Model(), random_calls(3, 3))


@case
def stray_nested() -> Case:
    """A plain tensor attribute two modules down."""

    class Scale(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.gain = torch.randn(4)

        def forward(self, x: Tensor) -> Tensor:
            return x * self.gain

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body = nn.Sequential(Scale(), Scale())

        def forward(self, x: Tensor) -> Tensor:
            return self.body(x)

    return Case(Model(), random_calls(4))


@case
def stray_in_list() -> Case:
    """Tensors kept in a Python list."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.terms = [torch.randn(4), torch.randn(4)]

        def forward(self, x: Tensor) -> Tensor:
            return x * self.terms[0] + self.terms[1]

    return Case(Model(), random_calls(4))


@case
def stray_in_tuple() -> Case:
    """Tensors kept in a tuple."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.terms = (torch.randn(4), torch.randn(4))

        def forward(self, x: Tensor) -> Tensor:
            return x * self.terms[0] + self.terms[1]

    return Case(Model(), random_calls(4))


@case
def stray_in_dict() -> Case:
    """Tensors kept in a dict, one under a key that is not an identifier."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.terms = {"gain": torch.randn(4), "the.shift": torch.randn(4)}

        def forward(self, x: Tensor) -> Tensor:
            return x * self.terms["gain"] + self.terms["the.shift"]

    return Case(Model(), random_calls(4))


@case
def stray_in_dataclass() -> Case:
    """Tensors kept in a dataclass."""

    @dataclass
    class Stats:
        mean: Tensor
        std: Tensor

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.stats = Stats(torch.randn(4), torch.rand(4) + 1)

        def forward(self, x: Tensor) -> Tensor:
            return (x - self.stats.mean) / self.stats.std

    return Case(Model(), random_calls(4))


@case
def stray_in_object() -> Case:
    """A tensor kept in an object that is not a module."""

    class Table:
        def __init__(self) -> None:
            self.values = torch.randn(4)

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.table = Table()

        def forward(self, x: Tensor) -> Tensor:
            return x + self.table.values

    return Case(Model(), random_calls(4))


@case
def stray_global() -> Case:
    """A tensor stored in a Python module global."""
    global _GLOBAL_GAIN
    _GLOBAL_GAIN = torch.randn(4)

    class Model(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return x * _GLOBAL_GAIN

    return Case(Model(), random_calls(4))


@case
def stray_closure() -> Case:
    """A tensor captured from the enclosing function."""
    gain = torch.randn(4)

    class Model(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return x * gain

    return Case(Model(), random_calls(4))


@case
def stray_literal() -> Case:
    """A tensor literal built inside forward."""

    class Model(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return x * torch.tensor([0.3, -1.7, 2.9, 4.1])

    return Case(Model(), random_calls(4))


@case
def stray_from_numpy() -> Case:
    """A tensor attribute whose memory belongs to numpy."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.from_numpy(np.linspace(0.1, 0.9, 4, dtype=np.float32))

        def forward(self, x: Tensor) -> Tensor:
            return x + self.y

    return Case(Model(), random_calls(4))


@case
def stray_requires_grad() -> Case:
    """A plain tensor attribute that requires grad."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(4, requires_grad=True)

        def forward(self, x: Tensor) -> Tensor:
            return x * self.y

    return Case(Model(), random_calls(4))


@case
def stray_non_leaf_shared() -> Case:
    """A tensor computed from a parameter in __init__, read on both sides of a cut."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.w = nn.Parameter(torch.randn(4))
            self.doubled = self.w * 2

        def forward(self, x: Tensor) -> Tensor:
            return torch.sin(x * self.doubled) + self.doubled

    return Case(Model(), random_calls(4), host_ops=(SIN,))


@case
def non_persistent_buffer() -> Case:
    """A buffer that is left out of the state dict."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("y", torch.randn(4), persistent=False)

        def forward(self, x: Tensor) -> Tensor:
            return x * self.y

    return Case(Model(), random_calls(4))


@case
def stray_read_twice_and_after_a_cut() -> Case:
    """A plain tensor attribute read twice in one partition and again in the next."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(4)

        def forward(self, x: Tensor) -> Tensor:
            return torch.sin(x * self.y + self.y) * self.y

    return Case(Model(), random_calls(4), host_ops=(SIN,))
