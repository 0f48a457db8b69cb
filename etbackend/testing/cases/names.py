"""Names that collide with the ones ExecuTorch makes up."""

import torch
from torch import nn

from etbackend.testing.case import SIN, Case, Model, random_calls, weight


def name_underscore_vs_dot() -> Case:
    """Tensors at a_b and a.b, which flatten to the same placeholder name."""
    model = Model(lambda m, x: torch.sin(x * m.a_b + m.a.b) * m.a.b - m.a_b, a_b=torch.randn(4))
    model.a = nn.Module()
    model.a.b = torch.randn(4)
    return Case(model, random_calls(4), host_ops=(SIN,))


def name_lowered_module() -> Case:
    """Tensors named like the attributes that to_backend creates."""
    model = Model(
        lambda m, x: x * torch.sin(m.lowered_module_0) + m.lowered_module_1,
        lowered_module_0=weight(4),
        lowered_module_1=torch.randn(4),
    )
    return Case(model, random_calls(4), host_ops=(SIN,))


def name_copy_suffix() -> Case:
    """A shared parameter beside one named like ExecuTorch's copy of it."""
    model = Model(
        lambda m, x: torch.sin(x * m.w + m.w_copy_0) + m.w,
        w=weight(4),
        w_copy_0=weight(4),
    )
    return Case(model, random_calls(4), host_ops=(SIN,))


def parameter_names_start_with_digit() -> Case:
    """A bare Sequential, whose parameter names are not Python identifiers."""
    norm = nn.BatchNorm2d(4)
    norm(torch.randn(8, 4, 3, 3) * 2 + 1)
    return Case(nn.Sequential(nn.Conv2d(2, 4, 3), norm), random_calls(1, 2, 5, 5, count=2))
