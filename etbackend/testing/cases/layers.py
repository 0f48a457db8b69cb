"""Standard layers that keep their tensors in unusual ways."""

import torch
from torch import Tensor, nn

from etbackend.testing.case import Case, case, random_calls, shaped_calls


@case
def weight_norm() -> Case:
    """A weight recomputed from two parameters on every call."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.linear = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))

        def forward(self, x: Tensor) -> Tensor:
            return self.linear(x)

    return Case(Model(), random_calls(2, 4))


@case
def lstm() -> Case:
    """An LSTM, which also keeps its weights in a plain list."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.rnn = nn.LSTM(4, 3)

        def forward(self, x: Tensor) -> Tensor:
            return self.rnn(x)[0]

    return Case(Model(), random_calls(2, 1, 4))


@case
def batch_norm() -> Case:
    """Batch norm in eval mode, whose batch counter is never read."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.conv = nn.Conv2d(2, 4, 1)
            self.norm = nn.BatchNorm2d(4)
            self.norm.get_buffer("running_mean").normal_()
            self.norm.get_buffer("running_var").uniform_(0.5, 2.0)

        def forward(self, x: Tensor) -> Tensor:
            return self.norm(self.conv(x))

    return Case(Model(), random_calls(1, 2, 2, 2))


@case
def multihead_attention() -> Case:
    """Self-attention with a stray causal mask and softmax on the host."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.attention = nn.MultiheadAttention(4, 2)
            self.mask = torch.ones(3, 3, dtype=torch.bool).triu(1)

        def forward(self, x: Tensor) -> Tensor:
            return self.attention(x, x, x, attn_mask=self.mask)[0]

    return Case(Model(), random_calls(3, 1, 4), host_ops=("aten._softmax.default",))


@case
def fusable_layer_also_read_directly() -> Case:
    """A convolution precedes a batch norm, and is also called alone and has its bias read."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.conv = nn.Conv2d(2, 2, 1)
            self.norm = nn.BatchNorm2d(2)
            self.norm(torch.randn(8, 2, 3, 3) * 4 + 9)

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return self.norm(self.conv(x)), self.conv(x), self.get_parameter("conv.bias").exp()

    return Case(Model(), shaped_calls((1, 2, 3, 3)))
