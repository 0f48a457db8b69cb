"""Tensors that change from call to call."""

# torch types an attribute that is set through a call as `Tensor | Module`.
# mypy: disable-error-code="arg-type, index, operator, return-value"

import torch
from torch import Tensor, nn

from etbackend.testing.case import COS, SIN, Case, case, random_calls, shaped_calls


@case
def counter() -> Case:
    """A counter that starts at zero and is read after its update."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("steps", torch.zeros(1))

        def forward(self, x: Tensor) -> Tensor:
            self.steps.add_(1)
            return x * self.steps

    return Case(Model(), random_calls(4, count=3))


@case
def counter_nonzero_start() -> Case:
    """A counter whose initial value matters."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("steps", torch.tensor([10.0]))

        def forward(self, x: Tensor) -> Tensor:
            self.steps.add_(1)
            return x * self.steps

    return Case(Model(), random_calls(4, count=3))


@case
def state_returned() -> Case:
    """A buffer whose new value is also the model's output."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x: Tensor) -> Tensor:
            self.total.add_(x)
            return self.total

    return Case(Model(), random_calls(4, count=3))


@case
def state_non_persistent() -> Case:
    """A mutated buffer that is left out of the state dict."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("total", torch.zeros(4), persistent=False)

        def forward(self, x: Tensor) -> Tensor:
            self.total.add_(x)
            return self.total * 2

    return Case(Model(), random_calls(4, count=3))


@case
def kv_cache_index_put() -> Case:
    """A cache whose rows are written at a position given as input."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("cache", torch.zeros(3, 4))

        def forward(self, x: Tensor, position: Tensor) -> Tensor:
            self.cache[position] = x
            return x @ self.cache.t()

    calls = [(torch.randn(1, 4), torch.tensor([step])) for step in range(3)]
    return Case(Model(), calls)


@case
def kv_cache_copy() -> Case:
    """A rolling cache rewritten whole with copy_."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("cache", torch.zeros(3, 4))

        def forward(self, x: Tensor) -> Tensor:
            self.cache.copy_(torch.cat([self.cache[1:], x]))
            return x @ self.cache.t()

    return Case(Model(), random_calls(1, 4, count=3))


@case
def running_mean() -> Case:
    """A running mean updated by two in-place ops."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("mean", torch.zeros(4))

        def forward(self, x: Tensor) -> Tensor:
            self.mean.mul_(0.9).add_(x * 0.1)
            return x - self.mean

    return Case(Model(), random_calls(4, count=3))


@case
def state_read_then_written_later() -> Case:
    """A buffer read in one partition and overwritten in a later one."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x: Tensor) -> Tensor:
            hidden = torch.sin(x + self.total)
            self.total.copy_(hidden * 2)
            return hidden + 1

    return Case(Model(), random_calls(4, count=3), host_ops=(SIN,))


@case
def state_read_by_two_partitions() -> Case:
    """A buffer read in one partition, then read and updated in a later one."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x: Tensor) -> Tensor:
            hidden = torch.sin(x + self.total)
            self.total.add_(hidden)
            return hidden * 2

    return Case(Model(), random_calls(4, count=3), host_ops=(SIN,))


@case
def state_new_value_read_by_host() -> Case:
    """A buffer updated in a partition whose new value the host reads."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x: Tensor) -> Tensor:
            self.total.add_(x)
            return torch.sin(self.total)

    return Case(Model(), random_calls(4, count=3), host_ops=(SIN,))


@case
def state_read_by_host() -> Case:
    """A buffer read by the host and updated in a partition."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x: Tensor) -> Tensor:
            seen = torch.cos(self.total)
            self.total.add_(x)
            return seen * x

    return Case(Model(), random_calls(4, count=3), host_ops=(COS,))


@case
def state_written_by_host() -> Case:
    """A buffer read in a partition whose next value the host computes."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x: Tensor) -> Tensor:
            hidden = x + self.total
            self.total.copy_(torch.sin(hidden))
            return hidden * 2

    return Case(Model(), random_calls(4, count=3), host_ops=(SIN,))


@case
def state_never_read() -> Case:
    """A buffer overwritten without ever being read."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("last", torch.zeros(4))

        def forward(self, x: Tensor) -> Tensor:
            self.last.copy_(x * 2)
            return x + 1

    return Case(Model(), random_calls(4, count=3))


@case
def state_two_buffers() -> Case:
    """Two buffers, one of which takes the other's old value."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("recent", torch.zeros(4))
            self.register_buffer("older", torch.zeros(4))

        def forward(self, x: Tensor) -> Tensor:
            result = x + self.recent * 2 + self.older * 3
            self.older.copy_(self.recent)
            self.recent.copy_(x * 2)
            return result

    return Case(Model(), random_calls(4, count=3), needs_lower=True)


@case
def stray_mutated() -> Case:
    """A plain tensor attribute updated in place."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.total = torch.zeros(4)

        def forward(self, x: Tensor) -> Tensor:
            self.total.add_(x)
            return self.total * 2

    return Case(Model(), random_calls(4, count=3), needs_lower=True)


@case
def stray_reassigned() -> Case:
    """A plain tensor attribute rebound on every call."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.total = torch.zeros(4)

        def forward(self, x: Tensor) -> Tensor:
            self.total = self.total + x
            return self.total * 2

    return Case(Model(), random_calls(4, count=3), needs_lower=True)


@case
def input_mutated() -> Case:
    """A user input updated in place."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.y = torch.randn(4)

        def forward(self, x: Tensor) -> Tensor:
            x.add_(self.y)
            return x * 2

    return Case(Model(), random_calls(4, count=3))


@case
def state_updates_between_outputs() -> Case:
    """Two buffer updates are computed between the results that the caller receives."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.total = nn.Buffer(torch.zeros(4))
            self.energy = nn.Buffer(torch.zeros(2, 4))

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            before = x - self.total
            self.energy.add_(x * x)
            self.total.add_(x.sum(0))
            return before, self.energy * self.total

    return Case(Model(), shaped_calls((2, 4), count=3))
