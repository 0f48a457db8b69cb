"""Tensors with several readers, or with none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from etbackend.testing.case import COS, SIN, Case, Model, random_calls, weight


def alias_two_names() -> Case:
    """One stray tensor under two attribute names, on both sides of a cut."""
    model = Model(lambda m, x: torch.sin(x * m.first) + m.second, first=torch.randn(4))
    model.second = model.first
    return Case(model, random_calls(4), host_ops=(SIN,))


def alias_of_parameter() -> Case:
    """A stray tensor that shares its memory with a parameter."""
    model = Model(lambda m, x: x * m.w + m.frozen, w=weight(4))
    model.frozen = model.w.detach()
    return Case(model, random_calls(4))


def _tied(forward: Callable[..., Tensor], *host_ops: str) -> Case:
    model = Model(forward, embed=nn.Embedding(6, 4), head=nn.Linear(4, 6, bias=False))
    model.head.weight = model.embed.weight
    return Case(model, [(torch.tensor([1, 5, 2]),)], host_ops)


def tied_one_partition() -> Case:
    """An embedding tied to the output head, in one partition."""
    return _tied(lambda m, tokens: m.head(m.embed(tokens)))


def tied_two_partitions() -> Case:
    """An embedding tied to the output head, with a cut between them."""
    return _tied(lambda m, tokens: m.head(torch.sin(m.embed(tokens))), SIN)


def shared_two_partitions() -> Case:
    """A parameter read by two partitions."""
    model = Model(lambda m, x: torch.sin(x * m.w) + m.w, w=weight(4))
    return Case(model, random_calls(4), host_ops=(SIN,))


def shared_three_partitions() -> Case:
    """A stray tensor read by three partitions."""
    model = Model(lambda m, x: torch.cos(torch.sin(x * m.y) + m.y) - m.y, y=torch.randn(4))
    return Case(model, random_calls(4), host_ops=(SIN, COS))


def shared_many_readers() -> Case:
    """A parameter read three times in one partition and once in another."""
    model = Model(lambda m, x: torch.sin((x * m.w + m.w) * m.w) - m.w, w=weight(4))
    return Case(model, random_calls(4), host_ops=(SIN,))


def shared_layer() -> Case:
    """One linear layer applied on both sides of a cut."""
    model = Model(lambda m, x: m.linear(torch.sin(m.linear(x))), linear=nn.Linear(4, 4))
    return Case(model, random_calls(2, 4), host_ops=(SIN,))


def shared_inside_cat() -> Case:
    """A parameter that two partitions each read through a list argument."""

    def forward(m: Any, x: Tensor) -> Tensor:
        joined = torch.sin(torch.cat([x, m.w]))
        return torch.cat([m.w, joined]) * 2

    return Case(Model(forward, w=weight(4)), random_calls(4), host_ops=(SIN,))


def shared_with_host() -> Case:
    """A parameter read by a partition and by the host."""
    model = Model(lambda m, x: x * m.w + torch.sin(m.w), w=weight(4))
    return Case(model, random_calls(4), host_ops=(SIN,))


def shared_with_host_cat() -> Case:
    """A parameter read by a partition and by a host op that takes a list."""
    model = Model(lambda m, x: torch.cat([x * m.w, m.w]), w=weight(4))
    return Case(model, random_calls(4), host_ops=("aten.cat.default",))


def host_only() -> Case:
    """A stray tensor that only the host reads."""
    model = Model(lambda m, x: x * torch.sin(m.y), y=torch.randn(4))
    return Case(model, random_calls(4), host_ops=(SIN,))


def constant_returned() -> Case:
    """A stray tensor returned as it is and read by nothing else."""
    return Case(Model(lambda m, x: (x * 2, m.y), y=torch.randn(4)), random_calls(4))


def constant_returned_and_used() -> Case:
    """A stray tensor returned as it is and read by a partition."""
    return Case(Model(lambda m, x: (x * m.y, m.y), y=torch.randn(4)), random_calls(4))


def unused_parameter() -> Case:
    """A layer that forward never calls."""
    model = Model(lambda m, x: x * m.w, spare=nn.Linear(4, 4), w=weight(4))
    return Case(model, random_calls(4))


def unused_buffer() -> Case:
    """A buffer that forward never reads."""
    model = Model(lambda m, x: x * m.w, spare=nn.Buffer(torch.randn(4)), w=weight(4))
    return Case(model, random_calls(4))


def unused_constant() -> Case:
    """A stray tensor whose only reader is dead code."""

    def forward(m: Any, x: Tensor) -> Tensor:
        _ = x + m.spare
        return x * m.w

    model = Model(forward, spare=torch.randn(4), w=weight(4))
    return Case(model, random_calls(4))


def bias_read_directly() -> Case:
    """A layer's bias read directly, beside the call of the layer."""

    def forward(m: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        bias = m.linear.bias
        return m.linear(x), bias

    return Case(Model(forward, linear=nn.Linear(4, 4)), random_calls(2, 4))


def bias_read_after_cut() -> Case:
    """A layer's bias read again in a later partition."""

    def forward(m: Any, x: Tensor) -> Tensor:
        bias = m.linear.bias
        return torch.sin(m.linear(x)) * bias

    return Case(Model(forward, linear=nn.Linear(4, 4)), random_calls(2, 4), host_ops=(SIN,))


def every_kind_of_constant() -> Case:
    """A parameter, both kinds of buffer and a plain tensor, all read on each side of a cut."""

    def mix(m: Any, x: Tensor) -> Tensor:
        return (x * m.gain + m.saved) * m.unsaved - m.plain

    model = Model(lambda m, x: mix(m, mix(m, x).sin()), gain=weight(4))
    model.saved = nn.Buffer(torch.randn(4))
    model.unsaved = nn.Buffer(torch.randn(4), persistent=False)
    model.plain = torch.randn(4)
    return Case(model, random_calls(2, 4, count=2), (SIN,))


def parameter_through_idle_dropout() -> Case:
    """A parameter reaches a second partition through a dropout that does nothing."""

    def forward(m: Any, x: Tensor) -> Tensor:
        alias = m.drop(m.position)
        return (x + m.position + alias).sin() * alias

    model = Model(forward, position=nn.Parameter(torch.randn(2, 4)), drop=nn.Dropout(0.25))
    return Case(model, random_calls(2, 4, count=2), (SIN,))


def recurrent_weight_in_many_partitions() -> Case:
    """An unrolled loop reuses one layer, with a host operator between the steps."""

    def forward(m: Any, x: Tensor) -> Tensor:
        for _ in range(4):
            x = m.step(x).sin()
        return x

    return Case(Model(forward, step=nn.Linear(32, 32)), random_calls(2, 32, count=2), (SIN,))


def sliced_table_behind_three_calls() -> Case:
    """A slice of one table feeds two lookups and the projection, each in its own partition."""

    def forward(m: Any, source: Tensor, target: Tensor) -> Tensor:
        memory = F.embedding(source, m.table[:, :8]).sin()
        hidden = (memory + F.embedding(target, m.table[:, :8])).sin()
        return F.linear(hidden, m.table[:, :8])

    model = Model(forward, table=nn.Parameter(torch.randn(64, 16)))
    calls = [(torch.randint(64, (1, 3)), torch.randint(64, (1, 3))) for _ in range(2)]
    return Case(model, calls, (SIN,))
