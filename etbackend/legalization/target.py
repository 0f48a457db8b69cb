"""All that legalization knows of a partitioner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, meta, programs
from etbackend.backend.graph import Node
from etbackend.backend.layout import Layout
from etbackend.backend.schemes import Scheme
from etbackend.backend.units import Assume
from etbackend.backend.views import Views
from etbackend.rewrites.rule import Rule

Refusals = Mapping[fx.Node, meta.Refusal]
Partitions = Sequence[Sequence[fx.Node]]


@dataclass(frozen=True)
class Target:
    name: str
    is_on: bool
    declares: Callable[[str], bool]
    check: Callable[[fx.Graph, Views, Assume], Mapping[fx.Node, Node | meta.Refusal]]
    plan: Callable[[ExportedProgram], tuple[Partitions, Refusals]]
    whole: frozenset[str]
    """The operators that it takes undecomposed."""
    rules: Sequence[Rule]
    """Its author's own."""
    lossy: frozenset[Rule]
    """The built-in ones that its author has allowed."""
    keeps_transposes: bool
    """Whether it looks for the transpose in front of a product, as ExecuTorch's backends do."""
    units: Callable[[ExportedProgram, Assume], tuple[Sequence[Node], Refusals]]
    """Plans as `partition` would, and gives the units of all the partitions."""
    takes_integers: Callable[[str], bool]
    schemes: tuple[Scheme, ...]
    has_floats: bool
    layout: Layout | None
    fused: frozenset[str]
    """The operators that come second in one of its patterns."""

    @property
    def has_integers(self) -> bool:
        return bool(self.schemes)

    @property
    def wants_whole_linear(self) -> bool:
        """Whether it takes `linear` in integers, and not the product that is made of it."""
        is_taken = self.takes_integers("aten.linear.default")
        is_whole = "aten.linear.default" in self.whole
        return is_taken and is_whole and not self.takes_integers("aten.mm.default")

    @property
    def edits_graphs(self) -> bool:
        return self.is_on or self.has_integers or self.layout is not None

    def refusals(self, program: ExportedProgram) -> dict[fx.Node, meta.Refusal]:
        views = Views(programs.stored(program))
        bodies = graphs.bodies(program.graph_module)
        verdicts = (self.check(body.graph, views, Assume.EITHER) for body in bodies)
        return {n: v for each in verdicts for n, v in each.items() if isinstance(v, meta.Refusal)}

    # It travels in a graph's metadata, for `explain`. It is shared by copies, and never saved.
    def __deepcopy__(self, memo: object) -> "Target":
        return self

    def __reduce__(self) -> Any:
        return bool, ()


def target_of(partitioner: object) -> Target | None:
    """Return the target of an `AutoTagPartitioner`, also of one inside a wrapper."""
    return getattr(getattr(partitioner, "inner", partitioner), "_legalization_target", None)


def is_open(refusal: meta.Refusal | None) -> bool:
    """Whether a rewrite may answer it. Nothing gets round `exclude`."""
    kinds = meta.Kind.UNDECLARED, meta.Kind.AUTHOR, meta.Kind.FORM
    return refusal is not None and refusal.kind in kinds
