"""Which tensors have one scale, and what is known of its range."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import fx

from etbackend._ir import graphs, meta, traits
from etbackend._ir.spans import Span
from etbackend._ir.traits import Trait
from etbackend.backend.schemes import Integers, Scheme
from etbackend.quantization import flatness, twins

Operand = tuple[fx.Node, fx.Node]
"""A value, and its reader."""
Place = fx.Node | Operand
_BELOW_ANY_SCORE = Span(low=-1000)  # For a mask that a pattern adds to scores that have no scale.


@dataclass(eq=False)
class Group:
    """Places that have one scale."""

    integers: Integers
    fixed: tuple[float, int] | None = None
    places: list[Place] = field(default_factory=list)
    known: list[Span] = field(default_factory=list)
    merged_into: "Group | None" = None

    @property
    def results(self) -> list[fx.Node]:
        return [place for place in self.places if isinstance(place, fx.Node)]

    @property
    def operands(self) -> list[Operand]:
        return [place for place in self.places if isinstance(place, tuple)]

    @property
    def values(self) -> list[fx.Node]:
        return list(dict.fromkeys([*self.results, *(value for value, _ in self.operands)]))

    @property
    def spans(self) -> list[Span]:
        values = [*self.results, *(_before_moves(value) for value, _ in self.operands)]
        found = ((x.meta[meta.SPAN], x) for x in values if meta.SPAN in x.meta)
        holding = (span for span, x in found if not span.is_for_masks or meta.MASK_VARIES in x.meta)
        return list(dict.fromkeys([*self.known, *holding]))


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
        found = {x: self._of(x[0], integers) for x in operands}
        shared = self._merged(list(found.values()), integers) if scheme.shares_scale else None
        masks = {} if shared else {x: found.pop(x) for x in operands if _is_a_mask(x)}
        for place, group in found.items():
            self._add(place, shared or group)
        if not shared and any(meta.MASKING in reader.meta for _, reader in operands):
            keeps_scale = meta.MASKING in last.meta and not scheme.fixed_output
            scores = (group for (_, reader), group in found.items() if meta.MASKING in reader.meta)
            group = self._add_masks(masks, next(scores, None), integers, keeps_scale)
            shared = group if keeps_scale else None
        for result in results:
            group = shared or Group(integers, scheme.fixed_output)
            self._of_value[result, integers] = group
            self._add(result, group)

    def tie(self, places: Iterable[Place]) -> None:
        """Give these one scale, as far as their integers and their fixed scales allow."""
        by_integers = defaultdict(list)
        for group in filter(None, map(self.of_place.get, places)):
            by_integers[group.integers].append(group)
        for integers, groups in by_integers.items():
            self._merged(groups, integers)

    def covered(self, group: Group) -> tuple[Group, float] | None:
        """Return the group whose range this one must take in, and how many times."""
        for node in group.results:
            times = node.meta[meta.SPAN].times_operand if meta.SPAN in node.meta else 0
            operand = self.of_place.get((node.all_input_nodes[0], node)) if times else None
            if operand and operand is not group and not operand.fixed:
                return operand, times
        return None

    def only_function(self, group: Group) -> fx.Node | None:
        """Return the function of one tensor that alone reads a group's values, past any moves."""
        readers = {reader for _, reader in group.operands}
        if group.fixed or not all(readers.issuperset(node.users) for node in group.results):
            return None
        moves = {node for node in readers if traits.has(node, Trait.MOVEMENT | Trait.JOIN)}
        functions = sorted(readers - (moves & set(group.results)))
        if len(twins.sets_of(functions)) != 1:
            return None
        if self.of_place.get(reader := functions[0], group) is group:
            return None
        return reader if flatness.is_a_function(reader) else None

    def _add_masks(
        self,
        masks: Mapping[Operand, Group],
        scores: Group | None,
        integers: Integers,
        is_last: bool,
    ) -> Group:
        """A mask rounds nothing. It multiplies by exactly 0 or 1, and adds at the scores' scale.

        Return the group of that scale. `scores` is None if they are inside the same pattern.
        """
        offsets = [place for place in masks if graphs.family(place[1]) != "mul"]
        if not scores or (scores.fixed and offsets):
            scores = Group(integers, known=[] if is_last else [_BELOW_ANY_SCORE])
        for place, group in masks.items():
            if place not in offsets:
                group.fixed = 2.0 ** (2 - integers.bits), integers.middle
            elif place[0] in self.of_place:  # What the host has, it quantizes for each reader.
                scores = self._merged([scores, group], integers)
            self._add(place, scores if place in offsets else group)
        return scores

    def _add(self, place: Place, group: Group) -> None:
        self.of_place[place] = group
        group.places.append(place)

    def _merged(self, groups: list[Group], integers: Integers) -> Group:
        """Join groups into one. A fixed scale cannot widen, so among others it is left out."""
        if len({group.fixed for group in groups}) == 1 and groups[0].fixed:
            return groups[0]
        free = [group for group in dict.fromkeys(groups) if not group.fixed]
        merged = max(free, key=lambda group: len(group.places), default=Group(integers))
        for group in (group for group in free if group is not merged):
            for place in group.places:
                self._add(place, merged)
            merged.known += group.known
            group.merged_into = merged
        return merged

    def _of(self, value: fx.Node, integers: Integers) -> Group:
        group = self._of_value.setdefault((value, integers), Group(integers))
        while group.merged_into:
            group = group.merged_into
        return group


def _is_a_mask(operand: Operand) -> bool:
    """It is the second operand of what applies it, unless a rule has put a constant there."""
    value, reader = operand
    inputs = reader.all_input_nodes
    if meta.MASKING not in reader.meta or len(inputs) < 2:
        return False
    return value is ([x for x in inputs if meta.MASK in _before_moves(x).meta] or inputs)[-1]


def _before_moves(node: fx.Node) -> fx.Node:
    while traits.has(node, Trait.MOVEMENT) and not node.meta.keys() & {meta.SPAN, meta.MASK}:
        node = node.all_input_nodes[0]
    return node
