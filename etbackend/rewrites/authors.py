"""`@rewrite`: the rules that a backend's author writes."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from etbackend.backend.operators import Operator, resolve
from etbackend.errors import EtBackendError
from etbackend.rewrites.rule import Rule

Function = TypeVar("Function", bound=Callable[..., Any])
_MARK = "__etbackend_rewrites__"


def rewrite(
    *operators: Operator, tolerance: float | None = None, finite_only: bool = False
) -> Callable[[Function], Function]:
    """Declare that the decorated function computes these operators from others, in plain PyTorch.

    Put it on a method of a `Backend` or a partitioner, or pass it in the partitioner's `rewrites`.
    With `legalize`, it is tried before the built-in rules. It takes the operator's arguments, and
    may return `NotImplemented` or `Unsupported(reason)` to pass a call over.

    Args:
        operators: Overloads, packets or names.
        tolerance: How far it may be from the operator, as in `compare`.
        finite_only: State that the operator never meets an infinity or a NaN, at which the
            function may then differ from it.
    """
    if not operators or inspect.isfunction(operators[0]):
        raise EtBackendError('@rewrite needs at least one operator, as in @rewrite("aten.silu").')
    names = resolve(operators)

    def decorate(function: Function) -> Function:
        plain = getattr(function, "__func__", function)
        rule = Rule(plain, names, tolerance=tolerance, finite_only=finite_only, is_authors=True)
        vars(plain)[_MARK] = (*getattr(plain, _MARK, ()), rule)
        return function

    return decorate


def rules_of(owner: object) -> list[Rule]:
    """Return the rules among the methods of a backend or a partitioner, a subclass's first."""
    members: dict[str, Any] = {}
    for base in type(owner).__mro__:
        members |= {name: value for name, value in vars(base).items() if name not in members}
    found = []
    for name, member in members.items():
        for rule in getattr(getattr(member, "__func__", member), _MARK, ()):
            first = next(iter(inspect.signature(rule.function).parameters), "")
            takes_no_self = inspect.isfunction(member) and first != "self"
            found.append(rule if takes_no_self else replace(rule, function=getattr(owner, name)))
    return found


def rules_in(functions: Iterable[Callable[..., Any]]) -> list[Rule]:
    found = []
    for function in [functions] if callable(functions) else functions:
        if not hasattr(function, _MARK):
            raise EtBackendError(
                f"{function!r} is not a rule. Decorate it with @rewrite(operator)."
            )
        found += [replace(rule, function=function) for rule in getattr(function, _MARK)]
    return found
