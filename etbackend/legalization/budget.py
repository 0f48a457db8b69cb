"""What keeps the constants that rewrites make from growing or untying the weights."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence

from torch import fx
from torch.export import ExportedProgram

from etbackend._compat import OpOverload, exir
from etbackend._ir import graphs, meta, prelude, programs, tensors
from etbackend._ir.constants import Constant, Store
from etbackend.legalization import idiom_matching
from etbackend.legalization.calls import Fact, Role
from etbackend.rewrites import idioms, rules_for

_SHARE, _LEAST = 0.03, 64 << 10  # Of the weights, and in bytes: what new constants may add.
_FOR_RULES = 0.002  # Of the weights: what the constants of rules may add beyond a `room`.

Weight = Hashable
"""The identity of a stored tensor."""


class Budget:
    """The stored tensors of all the methods that will share a file.

    Args:
        room: The bytes that tables may have, for a file that is not to grow.
    """

    def __init__(self, methods: Sequence[ExportedProgram], room: int | None = None) -> None:
        self._methods = methods
        sizes = {
            tensors.identity(e.tensor): e.tensor.nbytes for e in programs.with_delegated(*methods)
        }
        weights = sum(sizes.values())
        self.for_tables = self.allowance = max(_LEAST, int(_SHARE * weights))
        if room is not None:
            self.for_tables = min(self.allowance, room)
            self.allowance = self.for_tables + min(_LEAST, int(_FOR_RULES * weights))
        self.spent: dict[object, int] = {}
        self.store = Store(methods)

    def afford(self, sizes: dict[object, int], is_table: bool = False) -> bool:
        """Charge new constants to the allowance, if they fit. Equal ones are charged once."""
        fits = sum((self.spent | sizes).values()) <= (
            self.for_tables if is_table else self.allowance
        )
        if fits:
            self.spent |= sizes
        return fits

    def held_outside(self, method: ExportedProgram) -> set[Weight]:
        """Return the weights that a delegate or another method has."""
        entries = programs.with_delegated(*self._methods)
        own = set(graphs.host_nodes(method.graph_module))
        return {tensors.identity(entry.tensor) for entry in entries if entry.node not in own}

    def replaceable(self, by_one_reader: bool = False) -> set[Weight]:
        """Return the weights whose readers are all alike, and so will want the same of them."""
        readers = defaultdict(set)
        for entry in programs.with_delegated(*self._methods):
            for user in entry.node.users:
                kind = user.target, user.all_input_nodes.index(entry.node)
                readers[tensors.identity(entry.tensor)].add(user if by_one_reader else kind)
        return {weight for weight, kinds in readers.items() if len(kinds) == 1}


def facts_of(program: ExportedProgram, own: Collection[Weight], most: int) -> dict[fx.Node, Fact]:
    """Say what each node is. Rules may read constants of up to `most` bytes, but for weights."""
    facts = dict.fromkeys(prelude.nodes(program), Fact(Role.PRELUDE))
    for node, entry in programs.stored(program).items():
        tensor = entry.tensor
        is_small_table = meta.PRECOMPUTED in node.meta and tensor.nbytes <= prelude.SMALL
        is_read = tensor.numel() == 1 or tensor.dtype in prelude.INDEX_DTYPES or is_small_table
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
    still_read = {
        tensors.identity(e.tensor) for e in programs.with_delegated(*methods) if e.node.users
    }
    return {source for source, each in forms.items() if len(each) > 1 or source in still_read}


def _reads_values(node: fx.Node) -> bool:
    """Whether a rule for this node, or for an idiom that ends in a reader, needs its constants."""
    op = exir.unwrap(node.target)
    rules = [*rules_for(op)] if isinstance(op, OpOverload) else []
    for user in node.users:
        rules += [match.idiom.rule for match in idiom_matching.matches(user, idioms.RECOVERED)]
    return any(rule.reads_values for rule in rules)
