"""Tensors that change from call to call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from etbackend.testing.case import COS, SIN, Case, Model, random_calls


def _with_a_total(forward: Callable[..., Tensor], *host_ops: str) -> Case:
    model = Model(forward, total=nn.Buffer(torch.zeros(4)))
    return Case(model, random_calls(4, count=3), host_ops)


def counter() -> Case:
    """A counter that starts at zero and is read after its update."""
    model = Model(lambda m, x: x * m.steps.add_(1), steps=nn.Buffer(torch.zeros(1)))
    return Case(model, random_calls(4, count=3))


def counter_nonzero_start() -> Case:
    """A counter whose initial value matters."""
    model = Model(lambda m, x: x * m.steps.add_(1), steps=nn.Buffer(torch.tensor([10.0])))
    return Case(model, random_calls(4, count=3))


def state_returned() -> Case:
    """A buffer whose new value is also the model's output."""
    return _with_a_total(lambda m, x: m.total.add_(x))


def state_non_persistent() -> Case:
    """A mutated buffer that is left out of the state dict."""
    total = nn.Buffer(torch.zeros(4), persistent=False)
    return Case(Model(lambda m, x: m.total.add_(x) * 2, total=total), random_calls(4, count=3))


def kv_cache_index_put() -> Case:
    """A cache whose rows are written at a position given as input."""

    def forward(m: Any, x: Tensor, position: Tensor) -> Tensor:
        m.cache[position] = x
        return x @ m.cache.t()

    model = Model(forward, cache=nn.Buffer(torch.zeros(3, 4)))
    calls = [(torch.randn(1, 4), torch.tensor([step])) for step in range(3)]
    return Case(model, calls)


def kv_cache_copy() -> Case:
    """A rolling cache rewritten whole with copy_."""

    def forward(m: Any, x: Tensor) -> Tensor:
        m.cache.copy_(torch.cat([m.cache[1:], x]))
        return x @ m.cache.t()

    return Case(Model(forward, cache=nn.Buffer(torch.zeros(3, 4))), random_calls(1, 4, count=3))


def running_mean() -> Case:
    """A running mean updated by two in-place ops."""

    def forward(m: Any, x: Tensor) -> Tensor:
        m.mean.mul_(0.9).add_(x * 0.1)
        return x - m.mean

    return Case(Model(forward, mean=nn.Buffer(torch.zeros(4))), random_calls(4, count=3))


def state_read_then_written_later() -> Case:
    """A buffer read in one partition and overwritten in a later one."""

    def forward(m: Any, x: Tensor) -> Tensor:
        hidden = torch.sin(x + m.total)
        m.total.copy_(hidden * 2)
        return hidden + 1

    return _with_a_total(forward, SIN)


def state_read_by_two_partitions() -> Case:
    """A buffer read in one partition, then read and updated in a later one."""

    def forward(m: Any, x: Tensor) -> Tensor:
        hidden = torch.sin(x + m.total)
        m.total.add_(hidden)
        return hidden * 2

    return _with_a_total(forward, SIN)


def state_new_value_read_by_host() -> Case:
    """A buffer updated in a partition whose new value the host reads."""
    return _with_a_total(lambda m, x: torch.sin(m.total.add_(x)), SIN)


def state_read_by_host() -> Case:
    """A buffer read by the host and updated in a partition."""

    def forward(m: Any, x: Tensor) -> Tensor:
        seen = torch.cos(m.total)
        m.total.add_(x)
        return seen * x

    return _with_a_total(forward, COS)


def state_written_by_host() -> Case:
    """A buffer read in a partition whose next value the host computes."""

    def forward(m: Any, x: Tensor) -> Tensor:
        hidden = x + m.total
        m.total.copy_(torch.sin(hidden))
        return hidden * 2

    return _with_a_total(forward, SIN)


def state_never_read() -> Case:
    """A buffer overwritten without ever being read."""

    def forward(m: Any, x: Tensor) -> Tensor:
        m.last.copy_(x * 2)
        return x + 1

    return Case(Model(forward, last=nn.Buffer(torch.zeros(4))), random_calls(4, count=3))


def state_two_buffers() -> Case:
    """Two buffers, one of which takes the other's old value."""

    def forward(m: Any, x: Tensor) -> Tensor:
        result = x + m.recent * 2 + m.older * 3
        m.older.copy_(m.recent)
        m.recent.copy_(x * 2)
        return result

    model = Model(forward, recent=nn.Buffer(torch.zeros(4)), older=nn.Buffer(torch.zeros(4)))
    return Case(model, random_calls(4, count=3), needs_lower=True)


def stray_mutated() -> Case:
    """A plain tensor attribute updated in place."""
    model = Model(lambda m, x: m.total.add_(x) * 2, total=torch.zeros(4))
    return Case(model, random_calls(4, count=3), needs_lower=True)


def stray_reassigned() -> Case:
    """A plain tensor attribute rebound on every call."""

    def forward(m: Any, x: Tensor) -> Tensor:
        m.total = m.total + x
        return m.total * 2

    return Case(Model(forward, total=torch.zeros(4)), random_calls(4, count=3), needs_lower=True)


def input_mutated() -> Case:
    """A user input updated in place."""
    return Case(Model(lambda m, x: x.add_(m.y) * 2, y=torch.randn(4)), random_calls(4, count=3))


def state_updates_between_outputs() -> Case:
    """Two buffer updates are computed between the results that the caller receives."""

    def forward(m: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        before = x - m.total
        m.energy.add_(x * x)
        m.total.add_(x.sum(0))
        return before, m.energy * m.total

    model = Model(forward, total=nn.Buffer(torch.zeros(4)), energy=nn.Buffer(torch.zeros(2, 4)))
    return Case(model, random_calls(2, 4, count=3))
