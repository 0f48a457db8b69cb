"""A backend class's declarations, in the order in which they are tried."""

from dataclasses import replace

from etbackend.backend.declarations import Declaration, declared_on
from etbackend.backend.graph import Node
from etbackend.errors import EtBackendError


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
            alternatives.sort(key=most_integers_first)
        self.patterns.sort(key=lambda rule: (-len(rule.steps), most_integers_first(rule)))
        singles = [(op, rule) for op, known in self.singles.items() for rule in known]
        in_patterns = {op for rule in self.patterns for step in rule.steps for op in step}
        self.operators = frozenset(self.singles.keys() | in_patterns)
        self.preserved = frozenset({op for op, rule in singles if rule.preserve} | in_patterns)
        schemes = [rule.scheme for rule in (*(rule for _, rule in singles), *self.patterns)]
        self.schemes = tuple(dict.fromkeys(s for s in schemes if s and not s.as_given))
        """Those that a model can be quantized to, and that its graph is edited for."""
        self.has_integer_nodes = any(schemes)
        self.has_floats = None in schemes
        steps = (step for rule in self.patterns if not rule.scheme for step in rule.steps)
        self.in_float = frozenset(op for op, rule in singles if not rule.scheme).union(*steps)
        """The operators that have a declaration with no scheme."""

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

    def rounds(self, op: str) -> bool:
        """Whether an operator will be in integers, if the chip gets it at all."""
        return not self.has_floats or self.takes_integers(op)

    def takes_integers(self, op: str) -> bool:
        return any(rule.scheme for rule in self.singles.get(op, ()))


def most_integers_first(rule: Declaration) -> int:
    """Each of these would also take a graph that was quantized for the one before it."""
    if rule.scheme is None:
        return 3
    return 0 if rule.scheme.is_static else 1 if rule.scheme.dynamic else 2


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
