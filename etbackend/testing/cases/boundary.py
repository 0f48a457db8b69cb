"""What crosses the edge of a partition."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from etbackend.testing.case import SIN, Case, case, random_calls, shaped_calls


@case
def multi_output_in_partition() -> Case:
    """A split inside a partition, with one half going to the host."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(4)

        def forward(self, x: Tensor) -> Tensor:
            left, right = torch.split(x * self.y, 2)
            return torch.sin(left) + right

    return Case(Model(), random_calls(4), host_ops=(SIN,))


@case
def multi_output_on_host() -> Case:
    """A host op with two outputs that both feed a partition."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(4)

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            values, indices = torch.topk(x * self.y, 2)
            return values * 2, indices + 1

    return Case(Model(), random_calls(4), host_ops=("aten.topk.default",))


@case
def diamond() -> Case:
    """A diamond with a host op on one side, which must not become one partition."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(4)

        def forward(self, x: Tensor) -> Tensor:
            top = x * self.y
            return torch.sin(top) + (top - self.y)

    return Case(Model(), random_calls(4), host_ops=(SIN,))


@case
def input_returned() -> Case:
    """An input returned as it is, beside a delegated result."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(4)

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            return x, x * self.y

    return Case(Model(), random_calls(4))


@case
def output_twice() -> Case:
    """One delegated value returned twice."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(4)

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            result = x * self.y
            return result, result

    return Case(Model(), random_calls(4))


@case
def constant_only_partition() -> Case:
    """A partition that reads constants and no input."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.w = nn.Parameter(torch.randn(4))
            self.y = torch.randn(4)

        def forward(self, x: Tensor) -> Tensor:
            return x + torch.sin(self.w * self.y)

    return Case(Model(), random_calls(4), host_ops=(SIN,))


@case
def no_inputs() -> Case:
    """A model that takes no input at all."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.w = nn.Parameter(torch.randn(4))
            self.y = torch.randn(4)

        def forward(self) -> Tensor:
            return self.w * self.y

    return Case(Model(), [()], may_stay_on_host=True)


@case
def python_scalar_input() -> Case:
    """A Python float passed as an input."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(4)

        def forward(self, x: Tensor, gain: float) -> Tensor:
            return x * self.y * gain

    return Case(Model(), [(torch.randn(4), 2.5)])


@case
def dynamic_batch() -> Case:
    """A dynamic batch dimension across a cut."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.linear = nn.Linear(4, 4)
            self.y = torch.randn(4)

        def forward(self, x: Tensor) -> Tensor:
            return torch.sin(self.linear(x)) * self.y

    calls = [(torch.randn(rows, 4),) for rows in (3, 2, 6)]
    shapes = {"x": {0: torch.export.Dim("batch", min=2, max=6)}}
    return Case(Model(), calls, host_ops=(SIN,), dynamic_shapes=shapes)


@case
def symint_crosses_cut() -> Case:
    """A dynamic size needed on both sides of a cut."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(4)

        def forward(self, x: Tensor) -> Tensor:
            rows = x.shape[0]
            flat = (x * self.y).reshape(rows * 4)
            return torch.sin(flat).reshape(rows, 4) + self.y

    calls = [(torch.randn(rows, 4),) for rows in (3, 2, 6)]
    shapes = {"x": {0: torch.export.Dim("batch", min=2, max=6)}}
    return Case(Model(), calls, host_ops=(SIN,), dynamic_shapes=shapes)


@case
def item_crosses_cut() -> Case:
    """A data-dependent integer that selects a row of a stray table."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.table = torch.randn(3, 4)

        def forward(self, x: Tensor, position: Tensor) -> Tensor:
            row: Any = position.item()
            torch._check(row >= 0)
            torch._check(row < 3)
            return torch.sin(x * 2) + self.table.narrow(0, row, 1)

    calls = [(torch.randn(1, 4), torch.tensor([row])) for row in (1, 0, 2)]
    return Case(Model(), calls, host_ops=(SIN,))


@case
def partition_that_computes_nothing() -> Case:
    """Only a copy and a same-shape view lie between two host operators."""

    class Model(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return x.sin().clone().view(2, 4).sin()

    return Case(Model(), shaped_calls((2, 4)), (SIN,), may_stay_on_host=True)


@case
def inputs_used_in_reverse_order() -> Case:
    """Inputs of one shape are first touched in the opposite order to the signature."""

    class Model(nn.Module):
        def forward(self, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
            return (c.relu() - b) * a.sigmoid()

    return Case(Model(), shaped_calls((4,), (4,), (4,)))


@case
def operator_with_omitted_arguments() -> Case:
    """A pooling call leaves its stride to the default, so the node has fewer arguments."""

    class Model(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return F.max_pool2d(x.abs(), 3)

    return Case(Model(), shaped_calls((1, 2, 6, 6)))
