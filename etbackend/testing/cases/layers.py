"""Standard layers that keep their tensors in unusual ways."""

from typing import Any

import torch
from torch import Tensor, nn

from etbackend.testing.case import Case, Model, random_calls


def weight_norm() -> Case:
    """A weight recomputed from two parameters on every call."""
    linear = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))
    return Case(Model(lambda m, x: m.linear(x), linear=linear), random_calls(2, 4))


def lstm() -> Case:
    """An LSTM, which also keeps its weights in a plain list."""
    return Case(Model(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(4, 3)), random_calls(2, 1, 4))


def batch_norm() -> Case:
    """Batch norm in eval mode, whose batch counter is never read."""
    model = Model(lambda m, x: m.norm(m.conv(x)), conv=nn.Conv2d(2, 4, 1), norm=nn.BatchNorm2d(4))
    model.norm.get_buffer("running_mean").normal_()
    model.norm.get_buffer("running_var").uniform_(0.5, 2.0)
    return Case(model, random_calls(1, 2, 2, 2))


def multihead_attention() -> Case:
    """Self-attention with a stray causal mask and softmax on the host."""
    model = Model(
        lambda m, x: m.attention(x, x, x, attn_mask=m.mask)[0],
        attention=nn.MultiheadAttention(4, 2),
        mask=torch.ones(3, 3, dtype=torch.bool).triu(1),
    )
    return Case(model, random_calls(3, 1, 4), host_ops=("aten._softmax.default",))


def fusable_layer_also_read_directly() -> Case:
    """A convolution precedes a batch norm, and is also called alone and has its bias read."""

    def forward(m: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return m.norm(m.conv(x)), m.conv(x), m.get_parameter("conv.bias").exp()

    model = Model(forward, conv=nn.Conv2d(2, 2, 1), norm=nn.BatchNorm2d(2))
    model.norm.train()(torch.randn(8, 2, 3, 3) * 4 + 9)
    return Case(model, random_calls(1, 2, 3, 3, count=2))
