"""Which cases there are, and choosing among them by name."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from etbackend.errors import EtBackendError, nearest

if TYPE_CHECKING:
    from etbackend.named_backend import NamedBackend
    from etbackend.testing.case import Builder

SUITES = ("default", "ownership", "schemes", "operators", "all", "opinfo")
"""The sets of cases. `default` is `ownership` and `schemes`, and `all` has `operators` too."""
_NOT_FLOAT32 = ("layout/dtype_float16", "layout/dtype_float64")  # Nothing in them is quantized.


def cases(suite: str, target: "NamedBackend | None", quantize: bool = True) -> dict[str, "Builder"]:
    """Return a suite's cases, each under a name of the form `group/case`."""
    from etbackend.testing import operator_suite, opinfo_suite, scheme_suite
    from etbackend.testing.cases import CASES

    if suite not in SUITES:
        raise EtBackendError(f"There is no suite {suite!r}. Choose from {', '.join(SUITES)}.")
    found: dict[str, Builder] = {}
    if suite in ("default", "ownership", "all"):
        found |= CASES
    if suite not in ("ownership", "operators") and target and quantize:
        found |= scheme_suite.cases(target)
    if suite in ("operators", "all"):
        found |= operator_suite.cases()
    if suite == "opinfo":
        rules = target.rules() if target else None
        operators = rules.operators if rules else frozenset()
        found |= opinfo_suite.cases(operators, operators - rules.in_float if rules else operators)
    return found


def is_opinfo(name: str) -> bool:
    """Tell an OpInfo case by the dtype in its name, without the slow import of that suite."""
    return bool(re.search(r"/((u?int|b?float|complex)\d+|bool)(-\w+)?$", name))


def find(name: str, target: "NamedBackend | None" = None) -> "Builder":
    known: dict[str, Builder] = {}
    for suite in ("opinfo",) if is_opinfo(name) else ("default", "operators"):
        if name in (known := known | cases(suite, target)):
            return known[name]
    raise EtBackendError(f"There is no case {name!r}.{nearest(name, known)}")


def select(names: Sequence[str], only: str | Iterable[str]) -> list[str]:
    """Return the names that match a group, a case or a shell pattern in `only`."""
    chosen: set[str] = set()
    for wanted in [only] if isinstance(only, str) else only:
        found = [name for name in names if fnmatch.filter(_spellings(name), wanted)]
        if not found:
            known = {spelling for name in names for spelling in _spellings(name)[1:]}
            raise EtBackendError(
                f"No case in this suite matches {wanted!r}.{nearest(wanted, known)} "
                "Give a group, a case or a pattern, and check which suite it is in."
            )
        chosen.update(found)
    return [name for name in names if name in chosen]


def names(
    suite: str,
    only: str | Iterable[str] = (),
    target: "NamedBackend | None" = None,
    quantize: bool = True,
) -> list[str]:
    every = list(cases(suite, target, quantize))
    chosen = select(every, only) if only else every
    rules = target.rules() if target else None
    if suite == "default" and not only and rules and rules.schemes and not rules.has_floats:
        chosen = [name for name in chosen if name not in _NOT_FLOAT32]
    return [name for name in chosen if suite != "opinfo" or _has_calls(name, target)]


def _has_calls(name: str, target: "NamedBackend | None") -> bool:
    """Not every operator has empty or four-dimensional samples, and only a search can tell."""
    is_variant = name.endswith(("-empty", "-channels_last"))
    return not is_variant or bool(cases("opinfo", target)[name]().labels)


def _spellings(name: str) -> list[str]:
    group, _, case = name.partition("/")
    groups = [group, group.partition(".")[0]]
    as_declared = [each.replace("_copy", "") for each in groups]  # `to_edge` renames a view.
    return [name, *groups, *as_declared, case, case.partition("-")[0]]
