"""Tensors that are neither parameters nor persistent buffers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from etbackend.testing.case import SIN, Case, Model, random_calls, weight

_GLOBAL_GAIN: Tensor


def stray_attribute() -> Case:
    """A division by a plain tensor attribute."""
    return Case(Model(lambda m, x: (x / m.y,), y=torch.randn(3, 3)), random_calls(3, 3))


def stray_nested() -> Case:
    """A plain tensor attribute two modules down."""
    scales = [Model(lambda m, x: x * m.gain, gain=torch.randn(4)) for _ in range(2)]
    model = Model(lambda m, x: m.body(x), body=nn.Sequential(*scales))
    return Case(model, random_calls(4))


def stray_in_list() -> Case:
    """Tensors kept in a Python list."""
    model = Model(lambda m, x: x * m.terms[0] + m.terms[1], terms=[torch.randn(4), torch.randn(4)])
    return Case(model, random_calls(4))


def stray_in_tuple() -> Case:
    """Tensors kept in a tuple."""
    model = Model(lambda m, x: x * m.terms[0] + m.terms[1], terms=(torch.randn(4), torch.randn(4)))
    return Case(model, random_calls(4))


def stray_in_dict() -> Case:
    """Tensors kept in a dict, one under a key that is not an identifier."""
    model = Model(
        lambda m, x: x * m.terms["gain"] + m.terms["the.shift"],
        terms={"gain": torch.randn(4), "the.shift": torch.randn(4)},
    )
    return Case(model, random_calls(4))


def stray_in_dataclass() -> Case:
    """Tensors kept in a dataclass."""

    @dataclass
    class Stats:
        mean: Tensor
        std: Tensor

    stats = Stats(torch.randn(4), torch.rand(4) + 1)
    return Case(Model(lambda m, x: (x - m.stats.mean) / m.stats.std, stats=stats), random_calls(4))


def stray_in_object() -> Case:
    """A tensor kept in an object that is not a module."""

    class Table:
        def __init__(self) -> None:
            self.values = torch.randn(4)

    return Case(Model(lambda m, x: x + m.table.values, table=Table()), random_calls(4))


def stray_global() -> Case:
    """A tensor stored in a Python module global."""
    global _GLOBAL_GAIN
    _GLOBAL_GAIN = torch.randn(4)
    return Case(Model(lambda m, x: x * _GLOBAL_GAIN), random_calls(4))


def stray_closure() -> Case:
    """A tensor captured from the enclosing function."""
    gain = torch.randn(4)
    return Case(Model(lambda m, x: x * gain), random_calls(4))


def stray_literal() -> Case:
    """A tensor literal built inside forward."""
    return Case(Model(lambda m, x: x * torch.tensor([0.3, -1.7, 2.9, 4.1])), random_calls(4))


def stray_from_numpy() -> Case:
    """A tensor attribute whose memory belongs to numpy."""
    y = torch.from_numpy(np.linspace(0.1, 0.9, 4, dtype=np.float32))
    return Case(Model(lambda m, x: x + m.y, y=y), random_calls(4))


def stray_requires_grad() -> Case:
    """A plain tensor attribute that requires grad."""
    return Case(Model(lambda m, x: x * m.y, y=torch.randn(4, requires_grad=True)), random_calls(4))


def stray_non_leaf_shared() -> Case:
    """A tensor computed once from a parameter, read on both sides of a cut."""
    model = Model(lambda m, x: torch.sin(x * m.doubled) + m.doubled, w=weight(4))
    model.doubled = model.w * 2
    return Case(model, random_calls(4), host_ops=(SIN,))


def non_persistent_buffer() -> Case:
    """A buffer that is left out of the state dict."""
    model = Model(lambda m, x: x * m.y, y=nn.Buffer(torch.randn(4), persistent=False))
    return Case(model, random_calls(4))


def stray_read_twice_and_after_a_cut() -> Case:
    """A plain tensor attribute read twice in one partition and again in the next."""
    model = Model(lambda m, x: torch.sin(x * m.y + m.y) * m.y, y=torch.randn(4))
    return Case(model, random_calls(4), host_ops=(SIN,))
