"""Constants inside control flow."""

from typing import Any

import torch
from torch import Tensor, nn

from etbackend.testing.case import SIN, Case, Model, random_calls, signed_calls, weight


def _by_sign(x: Tensor, positive: Any, negative: Any) -> Tensor:
    return torch.cond(x.sum() > 0, lambda v: positive(v), lambda v: negative(v), (x,))


def cond_constant_one_branch() -> Case:
    """A stray tensor read in one branch of a cond."""
    model = Model(lambda m, x: _by_sign(x, lambda v: v * m.y, lambda v: v - 1), y=torch.randn(4))
    return Case(model, signed_calls(4))


def cond_constant_both_branches() -> Case:
    """A parameter read in both branches of a cond."""
    model = Model(lambda m, x: _by_sign(x, lambda v: v * m.w, lambda v: v + m.w), w=weight(4))
    return Case(model, signed_calls(4))


def cond_cut_in_branch() -> Case:
    """A branch that a host op cuts into two partitions sharing a parameter."""

    def forward(m: Any, x: Tensor) -> Tensor:
        def positive(v: Tensor) -> Tensor:
            return torch.sin(v * m.w) + m.w

        return _by_sign(x, positive, torch.neg)

    return Case(Model(forward, w=weight(4)), signed_calls(4), host_ops=(SIN,))


def cond_nested() -> Case:
    """A cond inside a cond, with a tensor read at each depth."""

    def forward(m: Any, x: Tensor) -> Tensor:
        def positive(v: Tensor) -> Tensor:
            inner = torch.cond(v.sum() > 10, lambda u: u * m.y, torch.neg, (v,))
            return inner + m.w

        return _by_sign(x, positive, torch.neg)

    model = Model(forward, w=weight(4), y=torch.randn(4))
    return Case(model, [*signed_calls(4), (torch.full((4,), 5.0),)])


def map_rows() -> Case:
    """A parameter read in the body of a map."""
    from torch._higher_order_ops.map import map as map_op

    def forward(m: Any, x: Tensor) -> Tensor:
        return map_op(lambda row: row * m.w, x) + 1  # type: ignore[arg-type, misc]

    return Case(Model(forward, w=weight(4)), random_calls(3, 4))


def scan_rows() -> Case:
    """A parameter read in the body of a scan."""
    from torch._higher_order_ops.scan import scan

    def forward(m: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        def step(carry: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
            carry = carry * m.w + row
            return carry, carry * 2

        return scan(step, torch.zeros(4), x)

    return Case(Model(forward, w=weight(4)), random_calls(3, 4))


def while_loop() -> Case:
    """A parameter read in the body of a while loop."""

    def forward(m: Any, x: Tensor) -> Tensor:
        def step(i: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            return i + 1, v * m.w

        start = torch.zeros((), dtype=torch.int64)
        return torch.while_loop(lambda i, _: i < 3, step, (start, x))[1]

    return Case(Model(forward, w=weight(4)), random_calls(4), may_refuse=True)


def weights_inside_branches() -> Case:
    """Each branch of a conditional uses a layer of its own."""
    model = Model(
        lambda m, x: _by_sign(x, m.high, m.low), high=nn.Linear(4, 4), low=nn.Linear(4, 4)
    )
    return Case(model, [(torch.rand(2, 4),), (-torch.rand(2, 4),)])
