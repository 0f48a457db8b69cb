"""What a form has to say.

The graph always keeps PyTorch's meaning. So an operator in a form stands between conversions: its
operands are decoded from the chip's form, and its results are encoded into it. Its unit absorbs
those, and the backend sees only the encoded values.

A form says once, as a `Wrapping`, what that means for an operator. From it, `units` predicts the
operator in that form and recognizes it there, and `wrap` puts it there.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from torch import fx

from etbackend._ir import graphs, meta
from etbackend.backend.base import Backend
from etbackend.backend.graph import Node, Value, members
from etbackend.backend.schemes import Scheme
from etbackend.backend.views import Views
from etbackend.forms.worklist import Worklist

PREPARE = "use etbackend.lower(), or call etbackend.prepare() first"


class Misfit(Exception):
    """An operator does not have the form that a declaration asks for. The message says why."""

    def __init__(self, reason: str, kind: meta.Kind = meta.Kind.FORM) -> None:
        super().__init__(reason)
        self.kind = kind


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Misfit(reason)


class Found(NamedTuple):
    """Where the graph has an encoded tensor, and the conversions between it and its operator."""

    node: fx.Node
    value: Value
    absorbed: Sequence[fx.Node] = ()


class Encoding(ABC):
    """How the chip holds one tensor. To look for it in a graph raises `Misfit` if it is absent."""

    def predict(self, value: Value, views: Views) -> Value:
        """Return how a value will look once it is encoded."""
        return value

    @abstractmethod
    def find_operand(self, node: fx.Node, views: Views) -> Found:
        """Return the encoded tensor that `node` decodes."""

    def find_result(self, node: fx.Node, views: Views) -> Found:
        """Return the encoded tensor that is made of `node`."""
        raise Misfit("its result cannot be held so")


class Conversion(NamedTuple):
    """An edge operator, and its arguments after the tensor."""

    op: Any
    args: tuple[Any, ...]

    def is_called_by(self, node: fx.Node | None) -> bool:
        """It also tells a view in an ATen graph, which `to_edge` will make this copy."""
        if node is None or node.args[1:] != self.args:
            return False
        family = graphs.family(node)
        return self.op.__name__.split(".")[1] in (family, f"{family}_copy")


class Exact(Encoding):
    """An encoding that loses nothing, by one operator there and one back."""

    missing: str
    """What to say of an operator that is without it."""

    @abstractmethod
    def encoder(self) -> Conversion: ...

    @abstractmethod
    def decoder(self) -> Conversion: ...

    def encode(self, node: fx.Node, before: fx.Node, work: Worklist) -> fx.Node:
        return work.add(before, self.encoder().op, node, *self.encoder().args)

    def decode(self, node: fx.Node, before: fx.Node, work: Worklist) -> fx.Node:
        return work.add(before, self.decoder().op, node, *self.decoder().args)

    def find_operand(self, node: fx.Node, views: Views) -> Found:
        if not self.decoder().is_called_by(node):
            raise Misfit(f"{self.missing}: {PREPARE}", meta.Kind.UNPREPARED)
        return Found(node.all_input_nodes[0], views.value(node.all_input_nodes[0]), [node])

    def find_result(self, node: fx.Node, views: Views) -> Found:
        reader = graphs.only_reader(node)
        if reader is None or not self.encoder().is_called_by(reader):
            raise Misfit(f"{self.missing}: {PREPARE}", meta.Kind.UNPREPARED)
        return Found(reader, views.value(reader), [reader])


@dataclass(frozen=True)
class Wrapping:
    """One operator in one form."""

    operands: Mapping[str, Encoding]
    """By argument."""
    results: Encoding | None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The other arguments that change."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Those of the `Node` that tell the backend of this form."""


class Choices(NamedTuple):
    """What a target says of a program that does not have a form yet."""

    units: Sequence[Node]
    """All that it takes."""
    required: Sequence[Node]
    """Those of them that it takes only in the form."""
    optional: Sequence[Node]
    """Those that it takes with or without."""
    refusals: meta.Refusals


class Form(ABC):
    """Another way in which a chip holds values."""

    name: str
    suffix = "_folded"
    """Of the name of a weight that is stored in it."""
    is_exact = True
    """Whether its encodings are `Exact`. If not, nothing is encoded inside a pattern."""

    @property
    def edits(self) -> bool:
        """Whether graphs are edited for it. If not, it is only recognized where a model has it."""
        return True

    # Wrapping and recognizing. A form that only rules bring in has no need of these.

    @classmethod
    def of(cls, backend: Backend) -> Self | None:
        """Return the form as this backend has it, if it asks for it."""
        return None

    def requires(self, op: str, scheme: Scheme | None = None) -> bool:
        """Whether the chip has an operator only in this form, and absorbs its conversions.

        Any other operator with a wrapping computes on the encoded values as it is.
        """
        return False

    def wrapping(self, node: Node, views: Views) -> Wrapping:
        """Say what an operator is in this form, or raise `Misfit`."""
        raise Misfit(f"it has no form of {self.name}")

    def complete(self, parts: list[Node], views: Views) -> list[Node]:
        """Return the operators of a unit in this form, after any checks of them all together."""
        return parts

    def is_pending(self, chain: Sequence[fx.Node], scheme: Scheme | None) -> bool:
        """Whether these operators may yet get the form, while their graph is not final."""
        return True

    def why_missing(self, chain: Sequence[fx.Node], misfit: Misfit) -> Misfit:
        """Return the reason to give for operators that were not found in the form."""
        reasons = filter(None, (meta.why_left_out(node, self.name) for node in chain))
        return next((Misfit(*reason) for reason in reasons), misfit)

    def choose(self, choices: Choices, work: Worklist) -> Sequence[Node]:
        """Return the units to wrap: those that need it, and those that it then flows into."""
        chosen = list(choices.required)
        encoded = {node for unit in chosen for node in members(unit)}
        for unit in choices.optional:
            if any(graphs.producer(x) in encoded for x in members(unit)[0].all_input_nodes):
                chosen.append(unit)
                encoded.update(members(unit))
        return chosen

    # Cancelling. Each step is given one of the form's conversions, and edits through the worklist.

    @abstractmethod
    def converts(self, node: fx.Node) -> bool:
        """Whether a node is one of its conversions."""

    def commutes(self, conversion: fx.Node) -> bool:
        """Whether it treats each element alike, so that other forms can cancel across it."""
        return False

    def fold(self, conversion: fx.Node, work: Worklist, /) -> None:
        """Compute it ahead of time, if it reads a constant."""
        source, *args = conversion.args
        if conversion in work.made and source in work.constants:
            work.replace(conversion, work.hold(conversion, conversion.target, source, *args))

    @abstractmethod
    def merge(self, conversion: fx.Node, work: Worklist, /) -> None:
        """Have it do the work of the one before it too. If it is then idle, it is dropped."""

    def move_past(self, conversion: fx.Node, work: Worklist) -> None:  # noqa: B027
        """Move it past the operator beside it."""

    def finish(self, work: Worklist) -> None:  # noqa: B027
        """Make the edits that must wait until nothing else cancels."""
