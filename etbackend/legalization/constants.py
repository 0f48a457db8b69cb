"""The constants that rewrites make, and what keeps them from growing or untying the weights."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import OpOverload, exir
from etbackend._ir import ahead, graphs, meta, programs, tensors
from etbackend.legalization import matching
from etbackend.legalization.calls import Fact, Role
from etbackend.rewrites import idioms, rules_for

_SHARE, _LEAST = 0.03, 64 << 10  # Of the weights, and in bytes: what new constants may add.

Weight = Hashable
"""The identity of a stored tensor."""


@dataclass(frozen=True, eq=False)
class Constant:
    """A tensor that is computed only if something reads it at run time."""

    recipe: Hashable
    """Equal for constants that are computed alike, in any method."""
    compute: Callable[[], Tensor]
    name: str = "constant"
    sources: frozenset[Weight] = frozenset()
    """The weights that it would replace."""
    node: fx.Node | None = None
    """Where the graph holds it already."""


class Constants:
    """The stored tensors of all the methods that will share a file."""

    def __init__(self, methods: Sequence[ExportedProgram]) -> None:
        self._methods = methods
        entries = [entry for program in methods for entry in _held(program)]
        sizes = {tensors.identity(entry.tensor): entry.tensor.nbytes for entry in entries}
        self.allowance = max(_LEAST, int(_SHARE * sum(sizes.values())))
        self.spent: dict[object, int] = {}
        self._names = {entry.name for entry in entries}
        self._made: dict[Hashable, tuple[str, Tensor]] = {}

    def afford(self, sizes: dict[object, int]) -> bool:
        """Charge new constants to the allowance, if they fit. Equal ones are charged once."""
        fits = sum((self.spent | sizes).values()) <= self.allowance
        if fits:
            self.spent |= sizes
        return fits

    def make(self, constant: Constant) -> tuple[str, Tensor]:
        if constant.recipe not in self._made:
            numbered = (f"{constant.name}_{number}" for number in itertools.count(len(self._made)))
            name = next(
                n for n in itertools.chain([constant.name], numbered) if n not in self._names
            )
            self._names.add(name)
            self._made[constant.recipe] = name, constant.compute().contiguous()
        return self._made[constant.recipe]

    def replaceable(self, by_one_reader: bool = False) -> set[Weight]:
        """Return the weights whose readers are all alike, and so will want the same of them."""
        readers = defaultdict(set)
        for entry in (entry for program in self._methods for entry in _held(program)):
            for user in entry.node.users:
                kind = user.target, user.all_input_nodes.index(entry.node)
                readers[tensors.identity(entry.tensor)].add(user if by_one_reader else kind)
        return {weight for weight, kinds in readers.items() if len(kinds) == 1}


def facts_of(program: ExportedProgram, own: Collection[Weight], most: int) -> dict[fx.Node, Fact]:
    """Say what each node is. Rules may read constants of up to `most` bytes, but for weights."""
    facts = dict.fromkeys(ahead.nodes(program), Fact(Role.AHEAD))
    for node, entry in programs.stored(program).items():
        tensor = entry.tensor
        is_small_table = meta.TABLE in node.meta and tensor.nbytes <= ahead.SMALL
        is_read = tensor.numel() == 1 or tensor.dtype in ahead.INDEX_DTYPES or is_small_table
        if entry.is_state:
            continue
        if tensor.nbytes <= most and (is_read or any(map(_reads_values, node.users))):
            facts[node] = Fact(Role.OWN, tensor)
        else:
            facts[node] = Fact(Role.OWN if tensors.identity(tensor) in own else Role.SHARED)
    return facts


def untied(methods: Iterable[ExportedProgram], uses: Iterable[Collection[Constant]]) -> set[Weight]:
    """Return the weights that the file would now hold in more than one form.

    Args:
        uses: For each rewrite, the constants that it reads.
    """
    forms: dict[Weight, set[frozenset[Hashable]]] = defaultdict(set)
    for constants in uses:
        for source in {source for constant in constants for source in constant.sources}:
            forms[source].add(frozenset(c.recipe for c in constants if source in c.sources))
    entries = (entry for program in methods for entry in _held(program))
    still_read = {tensors.identity(e.tensor) for e in entries if e.node.users}
    return {source for source, each in forms.items() if len(each) > 1 or source in still_read}


def _held(program: ExportedProgram) -> Iterator[programs.Stored]:
    """Yield the stored tensors, with those that earlier delegates own."""
    yield from programs.stored(program).values()
    for delegate in graphs.delegates(program.graph_module).values():
        yield from programs.stored(delegate.original_module).values()


def _reads_values(node: fx.Node) -> bool:
    """Whether a rule for this node, or for an idiom that ends in a reader, needs its constants."""
    op = exir.unwrap(node.target)
    rules = [*rules_for(op)] if isinstance(op, OpOverload) else []
    rules += [m.idiom.rule for user in node.users for m in matching.matches(user, idioms.RECOVERED)]
    return any(rule.reads_values for rule in rules)
