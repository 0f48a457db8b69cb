"""`accuracy_of()`: how close a quantized program stays to float, and what that took."""

from dataclasses import dataclass

from torch.export import ExportedProgram

from etbackend._ir import meta
from etbackend.diagnostics import page
from etbackend.errors import EtBackendError
from etbackend.quantization.accuracy.findings import Findings
from etbackend.validation import Lowered, method_of


@dataclass(frozen=True)
class Accuracy(Findings, page.Paged):
    """The result of `accuracy_of`. Print it, save it, or show it in a notebook."""

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def to_html(self) -> str:
        return page.render((), (), self)


def accuracy_of(program: Lowered, method: str = "forward") -> Accuracy:
    """Return what `quantize` measured, for its program before or after that is lowered."""
    if found := recorded(method_of(program, method)):
        return found
    raise EtBackendError(
        "The program has no record of its accuracy. Only etbackend.quantize() makes one, if it has "
        "a goal and finds something to quantize. signal_to_noise() measures any quantized program."
    )


def recorded(program: ExportedProgram) -> Accuracy | None:
    data = meta.on_graph(meta.FINDINGS, program.graph_module)
    return data and Accuracy.from_dict(data)
