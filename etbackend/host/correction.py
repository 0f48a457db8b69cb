"""A correction: a rule for the calls that one of the host's kernels gets wrong."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from etbackend._compat import pytree
from etbackend.backend.operators import resolve
from etbackend.rewrites.rule import Arguments, Rule


class Case(NamedTuple):
    """One call, with tensors that may be fakes."""

    named: Arguments
    result: Tensor
    """The first one."""

    @property
    def args(self) -> list[Any]:
        return list(self.named.values())

    @property
    def is_complex(self) -> bool:
        leaves = pytree.tree_leaves([self.result, self.args])
        return any(isinstance(x, Tensor) and x.is_complex() for x in leaves)

    @property
    def in_floats(self) -> bool:
        return self.result.is_floating_point() and not self.is_complex

    @property
    def in_integers(self) -> bool:
        return not self.result.is_floating_point() and not self.is_complex


@dataclass(frozen=True, eq=False)
class Correction:
    rule: Rule
    when: Callable[[Case], object]
    """Whether the kernel gets a call wrong. It must not guard on a dynamic size."""
    settings: Callable[[Case], dict[str, Any]] = lambda case: {}
    """Further keyword arguments for the rule, which follow from the bounds of dynamic sizes."""
    needs_kernel: bool = True
    """Whether the rule may still call the operator itself."""

    def for_case(self, case: Case) -> Rule:
        """Return the rule with its settings."""
        return replace(self.rule, function=partial(self.rule.function, **self.settings(case)))


def correction(
    *operators: str, when: Callable[[Case], object] = lambda case: True, **options: Any
) -> Callable[[Callable[..., Any]], Correction]:
    """Make a correction of a function that takes its operator's arguments."""
    return lambda function: Correction(Rule(function, resolve(operators)), when, **options)
