"""A backend class's declarations, and matching them against a graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from torch import fx

from etbackend._ir import graphs, meta, quantization
from etbackend.backend.declarations import Declaration, declared_on
from etbackend.backend.fitting import Misfit
from etbackend.backend.graph import Node, members
from etbackend.backend.schemes import Scheme
from etbackend.backend.units import Units
from etbackend.backend.views import obstacle
from etbackend.errors import EtBackendError

Veto = Callable[[Node], str | None]
"""Says why a partitioner refuses an operator, whatever the backend thinks of it."""


class Rules:
    """The `@op` and `@pattern` declarations of a class and its bases."""

    def __init__(self, cls: type) -> None:
        self.name = cls.__name__
        self.singles: dict[str, list[Declaration]] = {}
        """For each operator its declarations, in the order in which they are tried."""
        self.patterns: list[Declaration] = []
        for base in cls.__mro__:
            for rule in _own_rules(base):
                if rule.steps[1:]:
                    self.patterns.append(rule)
                    continue
                for op in rule.steps[0]:
                    known = self.singles.setdefault(op, [])
                    if all(other.scheme != rule.scheme for other in known):  # Else overridden.
                        known.append(rule)
        for alternatives in self.singles.values():
            alternatives.sort(key=_most_integers_first)
        self.patterns.sort(key=lambda rule: (-len(rule.steps), _most_integers_first(rule)))
        singles = [(op, rule) for op, known in self.singles.items() for rule in known]
        in_patterns = {op for rule in self.patterns for step in rule.steps for op in step}
        self.operators = frozenset(self.singles.keys() | in_patterns)
        self.preserved = frozenset({op for op, rule in singles if rule.preserve} | in_patterns)
        schemes = [rule.scheme for rule in (*(rule for _, rule in singles), *self.patterns)]
        self.schemes = tuple(dict.fromkeys(s for s in schemes if s and not s.as_given))
        """Those that a model can be quantized to, and that its graph is edited for."""
        self.has_integer_nodes = any(schemes)
        self.has_floats = None in schemes

    def emitter(self, node: Node) -> str:
        """Return the name of the method that emits `node`: that which took it, if it still fits."""
        steps = [[part.op] for part in node.parts]
        declared = [rule for rule in self.patterns if rule.admits(steps)] if steps else []
        declared += self.singles.get(node.op, [])
        if emitters := [rule.emitter for rule in declared if rule.scheme == node.scheme]:
            return node.emitter if node.emitter in emitters else emitters[0]
        form = "" if not declared else " in these integers" if node.scheme else " in float"
        raise EtBackendError(
            f"{self.name} has no method for {node.op}{form}. Declare one with @op, "
            "or leave the operator out of the partitioner's `ops`."
        )

    def takes_integers(self, op: str) -> bool:
        return any(rule.scheme for rule in self.singles.get(op, ()))

    def why_not_in_integers(self, backend: object, node: fx.Node, units: Units) -> Misfit | None:
        """Return why no integer declaration takes an operator, if it has one."""
        declared = [rule for rule in self.singles.get(graphs.op_name(node), ()) if rule.scheme]
        answer = _offer(backend, [node], declared, units, lambda _: None) if declared else None
        return answer if isinstance(answer, Misfit) else None

    def matches(
        self, backend: object, nodes: Iterable[fx.Node], units: Units, veto: Veto
    ) -> Iterator[tuple[list[fx.Node], Node | Misfit]]:
        """Yield each occurrence of a pattern, with its unit or the reason why it is refused.

        Earlier and then longer occurrences win, and those that are taken never overlap.
        """
        used: set[fx.Node] = set()
        for first in nodes:
            for rule in _preferred_first(self.patterns, first):
                chain = _chain(first, rule, units)
                if chain and used.isdisjoint(chain) and not self._yields_to_integers(rule, chain):
                    answer = _offer(backend, chain, [rule], units, veto)
                    if isinstance(answer, Node):
                        if not used.isdisjoint(answer.absorbed):
                            continue
                        used.update(members(answer))
                    yield chain, answer

    def single(self, backend: object, node: fx.Node, units: Units, veto: Veto) -> Node | Misfit:
        """Return the unit of the first declaration that takes an operator, or why none does."""
        alternatives = _preferred_first(self.singles[graphs.op_name(node)], node)
        return _offer(backend, [node], alternatives, units, veto)

    def _yields_to_integers(self, rule: Declaration, chain: Sequence[fx.Node]) -> bool:
        """A float pattern does not keep its operators from being quantized one by one."""
        waiting = map(graphs.op_name, filter(meta.is_to_be_quantized, chain))
        alone = (other for op in waiting for other in self.singles.get(op, ()))
        return not rule.scheme and any(other.scheme in self.schemes for other in alone)


def absorbers_first(operators: Iterable[fx.Node]) -> list[fx.Node]:
    """Order operators so that each comes before those that its unit may absorb."""

    def rank(node: fx.Node) -> int:
        if quantization.is_dequantize(node) or quantization.is_choosing(node):
            return 3
        return 2 if quantization.is_quantize(node) else graphs.family(node) == "permute_copy"

    return sorted(operators, key=rank)


def _offer(
    backend: object,
    chain: Sequence[fx.Node],
    rules: Sequence[Declaration],
    units: Units,
    veto: Veto,
) -> Node | Misfit:
    """What a check says is more telling than that some other declaration does not fit."""
    refusals, misfits = [], []
    for rule in rules:
        try:
            forms = units.forms(chain, rule.emitter, rule.scheme)
        except Misfit as misfit:
            misfits.append(misfit)
            continue
        for unit in forms:
            if unit.parts:
                reason = next(filter(None, map(veto, unit.parts)), None) or rule.ask(backend, unit)
            else:
                reason = rule.ask(backend, unit) or veto(unit)
            if reason is None:
                return unit
            refusals.append(Misfit(reason, meta.Kind.AUTHOR))
    if (
        not refusals
        and (reason := meta.why_in_float(chain[0]))
        and misfits[0].kind == meta.Kind.FORM
    ):
        return Misfit(reason)
    answers = refusals or misfits
    return Misfit("; ".join(dict.fromkeys(map(str, answers))), answers[0].kind)


def _most_integers_first(rule: Declaration) -> int:
    """Each of these would also take a graph that was quantized for the one before it."""
    if rule.scheme is None:
        return 3
    return 0 if rule.scheme.is_static else 1 if rule.scheme.dynamic else 2


def _preferred_first(rules: Sequence[Declaration], node: fx.Node) -> Sequence[Declaration]:
    """Integers can fit several schemes, as four bits fit in eight. Their own comes first."""
    if preferred := meta.preferred_scheme(node):

        def is_another(scheme: Scheme | None) -> bool:
            return not scheme or replace(scheme, shares_scale=False, fixed_output=None) != preferred

        return sorted(rules, key=lambda rule: is_another(rule.scheme))
    if not rules[1:] or not (widths := _widths_read(node)):
        return rules

    def rank(rule: Declaration) -> tuple[bool, int, int, bool]:
        weights = rule.scheme and rule.scheme.weights
        is_wider = bool(weights and weights.bits > min(widths))
        is_chosen = meta.was_quantized_in(node, rule.scheme)
        return not is_chosen, -len(rule.steps), _most_integers_first(rule), is_wider

    return sorted(rules, key=rank)


def _widths_read(node: fx.Node) -> list[int]:
    """Return the bits of each operand that is dequantized, also behind a change of layout."""
    operands = node.all_input_nodes
    operands = [x.all_input_nodes[0] if graphs.family(x) == "permute_copy" else x for x in operands]
    integers = (x for x in operands if quantization.is_dequantize(x))
    ranges = (quantization.limits(x) for x in integers if not graphs.is_float(x.args[0]))
    return [(high - low).bit_length() for low, high in ranges if type(low) is type(high) is int]


def _own_rules(cls: type) -> list[Declaration]:
    rules: list[Declaration] = []
    for method, value in vars(cls).items():
        for declaration in declared_on(value):
            rivals = (rule for rule in rules if rule.scheme == declaration.scheme)
            if rival := next((rule for rule in rivals if rule.admits(declaration.steps)), None):
                raise EtBackendError(
                    f"{cls.__name__}.{rival.emitter} and {cls.__name__}.{method} declare the "
                    "same operator. Keep one declaration, and branch inside its method."
                )
            check = _name_of_check(cls, declaration) or declaration.check
            rules.append(replace(declaration, emitter=method, check=check))
    return rules


def _name_of_check(cls: type, declaration: Declaration) -> str | None:
    """Return the attribute under which `cls` has the check, if it has."""
    check = getattr(declaration.check, "__func__", declaration.check)
    found = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    names = [name for name, value in found.items() if getattr(value, "__func__", value) is check]
    return names[0] if check and names else None


def _chain(first: fx.Node, rule: Declaration, units: Units) -> list[fx.Node]:
    """Return the occurrence of a pattern that starts at `first`, or nothing."""
    chain: list[fx.Node] = []
    candidates = {first}
    for step in rule.steps:
        if len(candidates) != 1:
            return []
        node = candidates.pop()
        if not graphs.is_operator(node) or graphs.op_name(node) not in step or obstacle(node):
            return []
        if units.owner(node):
            return []
        chain.append(node)
        candidates = units.readers(node)
    return chain
