"""Tensors with several readers, or with none."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from etbackend.testing.case import COS, SIN, Case, case, random_calls, shaped_calls


@case
def alias_two_names() -> Case:
    """One stray tensor under two attribute names, on both sides of a cut."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.first = torch.randn(4)
            self.second = self.first

        def forward(self, x: Tensor) -> Tensor:
            return torch.sin(x * self.first) + self.second

    return Case(Model(), random_calls(4), host_ops=(SIN,))


@case
def alias_of_parameter() -> Case:
    """A stray tensor that shares its memory with a parameter."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.w = nn.Parameter(torch.randn(4))
            self.frozen = self.w.detach()

        def forward(self, x: Tensor) -> Tensor:
            return x * self.w + self.frozen

    return Case(Model(), random_calls(4))


@case
def tied_one_partition() -> Case:
    """An embedding tied to the output head, in one partition."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embed = nn.Embedding(6, 4)
            self.head = nn.Linear(4, 6, bias=False)
            self.head.weight = self.embed.weight

        def forward(self, tokens: Tensor) -> Tensor:
            return self.head(self.embed(tokens))

    return Case(Model(), [(torch.tensor([1, 5, 2]),)])


@case
def tied_two_partitions() -> Case:
    """An embedding tied to the output head, with a cut between them."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embed = nn.Embedding(6, 4)
            self.head = nn.Linear(4, 6, bias=False)
            self.head.weight = self.embed.weight

        def forward(self, tokens: Tensor) -> Tensor:
            return self.head(torch.sin(self.embed(tokens)))

    return Case(Model(), [(torch.tensor([1, 5, 2]),)], host_ops=(SIN,))


@case
def shared_two_partitions() -> Case:
    """A parameter read by two partitions."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.w = nn.Parameter(torch.randn(4))

        def forward(self, x: Tensor) -> Tensor:
            return torch.sin(x * self.w) + self.w

    return Case(Model(), random_calls(4), host_ops=(SIN,))


@case
def shared_three_partitions() -> Case:
    """A stray tensor read by three partitions."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(4)

        def forward(self, x: Tensor) -> Tensor:
            return torch.cos(torch.sin(x * self.y) + self.y) - self.y

    return Case(Model(), random_calls(4), host_ops=(SIN, COS))


@case
def shared_many_readers() -> Case:
    """A parameter read three times in one partition and once in another."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.w = nn.Parameter(torch.randn(4))

        def forward(self, x: Tensor) -> Tensor:
            return torch.sin((x * self.w + self.w) * self.w) - self.w

    return Case(Model(), random_calls(4), host_ops=(SIN,))


@case
def shared_layer() -> Case:
    """One linear layer applied on both sides of a cut."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def forward(self, x: Tensor) -> Tensor:
            return self.linear(torch.sin(self.linear(x)))

    return Case(Model(), random_calls(2, 4), host_ops=(SIN,))


@case
def shared_inside_cat() -> Case:
    """A parameter that two partitions each read through a list argument."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.w = nn.Parameter(torch.randn(4))

        def forward(self, x: Tensor) -> Tensor:
            joined = torch.sin(torch.cat([x, self.w]))
            return torch.cat([self.w, joined]) * 2

    return Case(Model(), random_calls(4), host_ops=(SIN,))


@case
def shared_with_host() -> Case:
    """A parameter read by a partition and by the host."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.w = nn.Parameter(torch.randn(4))

        def forward(self, x: Tensor) -> Tensor:
            return x * self.w + torch.sin(self.w)

    return Case(Model(), random_calls(4), host_ops=(SIN,))


@case
def shared_with_host_cat() -> Case:
    """A parameter read by a partition and by a host op that takes a list."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.w = nn.Parameter(torch.randn(4))

        def forward(self, x: Tensor) -> Tensor:
            return torch.cat([x * self.w, self.w])

    return Case(Model(), random_calls(4), host_ops=("aten.cat.default",))


