"""What crosses the edge of a partition."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from etbackend.testing.case import SIN, Case, Model, random_calls, weight


def multi_output_in_partition() -> Case:
    """A split inside a partition, with one half going to the host."""

    def forward(m: Any, x: Tensor) -> Tensor:
        left, right = torch.split(x * m.y, 2)
        return torch.sin(left) + right

    return Case(Model(forward, y=torch.randn(4)), random_calls(4), host_ops=(SIN,))


def multi_output_on_host() -> Case:
    """A host op with two outputs that both feed a partition."""

    def forward(m: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = torch.topk(x * m.y, 2)
        return values * 2, indices + 1

    return Case(Model(forward, y=torch.randn(4)), random_calls(4), host_ops=("aten.topk.default",))


def diamond() -> Case:
    """A diamond with a host op on one side, which must not become one partition."""

    def forward(m: Any, x: Tensor) -> Tensor:
        top = x * m.y
        return torch.sin(top) + (top - m.y)

    return Case(Model(forward, y=torch.randn(4)), random_calls(4), host_ops=(SIN,))


def input_returned() -> Case:
    """An input returned as it is, beside a delegated result."""
    return Case(Model(lambda m, x: (x, x * m.y), y=torch.randn(4)), random_calls(4))


def output_twice() -> Case:
    """One delegated value returned twice."""

    def forward(m: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        result = x * m.y
        return result, result

    return Case(Model(forward, y=torch.randn(4)), random_calls(4))


def constant_only_partition() -> Case:
    """A partition that reads constants and no input."""
    model = Model(lambda m, x: x + torch.sin(m.w * m.y), w=weight(4), y=torch.randn(4))
    return Case(model, random_calls(4), host_ops=(SIN,))


def no_inputs() -> Case:
    """A model that takes no input at all."""
    model = Model(lambda m: m.w * m.y, w=weight(4), y=torch.randn(4))
    return Case(model, [()], may_stay_on_host=True)


def python_scalar_input() -> Case:
    """A Python float passed as an input."""
    return Case(Model(lambda m, x, gain: x * m.y * gain, y=torch.randn(4)), [(torch.randn(4), 2.5)])


def _with_a_dynamic_batch(model: Model) -> Case:
    calls = [(torch.randn(rows, 4),) for rows in (3, 2, 6)]
    return Case(model, calls, (SIN,), (({0: torch.export.Dim("batch", min=2, max=6)},),))


def dynamic_batch() -> Case:
    """A dynamic batch dimension across a cut."""
    model = Model(
        lambda m, x: torch.sin(m.linear(x)) * m.y, linear=nn.Linear(4, 4), y=torch.randn(4)
    )
    return _with_a_dynamic_batch(model)


def symint_crosses_cut() -> Case:
    """A dynamic size needed on both sides of a cut."""

    def forward(m: Any, x: Tensor) -> Tensor:
        rows = x.shape[0]
        flat = (x * m.y).reshape(rows * 4)
        return torch.sin(flat).reshape(rows, 4) + m.y

    return _with_a_dynamic_batch(Model(forward, y=torch.randn(4)))


def item_crosses_cut() -> Case:
    """A data-dependent integer that selects a row of a stray table."""

    def forward(m: Any, x: Tensor, position: Tensor) -> Tensor:
        row: Any = position.item()
        torch._check(row >= 0)
        torch._check(row < 3)
        return torch.sin(x * 2) + m.table.narrow(0, row, 1)

    model = Model(forward, table=torch.randn(3, 4))
    calls = [(torch.randn(1, 4), torch.tensor([row])) for row in (1, 0, 2)]
    return Case(model, calls, host_ops=(SIN,))


def partition_that_computes_nothing() -> Case:
    """Only a copy and a same-shape view lie between two host operators."""
    model = Model(lambda m, x: x.sin().clone().view(2, 4).sin())
    return Case(model, random_calls(2, 4, count=2), (SIN,), may_stay_on_host=True)


def inputs_used_in_reverse_order() -> Case:
    """Inputs of one shape are first touched in the opposite order to the signature."""
    model = Model(lambda m, a, b, c: (c.relu() - b) * a.sigmoid())
    return Case(model, [tuple(torch.randn(4) for _ in range(3)) for _ in range(2)])


def operator_with_omitted_arguments() -> Case:
    """A pooling call leaves its stride to the default, so the node has fewer arguments."""
    return Case(Model(lambda m, x: F.max_pool2d(x.abs(), 3)), random_calls(1, 2, 6, 6, count=2))
