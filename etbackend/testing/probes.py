"""One model of many independent calls, since a lowering for each would take ten times as long."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class Probe:
    """A function, and the tensors to call it with."""

    label: str
    function: Callable[..., list[Tensor]]
    tensors: Sequence[Tensor]
    constants: Collection[int] = ()
    """The places of those that are the model's own. The others are inputs."""
    smaller: Callable[[], "Probe | None"] = lambda: None
    """Returns a like one, for a chip that turns out to have no room for this."""

    @property
    def inputs(self) -> list[Tensor]:
        return [x.clone() for n, x in enumerate(self.tensors) if n not in self.constants]


class Probes(nn.Module):
    """Takes the inputs of all the probes, and returns all their results. The nth is `calls.n`."""

    def __init__(self, probes: Sequence[Probe]) -> None:
        super().__init__()
        self.calls = nn.ModuleList(map(_OneProbe, probes))

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        given = iter(inputs)
        return [result for call in self.calls for result in call(given)]


def inputs_of(probes: Sequence[Probe]) -> tuple[Tensor, ...]:
    return tuple(x for probe in probes for x in probe.inputs)


def labels_of(probes: Sequence[Probe]) -> tuple[str, ...]:
    counts = ((probe, len(probe.function(*probe.tensors))) for probe in probes)
    return tuple(f"result {n} of {probe.label}" for probe, count in counts for n in range(count))


class _OneProbe(nn.Module):
    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self.function = probe.function
        self.is_constant = [n in probe.constants for n in range(len(probe.tensors))]
        self.weights = nn.ParameterList(
            nn.Parameter(probe.tensors[n].clone(), False) for n in sorted(probe.constants)
        )

    def forward(self, given: Iterator[Tensor]) -> list[Tensor]:
        weights = iter(self.weights)
        return self.function(*[next(weights if own else given) for own in self.is_constant])
