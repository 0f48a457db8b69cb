"""Names that collide with the ones ExecuTorch makes up."""

from typing import Any

import torch
from torch import Tensor, nn

from etbackend.testing.case import SIN, Case, case, random_calls, shaped_calls


@case
def name_underscore_vs_dot() -> Case:
    """Tensors at a_b and a.b, which flatten to the same placeholder name."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.a_b = torch.randn(4)
            self.a: Any = nn.Module()
            self.a.b = torch.randn(4)

        def forward(self, x: Tensor) -> Tensor:
            return torch.sin(x * self.a_b + self.a.b) * self.a.b - self.a_b

    return Case(Model(), random_calls(4), host_ops=(SIN,))


@case
def name_lowered_module() -> Case:
    """Tensors named like the attributes that to_backend creates."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.lowered_module_0 = nn.Parameter(torch.randn(4))
            self.lowered_module_1 = torch.randn(4)

        def forward(self, x: Tensor) -> Tensor:
            return x * torch.sin(self.lowered_module_0) + self.lowered_module_1

    return Case(Model(), random_calls(4), host_ops=(SIN,))


@case
def name_copy_suffix() -> Case:
    """A shared parameter beside one named like ExecuTorch's copy of it."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.w = nn.Parameter(torch.randn(4))
            self.w_copy_0 = nn.Parameter(torch.randn(4))

        def forward(self, x: Tensor) -> Tensor:
            return torch.sin(x * self.w + self.w_copy_0) + self.w

    return Case(Model(), random_calls(4), host_ops=(SIN,))


@case
def parameter_names_start_with_digit() -> Case:
    """A bare Sequential, whose parameter names are not Python identifiers."""
    norm = nn.BatchNorm2d(4)
    norm(torch.randn(8, 4, 3, 3) * 2 + 1)
    return Case(nn.Sequential(nn.Conv2d(2, 4, 3), norm), shaped_calls((1, 2, 5, 5)))
