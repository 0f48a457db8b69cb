"""`Target`: all that legalization knows of whoever it works for."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import costs, graphs, programs
from etbackend._ir.meta import Refusal, Refusals
from etbackend.backend.graph import Node
from etbackend.backend.rules import Rules
from etbackend.backend.views import Views
from etbackend.forms.form import Form
from etbackend.forms.integers import IntegerForm
from etbackend.rewrites.rule import Rule


@dataclass(frozen=True)
class Rewriting:
    """How a target wants its operators rewritten. The defaults suit one of ExecuTorch's own."""

    is_enabled: bool = True
    rules: Sequence[Rule] = ()
    """Its author's own."""
    lossy: frozenset[Rule] = frozenset()
    """The built-in ones that its author has allowed."""
    whole: frozenset[str] = frozenset()
    """The operators that it takes undecomposed."""
    fused: frozenset[str] = frozenset()
    """The operators that come second in one of its patterns."""
    keeps_transposes: bool = True
    """Whether it counts on finding a weight's transpose in front of a product."""
    is_weighed: bool = False
    """Whether the host would do as well as the target, so that each edit has to save time."""


class Outline(NamedTuple):
    """What a target would make of a program."""

    partitions: Sequence[Sequence[fx.Node]]
    """In running order. Pieces that were split only for their size count as one."""
    refusals: Refusals
    units: Sequence[Node] = ()
    """Those of all the partitions, from a target that has forms or patterns."""


class Target(Protocol):
    """A subclass needs only a `name`, `judge` and `plan`."""

    name: str
    rewriting: Rewriting = Rewriting()
    forms: Sequence[Form] = ()

    def judge(
        self, graph: fx.Graph, views: Views, preferred: Form | None = None
    ) -> Mapping[fx.Node, Refusal | Node]:
        """Return a refusal for each operator that it would not take in any of its forms.

        A target with forms gives the others their units, in the `preferred` one where it can. The
        graph may be a rule's, and no part of a program. `views` knows its constants.
        """

    def foresee(self, graphs_with_views: Iterable[tuple[fx.Graph, Views]]) -> None:
        """Hear what `judge` may be asked next, for a target that answers faster all at once."""
        return

    def plan(self, program: ExportedProgram, is_final: bool = False) -> Outline:
        """Partition a program, and change nothing. One that is not final may yet get its forms."""

    def cost(self, node: fx.Node) -> float:
        """Return what an operator costs, where one launch is 1."""
        return costs.price(node)

    def host_cost(self, node: fx.Node) -> float:
        """Return what an operator costs if it is refused. Only a weighed target is asked."""
        return self.cost(node)

    def shares_the_hosts_cores(self) -> bool:
        """Whether a cut may be almost free. Only a weighed target is asked."""
        return False

    def declares(self, op: str) -> bool:
        """Whether it may take some call of this operator."""
        return True

    def refusals(self, program: ExportedProgram) -> dict[fx.Node, Refusal]:
        """Return those of `judge`, for a program with its control flow."""
        views = Views(programs.stored(program))
        verdicts = (self.judge(body.graph, views) for body in graphs.bodies(program.graph_module))
        return {n: v for each in verdicts for n, v in each.items() if isinstance(v, Refusal)}


class KeptTarget(Target):
    """One that `explain` finds in a graph's metadata. Copies share it, and it is never saved."""

    def has_made(self, delegate: Any) -> bool:
        raise NotImplementedError

    def with_rewriting(self) -> Target:
        raise NotImplementedError

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> Any:
        return bool, ()


def target_of(partitioner: Any) -> Target | None:
    """Graphs are edited for a partitioner that has a method `as_target`, which may give None."""
    return partitioner.as_target() if hasattr(partitioner, "as_target") else None


def integer_rules(target: Target | None) -> Rules | None:
    """Return a target's declarations, if it has schemes that a model can be quantized to."""
    forms = (form for form in (target.forms if target else ()) if isinstance(form, IntegerForm))
    return next((form.declared for form in forms if form.declared.schemes), None)


def edits_graphs(target: Target | None) -> bool:
    """Whether a program has to be edited for it, which `partition` may not do."""
    return bool(target and (target.rewriting.is_enabled or any(f.edits for f in target.forms)))
