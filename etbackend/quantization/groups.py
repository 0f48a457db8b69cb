"""Which tensors have one scale, and what is known of its range."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import fx

from etbackend._ir import graphs, meta, traits
from etbackend._ir.spans import Span
from etbackend._ir.traits import Trait
from etbackend.backend.schemes import Integers, Scheme
from etbackend.quantization import flatness

Operand = tuple[fx.Node, fx.Node]
"""A value, and its reader."""
Place = fx.Node | Operand


@dataclass(eq=False)
class Group:
    """Places that have one scale."""

    integers: Integers
    fixed: tuple[float, int] | None = None
    places: list[Place] = field(default_factory=list)

    @property
    def results(self) -> list[fx.Node]:
        return [place for place in self.places if isinstance(place, fx.Node)]

    @property
    def operands(self) -> list[Operand]:
        return [place for place in self.places if isinstance(place, tuple)]

    @property
    def spans(self) -> list[Span]:
        values = [*self.results, *(_before_moves(value) for value, _ in self.operands)]
        found = ((x.meta[meta.SPAN], x) for x in values if meta.SPAN in x.meta)
        holding = (span for span, x in found if not span.is_for_masks or meta.MASK_VARIES in x.meta)
        return list(dict.fromkeys(holding))


class Groups:
    def __init__(self) -> None:
        self.of_place: dict[Place, Group] = {}
        self._of_value: dict[tuple[fx.Node, Integers], Group] = {}

    def add_unit(
        self, last: fx.Node, scheme: Scheme, operands: list[Operand], results: list[fx.Node]
    ) -> None:
        """Add the unit that ends in the operator `last`."""
        integers = scheme.activations
        assert integers is not None
        is_masking = meta.MASKING in last.meta and not (scheme.fixed_output or scheme.shares_scale)
        if is_masking:
            operands = sorted(operands, key=lambda each: meta.MASK in _before_moves(each[0]).meta)
        found = [self._of_value.setdefault((x, integers), Group(integers)) for x, _ in operands]
        if is_masking and operands:
            shared: Group | None = self._add_masking(last, operands, found)
        else:
            shared = self._merged(found, integers) if scheme.shares_scale else None
            for place, group in zip(operands, found, strict=True):
                self._add(place, shared or group)
        for result in results:
            group = shared or Group(integers, scheme.fixed_output)
            self._of_value[result, integers] = group
            self._add(result, group)

    def only_function(self, group: Group) -> fx.Node | None:
        """Return the function of one tensor that alone reads a group's values, past any moves."""
        readers = {reader for _, reader in group.operands}
        if group.fixed or not all(readers.issuperset(node.users) for node in group.results):
            return None
        moves = {node for node in readers if traits.has(node, Trait.MOVEMENT | Trait.JOIN)}
        reader, *others = readers - (moves & set(group.results)) or [None]
        if not reader or others or self.of_place.get(reader, group) is group:
            return None
        return reader if flatness.is_a_function(reader) else None

    def _add_masking(self, node: fx.Node, operands: Sequence[Operand], found: list[Group]) -> Group:
        """A mask rounds nothing. It multiplies by exactly 0 or 1, and adds at the scores' scale."""
        integers, shared = found[0].integers, found[0]
        self._add(operands[0], shared)
        for place, group in zip(operands[1:], found[1:], strict=True):
            if graphs.family(node) == "mul":
                group.fixed = 2.0 ** (2 - integers.bits), integers.middle
                self._add(place, group)
                continue
            if place[0] in self.of_place:  # What the host has, it quantizes for each reader.
                shared = self._merged([shared, group], integers)
            self._add(place, shared)
        return shared

    def _add(self, place: Place, group: Group) -> None:
        self.of_place[place] = group
        group.places.append(place)

    def _merged(self, groups: list[Group], integers: Integers) -> Group:
        """Join groups into one. A fixed scale cannot widen, so among others it is left out."""
        if len({group.fixed for group in groups}) == 1 and groups[0].fixed:
            return groups[0]
        free = [group for group in dict.fromkeys(groups) if not group.fixed]
        if len(free) == 1:
            return free[0]
        merged = Group(integers)
        for place in (place for group in free for place in group.places):
            self._add(place, merged)
        self._of_value |= {key: merged for key, group in self._of_value.items() if group in free}
        return merged


def _before_moves(node: fx.Node) -> fx.Node:
    while traits.has(node, Trait.MOVEMENT) and not node.meta.keys() & {meta.SPAN, meta.MASK}:
        node = node.all_input_nodes[0]
    return node
