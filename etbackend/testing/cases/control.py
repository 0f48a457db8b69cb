"""Constants inside control flow."""

import torch
from torch import Tensor, nn

from etbackend.testing.case import SIN, Case, case, random_calls, signed_calls


@case
def cond_constant_one_branch() -> Case:
    """A stray tensor read in one branch of a cond."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(4)

        def forward(self, x: Tensor) -> Tensor:
            return torch.cond(x.sum() > 0, lambda v: v * self.y, lambda v: v - 1, (x,))

    return Case(Model(), signed_calls(4))


@case
def cond_constant_both_branches() -> Case:
    """A parameter read in both branches of a cond."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.w = nn.Parameter(torch.randn(4))

        def forward(self, x: Tensor) -> Tensor:
            return torch.cond(x.sum() > 0, lambda v: v * self.w, lambda v: v + self.w, (x,))

    return Case(Model(), signed_calls(4))


@case
def cond_cut_in_branch() -> Case:
    """A branch that a host op cuts into two partitions sharing a parameter."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.w = nn.Parameter(torch.randn(4))

        def forward(self, x: Tensor) -> Tensor:
            def positive(v: Tensor) -> Tensor:
                return torch.sin(v * self.w) + self.w

            return torch.cond(x.sum() > 0, positive, torch.neg, (x,))

    return Case(Model(), signed_calls(4), host_ops=(SIN,))


@case
def cond_nested() -> Case:
    """A cond inside a cond, with a tensor read at each depth."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.w = nn.Parameter(torch.randn(4))
            self.y = torch.randn(4)

        def forward(self, x: Tensor) -> Tensor:
            def positive(v: Tensor) -> Tensor:
                inner = torch.cond(v.sum() > 10, lambda u: u * self.y, torch.neg, (v,))
                return inner + self.w

            return torch.cond(x.sum() > 0, positive, torch.neg, (x,))

    return Case(Model(), [*signed_calls(4), (torch.full((4,), 5.0),)])


@case
def map_rows() -> Case:
    """A parameter read in the body of a map."""
    from torch._higher_order_ops.map import map as map_op

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.w = nn.Parameter(torch.randn(4))

        def forward(self, x: Tensor) -> Tensor:
            return map_op(lambda row: row * self.w, x) + 1  # type: ignore[arg-type, misc]

    return Case(Model(), random_calls(3, 4))


@case
def scan_rows() -> Case:
    """A parameter read in the body of a scan."""
    from torch._higher_order_ops.scan import scan

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.w = nn.Parameter(torch.randn(4))

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            def step(carry: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
                carry = carry * self.w + row
                return carry, carry * 2

            return scan(step, torch.zeros(4), x)

    return Case(Model(), random_calls(3, 4))


@case
def while_loop() -> Case:
    """A parameter read in the body of a while loop."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.w = nn.Parameter(torch.randn(4))

        def forward(self, x: Tensor) -> Tensor:
            def step(i: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
                return i + 1, v * self.w

            start = torch.zeros((), dtype=torch.int64)
            return torch.while_loop(lambda i, _: i < 3, step, (start, x))[1]

    return Case(Model(), random_calls(4), may_refuse=True)


@case
def weights_inside_branches() -> Case:
    """Each branch of a conditional uses a layer of its own."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.high = nn.Linear(4, 4)
            self.low = nn.Linear(4, 4)

        def forward(self, x: Tensor) -> Tensor:
            return torch.cond(x.sum() > 0, lambda v: self.high(v), lambda v: self.low(v), (x,))

    return Case(Model(), [(torch.rand(2, 4),), (-torch.rand(2, 4),)])
