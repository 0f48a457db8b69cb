"""The rules by which one operator becomes others, each in plain PyTorch, by family."""

import functools
from collections.abc import Iterable
from typing import Any

from etbackend import _compat
from etbackend._compat import OpOverload, exir
from etbackend.backend.operators import can_stay_whole
from etbackend.errors import EtBackendError, nearest
from etbackend.rewrites import (
    activations,
    arithmetic,
    convolutions,
    forms,
    gathers,
    integers,
    movement,
    norms,
    pools,
    products,
    reductions,
)
from etbackend.rewrites.authors import rewrite
from etbackend.rewrites.rule import Arguments, Rule

__all__ = ["BUILT_IN", "FAMILIES", "rewrite", "rules_for"]

_MODULES = (activations, arithmetic, norms, reductions, pools, products, convolutions, movement)
FAMILIES = {
    module: [value for value in vars(module).values() if isinstance(value, Rule)]
    for module in (*_MODULES, gathers, forms, integers)
}
BUILT_IN = [rule for rules in FAMILIES.values() for rule in rules]
LOSSY = {rule.name: rule for rule in BUILT_IN if rule.limit}


def named_lossy_rules(names: str | Iterable[str]) -> frozenset[Rule]:
    """Return the built-in rules that an author has named."""
    given = [names] if isinstance(names, str) else list(names)
    for name in given:
        if name not in list(LOSSY):
            raise EtBackendError(
                f"There is no lossy rule {name!r}.{nearest(str(name), LOSSY)} Choose from "
                f"{', '.join(LOSSY)}."
            )
    return frozenset(LOSSY[name] for name in given)


def _call(op: OpOverload, args: Arguments) -> Any:
    return op(**args)


def _decompose(op: OpOverload, args: Arguments) -> Any:
    named = {p.name: args.pop(p.name) for p in _compat.schema(op).arguments if p.kwarg_only}
    return exir.decompositions()[op](*args.values(), **named)


# Tracing a call anew turns numbers into tensors, and a view's one dynamic size into -1.
_RESPELLED = Rule(_call, is_general=True)
_DECOMPOSED = Rule(_decompose, is_general=True)


@functools.cache
def rules_for(op: OpOverload) -> tuple[Rule, ...]:
    """Return the built-in rules for an operator. One is what `to_edge` would make of it."""
    own = [rule for rule in BUILT_IN if str(op) in rule.operators]
    if can_stay_whole(op) and not str(op).endswith("_copy.default"):
        own.append(_DECOMPOSED)
    if forms.is_elementwise(op):
        own += [*forms.FOR_ELEMENTWISE, integers.as_table]
    return (_RESPELLED, *own)
