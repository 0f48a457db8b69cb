"""Matches a backend's declarations against the operators of a graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import fx

from etbackend._ir import graphs, meta, quantization, traits
from etbackend.backend.base import Backend, rules
from etbackend.backend.declarations import Declaration
from etbackend.backend.graph import Node, members
from etbackend.backend.rules import most_integers_first
from etbackend.backend.schemes import Scheme, is_narrower, plain
from etbackend.forms.form import Misfit, require
from etbackend.forms.units import Units

Veto = Callable[[Node], str | None]
"""Says why a partitioner refuses an operator, whatever the backend thinks of it."""


class Matcher:
    def __init__(self, backend: Backend, units: Units) -> None:
        self._backend, self._rules, self._units = backend, rules(backend), units

    def patterns(
        self, nodes: Iterable[fx.Node], veto: Veto = lambda node: None
    ) -> Iterator[tuple[list[fx.Node], Node | Misfit]]:
        """Yield each occurrence of a pattern, with its unit or the reason why it is refused.

        Earlier and then longer occurrences win, and those that are taken never overlap.
        """
        used: set[fx.Node] = set()
        for first in nodes:
            for rule in _preferred_first(self._rules.patterns, first):
                chain = self._chain(first, rule)
                if chain and used.isdisjoint(chain) and not self._yields_to_integers(rule, chain):
                    answer = self._offer(chain, [rule], veto)
                    if isinstance(answer, Node):
                        if not used.isdisjoint(answer.absorbed):
                            continue
                        used.update(members(answer))
                    yield chain, answer

    def single(
        self, node: fx.Node, veto: Veto = lambda node: None, in_integers: bool = False
    ) -> Node | Misfit:
        """Return the unit of the first declaration that takes an operator, or why none does."""
        declared = self._rules.singles[graphs.op_name(node)]
        declared = [rule for rule in declared if rule.scheme or not in_integers]
        return self._offer([node], _preferred_first(declared, node), veto)

    def absorbers_first(self, operators: Iterable[fx.Node]) -> list[fx.Node]:
        """Order operators so that each comes before those that its unit may absorb."""

        def turn(node: fx.Node) -> int:
            if quantization.is_conversion(node):
                return 2 if quantization.is_quantize(node) else 3
            return 1 if any(form.converts(node) for form in self._units.forms) else 0

        return sorted(operators, key=turn)

    def _chain(self, first: fx.Node, rule: Declaration) -> list[fx.Node]:
        """Return the occurrence of a pattern that starts at `first`, or nothing."""
        chain: list[fx.Node] = []
        for step in rule.steps:
            node, *others = (self._units.readers(chain[-1]) or [None]) if chain else [first]
            if not node or others or not graphs.is_operator(node):
                return []
            is_absorbed = node in self._units.owners(node.graph)
            if graphs.op_name(node) not in step or traits.obstacle(node) or is_absorbed:
                return []
            chain.append(node)
        return chain

    def _yields_to_integers(self, rule: Declaration, chain: Sequence[fx.Node]) -> bool:
        """A float pattern does not keep its operators from being quantized one by one."""
        waiting = map(graphs.op_name, filter(meta.TO_QUANTIZE.is_on, chain))
        alone = (other for op in waiting for other in self._rules.singles.get(op, ()))
        return not rule.scheme and any(other.scheme in self._rules.schemes for other in alone)

    def _offer(
        self, chain: Sequence[fx.Node], declared: Sequence[Declaration], veto: Veto
    ) -> Node | Misfit:
        """What a check or a limit says tells more than that another declaration does not fit."""
        refusals, misfits = [], []
        for rule in declared:
            try:
                require(not _is_too_narrow(rule, chain[0]), "it is declared only in fewer bits")
                if rule.scheme and (pinned := next(filter(meta.PINNED.is_on, chain), None)):
                    raise Misfit(meta.why_in_float(pinned) or "")  # It may fit all the same.
                offers = self._units.offers(chain, rule.emitter, rule.scheme)
            except Misfit as misfit:
                misfits.append(misfit)
                continue
            for unit in offers:
                if unit.parts:
                    vetoed = next(filter(None, map(veto, unit.parts)), None)
                    reason = vetoed or rule.ask(self._backend, unit)
                else:
                    reason = rule.ask(self._backend, unit) or veto(unit)
                if reason is None:
                    return unit
                refusals.append(Misfit(reason, meta.Kind.AUTHOR))
        too_large = [each for each in misfits if each.kind == meta.Kind.TOO_LARGE]
        answers = refusals or too_large or misfits
        return Misfit("; ".join(dict.fromkeys(map(str, answers))), answers[0].kind)


def _is_too_narrow(rule: Declaration, node: fx.Node) -> bool:
    preferred = meta.TO_QUANTIZE.of(node) if meta.INSISTS in node.meta else None
    return bool(preferred and rule.scheme and is_narrower(rule.scheme, preferred))


def _preferred_first(declared: Sequence[Declaration], node: fx.Node) -> Sequence[Declaration]:
    """Integers can fit several schemes, as four bits fit in eight. Their own comes first."""
    if preferred := meta.TO_QUANTIZE.of(node):

        def is_another(scheme: Scheme | None) -> bool:
            return not scheme or plain(scheme) != preferred

        return sorted(declared, key=lambda rule: is_another(rule.scheme))
    if not declared[1:] or not (widths := _widths_read(node)):
        return declared

    def rank(rule: Declaration) -> tuple[bool, int, int, bool]:
        weights = rule.scheme and rule.scheme.weights
        is_wider = bool(weights and weights.bits > min(widths))
        is_chosen = meta.SCHEME.of(node) == repr(rule.scheme)
        return not is_chosen, -len(rule.steps), most_integers_first(rule), is_wider

    return sorted(declared, key=rank)


def _widths_read(node: fx.Node) -> list[int]:
    """Return the bits of each operand that is dequantized, also behind a change of layout."""
    operands = node.all_input_nodes
    operands = [x.all_input_nodes[0] if graphs.family(x) == "permute_copy" else x for x in operands]
    integers = (x for x in operands if quantization.is_dequantize(x))
    ranges = (quantization.limits(x) for x in integers if not graphs.is_float(x.args[0]))
    return [(high - low).bit_length() for low, high in ranges if type(low) is type(high) is int]
