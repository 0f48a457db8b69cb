"""Which cases there are, and choosing among them by name."""

import fnmatch
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from etbackend.errors import EtBackendError, nearest

if TYPE_CHECKING:
    from etbackend.testing.case import Builder

SUITES = ("ownership", "operators", "all")
"""The sets of cases."""


def cases(suite: str) -> dict[str, "Builder"]:
    """Return a suite's cases, each under a name of the form `group/case`."""
    from etbackend.testing import operator_suite
    from etbackend.testing.cases import CASES

    if suite not in SUITES:
        raise EtBackendError(f"There is no suite {suite!r}. Choose from {', '.join(SUITES)}.")
    ownership = CASES if suite != "operators" else {}
    operators = operator_suite.cases() if suite != "ownership" else {}
    return {**ownership, **operators}


def find(name: str) -> "Builder":
    for suite in ("ownership", "operators"):
        if name in (known := cases(suite)):
            return known[name]
    raise EtBackendError(f"There is no case {name!r}.{nearest(name, cases('all'))}")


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


def names(suite: str, only: str | Iterable[str] = ()) -> list[str]:
    every = list(cases(suite))
    return select(every, only) if only else every


def _spellings(name: str) -> list[str]:
    group, _, case = name.partition("/")
    return [name, group, case, case.partition("-")[0]]
