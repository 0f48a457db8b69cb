"""A backend class's declarations, and matching them against a graph."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from torch import fx

from etbackend._ir import graphs
from etbackend.backend.declarations import Declaration, declared_on
from etbackend.backend.graph import Node
from etbackend.backend.views import Views, obstacle
from etbackend.errors import EtBackendError


class Rules:
    """The `@op` and `@pattern` declarations of a class and its bases."""

    def __init__(self, cls: type) -> None:
        self.name = cls.__name__
        self.singles: dict[str, Declaration] = {}
        self.patterns: list[Declaration] = []
        for base in reversed(cls.__mro__):  # So that a class overrides its bases.
            own = _own_rules(base)
            self.singles |= {op: rule for rule in own if not rule.steps[1:] for op in rule.steps[0]}
            self.patterns[:0] = [rule for rule in own if rule.steps[1:]]
        self.patterns.sort(key=lambda rule: -len(rule.steps))
        in_patterns = {op for rule in self.patterns for step in rule.steps for op in step}
        self.operators = frozenset(self.singles.keys() | in_patterns)
        preserved = {op for op, rule in self.singles.items() if rule.preserve}
        self.preserved = frozenset(preserved | in_patterns)

    def emitter(self, node: Node) -> str:
        """Return the name of the method that emits `node`: that which took it, if it still fits."""
        if node.parts:
            steps = [[part.op] for part in node.parts]
            if emitters := [rule.emitter for rule in self.patterns if rule.admits(steps)]:
                return node.emitter if node.emitter in emitters else emitters[0]
        if node.op in self.singles:
            return self.singles[node.op].emitter
        raise EtBackendError(
            f"{self.name} has no method for {node.op}. Declare one with @op, "
            "or leave the operator out of the partitioner's `ops`."
        )

    def matches(
        self,
        backend: object,
        nodes: Iterable[fx.Node],
        views: Views,
        veto: Callable[[Node], str | None] = lambda part: None,
    ) -> Iterator[tuple[Node, str | None]]:
        """Yield each occurrence of a pattern, with the reason if it is refused.

        Earlier and then longer occurrences win, and those that are taken never overlap.
        """
        used: set[fx.Node] = set()
        for first in nodes:
            for rule in self.patterns:
                chain = _chain(first, rule)
                if chain and used.isdisjoint(chain):
                    unit = views.unit(chain, rule.emitter)
                    vetoes = filter(None, map(veto, unit.parts))
                    reason = next(vetoes, None) or rule.ask(backend, unit)
                    if reason is None:
                        used.update(chain)
                    yield unit, reason


def _own_rules(cls: type) -> list[Declaration]:
    rules: list[Declaration] = []
    for method, value in vars(cls).items():
        for declaration in declared_on(value):
            if rival := next((rule for rule in rules if rule.admits(declaration.steps)), None):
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
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    names = [name for name, value in members.items() if getattr(value, "__func__", value) is check]
    return names[0] if check and names else None


def _chain(first: fx.Node, rule: Declaration) -> list[fx.Node]:
    """Return the occurrence of a pattern that starts at `first`, or nothing."""
    chain: list[fx.Node] = []
    candidates = {first}
    for step in rule.steps:
        if len(candidates) != 1:
            return []
        node = candidates.pop()
        if not graphs.is_operator(node) or graphs.op_name(node) not in step or obstacle(node):
            return []
        chain.append(node)
        results = [user for user in node.users if graphs.is_getitem(user)] or [node]
        candidates = {reader for result in results for reader in result.users}
    return chain
