"""What a conformance case is, and the helpers that the cases share."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

SIN = "aten.sin.default"
COS = "aten.cos.default"


class Model(torch.nn.Module):
    """`Model(lambda m, x: x * m.w, w=...)`: a forward, and the attributes that it reads."""

    def __init__(self, function: Callable[..., Any], **attributes: Any) -> None:
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)
        self.eval()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def forward(self, *inputs: Any) -> Any:
        return self.function(self, *inputs)


@dataclass(frozen=True)
class Case:
    """A model, the calls to make on it in order, and the operators the backend must refuse."""

    model: torch.nn.Module
    calls: list[tuple[Any, ...]]  # The first call is the export example.
    host_ops: tuple[str, ...] = ()  # These stay on the host, and so cut the graph.
    dynamic_shapes: Any = None
    needs_lower: bool = False  # The remedy comes before export, so only lower() has it.
    may_refuse: bool = False  # ExecuTorch cannot run it: an EtBackendError is a right answer.
    may_stay_on_host: bool = False  # Nothing in it is worth a delegate.
    labels: tuple[str, ...] = ()  # What to call each output in a message.
    # For a model of independent submodules: the same case, without those that have these names.
    without: Callable[[Collection[str]], "Case"] | None = None
    in_integers: Callable[[], "Case"] | None = None  # What of it an integer backend is given.
    # For a case of one scheme: returns the model quantized for a partitioner, in that scheme.
    quantize: Callable[[Any], ExportedProgram] | None = None
    # Takes its lowered program. Returns it with smaller calls for those that the chip did not get.
    cut_down: Callable[[ExportedProgram], "Case | None"] = lambda _: None


Builder = Callable[[], Case]
"""Builds the same fresh case on every call, with its model in eval mode."""


def build_seeded(build: Builder) -> Case:
    with seeded():
        case = build()
    case.model.eval()
    return case


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def weight(*shape: int) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.randn(shape))


def random_calls(*shape: int, count: int = 1) -> list[tuple[Tensor, ...]]:
    """Return `count` calls that each pass one random tensor."""
    return [(torch.randn(shape),) for _ in range(count)]


def signed_calls(*shape: int) -> list[tuple[Tensor, ...]]:
    """Return a positive and a negative call, to take both sides of a branch."""
    return [(torch.rand(shape) + 0.5,), (-torch.rand(shape) - 0.5,)]