@case
def host_only() -> Case:
    """A stray tensor that only the host reads."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(4)

        def forward(self, x: Tensor) -> Tensor:
            return x * torch.sin(self.y)

    return Case(Model(), random_calls(4), host_ops=(SIN,))


@case
def constant_returned() -> Case:
    """A stray tensor returned as it is and read by nothing else."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(4)

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            return x * 2, self.y

    return Case(Model(), random_calls(4))


@case
def constant_returned_and_used() -> Case:
    """A stray tensor returned as it is and read by a partition."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(4)

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            return x * self.y, self.y

    return Case(Model(), random_calls(4))


@case
def unused_parameter() -> Case:
    """A layer that forward never calls."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.spare = nn.Linear(4, 4)
            self.w = nn.Parameter(torch.randn(4))

        def forward(self, x: Tensor) -> Tensor:
            return x * self.w

    return Case(Model(), random_calls(4))


@case
def unused_buffer() -> Case:
    """A buffer that forward never reads."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("spare", torch.randn(4))
            self.w = nn.Parameter(torch.randn(4))

        def forward(self, x: Tensor) -> Tensor:
            return x * self.w

    return Case(Model(), random_calls(4))


@case
def unused_constant() -> Case:
    """A stray tensor whose only reader is dead code."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.spare = torch.randn(4)
            self.w = nn.Parameter(torch.randn(4))

        def forward(self, x: Tensor) -> Tensor:
            _ = x + self.spare
            return x * self.w

    return Case(Model(), random_calls(4))


@case
def bias_read_directly() -> Case:
    """A layer's bias read directly, beside the call of the layer."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            bias = self.linear.bias
            return self.linear(x), bias

    return Case(Model(), random_calls(2, 4))


@case
def bias_read_after_cut() -> Case:
    """A layer's bias read again in a later partition."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def forward(self, x: Tensor) -> Tensor:
            bias = self.linear.bias
            return torch.sin(self.linear(x)) * bias

    return Case(Model(), random_calls(2, 4), host_ops=(SIN,))


@case
def every_kind_of_constant() -> Case:
    """A parameter, both kinds of buffer and a plain tensor, all read on each side of a cut."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.gain = nn.Parameter(torch.randn(4))
            self.saved = nn.Buffer(torch.randn(4))
            self.unsaved = nn.Buffer(torch.randn(4), persistent=False)
            self.plain = torch.randn(4)

        def mix(self, x: Tensor) -> Tensor:
            return (x * self.gain + self.saved) * self.unsaved - self.plain

        def forward(self, x: Tensor) -> Tensor:
            return self.mix(self.mix(x).sin())

    return Case(Model(), shaped_calls((2, 4)), (SIN,))


@case
def parameter_through_idle_dropout() -> Case:
    """A parameter reaches a second partition through a dropout that does nothing."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.position = nn.Parameter(torch.randn(2, 4))
            self.drop = nn.Dropout(0.25)

        def forward(self, x: Tensor) -> Tensor:
            alias = self.drop(self.position)
            return (x + self.position + alias).sin() * alias

    return Case(Model(), shaped_calls((2, 4)), (SIN,))


@case
def recurrent_weight_in_many_partitions() -> Case:
    """An unrolled loop reuses one layer, with a host operator between the steps."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.step = nn.Linear(32, 32)

        def forward(self, x: Tensor) -> Tensor:
            for _ in range(4):
                x = self.step(x).sin()
            return x

    return Case(Model(), shaped_calls((2, 32)), (SIN,))


@case
def sliced_table_behind_three_calls() -> Case:
    """A slice of one table feeds two lookups and the projection, each in its own partition."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.table = nn.Parameter(torch.randn(64, 16))

        def forward(self, source: Tensor, target: Tensor) -> Tensor:
            memory = F.embedding(source, self.table[:, :8]).sin()
            hidden = (memory + F.embedding(target, self.table[:, :8])).sin()
            return F.linear(hidden, self.table[:, :8])

    calls = [(torch.randint(64, (1, 3)), torch.randint(64, (1, 3))) for _ in range(2)]
    return Case(Model(), calls, (SIN,))
