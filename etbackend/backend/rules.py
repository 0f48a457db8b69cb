"""A backend class's declarations, and matching them against a graph."""

import inspect
from collections.abc import Callable, Iterable, Iterator

from torch import fx

from etbackend import _graphs
from etbackend.backend.declarations import Declaration, declared_on, refusal
from etbackend.backend.graph import Node
from etbackend.backend.operators import canonical
from etbackend.backend.views import Views, obstacle
from etbackend.errors import EtBackendError


class Rules:
    """The `@op` and `@pattern` declarations of a class and its bases."""

    def __init__(self, cls: type) -> None:
        self._singles: dict[str, tuple[str, Declaration]] = {}
        self._patterns: list[tuple[str, Declaration]] = []
        for base in reversed(cls.__mro__):
            self._add(base)
        self._patterns.sort(key=lambda rule: -len(rule[1].steps))
        declarations = [rule[1] for rule in self._patterns]
        in_patterns = {name for rule in declarations for step in rule.steps for name in step}
        self.operators = frozenset(self._singles.keys() | in_patterns)
        whole = {name for name, rule in self._singles.items() if rule[1].preserve}
        self.preserved = frozenset(whole | in_patterns)

    def _add(self, base: type) -> None:
        """Let `base` override its own bases, and reject what it declares twice."""
        own: dict[str, tuple[str, Declaration]] = {}
        patterns: list[tuple[str, Declaration]] = []
        for method, value in vars(base).items():
            for declaration in declared_on(value):
                if len(declaration.steps) > 1:
                    rivals = [m for m, other in patterns if _overlap(declaration, other)]
                    patterns.append((method, declaration))
                else:
                    rivals = [own[name][0] for name in declaration.steps[0] if name in own]
                    own.update(dict.fromkeys(declaration.steps[0], (method, declaration)))
                if rivals:
                    raise EtBackendError(
                        f"{base.__name__}.{rivals[0]} and {base.__name__}.{method} declare the "
                        "same operator. Keep one declaration, and branch inside its method."
                    )
        self._singles.update(own)
        self._patterns[:0] = patterns

    def refusal(self, backend: object, node: Node) -> str | None:
        """Return why `backend` does not take this one operator, or None if it does."""
        if node.op in self._singles:
            return _ask(backend, *self._singles[node.op], node)
        if node.op in self.operators:
            return "the backend takes it only as part of a pattern"
        return "the backend does not declare it"

    def emitter(self, backend: object, node: Node) -> str:
        """Return the name of the method that emits `node`."""
        for method, declaration in self._patterns if node.parts else ():
            fits = _fits(declaration, [part.op for part in node.parts])
            if fits and _ask(backend, method, declaration, node) is None:
                return method
        if node.op in self._singles:
            return self._singles[node.op][0]
        raise EtBackendError(
            f"{type(backend).__name__} has no method for {node.op}. Declare one with @op, "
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
        for first in nodes if self._patterns else ():
            for method, declaration in self._patterns:
                chain = _chain(first, declaration)
                if not chain or not used.isdisjoint(chain):
                    continue
                parts = tuple(map(views.node, chain))
                name, start, end = "+".join(part.op for part in parts), parts[0], parts[-1]
                unit = Node(name, start.args, end.outputs, start.name, start.module, parts, first)
                vetoes = (reason for part in parts if (reason := veto(part)))
                reason = next(vetoes, None) or _ask(backend, method, declaration, unit)
                if reason is None:
                    used.update(chain)
                yield unit, reason


def _ask(backend: object, method: str, declaration: Declaration, node: Node) -> str | None:
    check = declaration.check
    if check is None:
        return None
    parameters = inspect.signature(check).parameters.values()
    required = [parameter for parameter in parameters if parameter.default is parameter.empty]
    answer = check(backend, node) if len(required) == 2 else check(node)
    return refusal(answer, f"the check on {type(backend).__name__}.{method}", node)


def _fits(declaration: Declaration, names: list[str]) -> bool:
    steps = declaration.steps
    return len(steps) == len(names) and all(map(frozenset.__contains__, steps, names))


def _overlap(one: Declaration, other: Declaration) -> bool:
    same_length = len(one.steps) == len(other.steps)
    return same_length and not any(map(frozenset.isdisjoint, one.steps, other.steps))


def _chain(first: fx.Node, declaration: Declaration) -> list[fx.Node]:
    """Return the occurrence of a pattern that starts at `first`, or nothing."""
    chain: list[fx.Node] = []
    candidates = {first}
    for step in declaration.steps:
        if len(candidates) != 1:
            return []
        node = candidates.pop()
        if not _graphs.is_operator(node) or canonical(node.target) not in step or obstacle(node):
            return []
        chain.append(node)
        results = [user for user in node.users if _graphs.is_getitem(user)] or [node]
        candidates = {reader for result in results for reader in result.users}
    return chain
