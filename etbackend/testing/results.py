"""What conformance finds: one result for each case, and a report of many."""

import dataclasses
import json
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from etbackend import _text

MATCHED, NOT_DELEGATED, CANNOT_RUN, WRONG = "matched", "not delegated", "cannot run", "wrong"
OUTCOMES = (MATCHED, NOT_DELEGATED, CANNOT_RUN, WRONG)
MISMATCH, OWNERSHIP, ERROR, CRASH, HANG = "mismatch", "ownership", "error", "crash", "hang"
_FEW = 20
_LISTED = 40


@dataclass(frozen=True)
class Result:
    """The verdict on one case."""

    name: str
    outcome: str
    """`matched`, `not delegated`, `wrong`, or `cannot run`.

    A case cannot run if it fails without the backend too, or if the backend's hardware is absent.
    """
    fault: str | None = None
    """For a wrong case: `mismatch`, `ownership`, `error`, `crash` or `hang`."""
    detail: str = ""
    delegates: int = 0
    host_operators: tuple[str, ...] = ()
    log: str = ""
    """For a wrong case: the traceback, and what the process printed."""
    reached: tuple[str, ...] = ()
    """The declarations that it put to the test, such as `linear+relu/INT8`."""

    def __str__(self) -> str:
        verdict = f"{self.name}: {self.fault or self.outcome}"
        return f"{verdict}: {' '.join(self.detail.split())}" if self.detail else verdict


@dataclass(frozen=True)
class Report:
    """The results of one backend, by one route."""

    backend: str
    route: str
    native: bool
    results: tuple[Result, ...]
    unreached: tuple[str, ...] = ()
    """The declarations that no case put to the test."""

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(result.outcome for result in self.results)
        return {outcome: found[outcome] for outcome in OUTCOMES}

    @property
    def wrong(self) -> tuple[Result, ...]:
        return tuple(result for result in self.results if result.outcome == WRONG)

    @property
    def passed(self) -> bool:
        """Whether nothing is wrong, and at least one in twenty of the cases that ran matched.

        To delegate next to nothing proves next to nothing.
        """
        matched, left = self.counts[MATCHED], self.counts[NOT_DELEGATED]
        return not self.wrong and matched > 0 and _FEW * matched >= matched + left

    def to_json(self) -> str:
        data = {"passed": self.passed, "counts": self.counts, **dataclasses.asdict(self)}
        return json.dumps(data, indent=2)

    def __str__(self) -> str:
        groups: dict[str, Counter[str]] = {}
        for result in self.results:
            groups.setdefault(result.name.partition("/")[0], Counter())[result.outcome] += 1
        rows = [[group, *(found[o] or "." for o in OUTCOMES)] for group, found in groups.items()]
        runtime = "native runtime, " if self.native else ""
        lines = [
            f"{self.backend} ({runtime}route {self.route})",
            _text.table([["", *OUTCOMES], *rows, ["total", *self.counts.values()]]),
        ]
        if self.wrong:
            faults = Counter(result.fault for result in self.wrong)
            lines.append(f"\nWrong ({', '.join(f'{n} {fault}' for fault, n in faults.items())}):")
            lines += (f"  {result}" for result in self.wrong)
        elif not self.passed and (matched := self.counts[MATCHED]):
            lines.append(
                f"\nOnly {matched} of {matched + self.counts[NOT_DELEGATED]} cases were delegated "
                "and run, which is too few for a pass. Name the groups that the backend should "
                "take, or see in `etbackend explain` why it refuses the others."
            )
        elif not self.passed:
            lines.append("\nNo case was delegated and run, so this says nothing about the backend.")
            reasons = Counter(each.detail for each in self.results if each.outcome == CANNOT_RUN)
            for reason, count in reasons.most_common(1):
                lines.append(f"{_text.count(count, 'case')} cannot run: {reason}")
        return "\n".join([*lines, *self._unreached()])

    def _unreached(self) -> Iterator[str]:
        if self.unreached:
            yield f"\nNo case reached {_text.count(len(self.unreached), 'declaration')}:"
        by_scheme = defaultdict(list)
        for name in self.unreached:
            operators, _, scheme = name.partition("/")
            by_scheme[scheme].append(operators)
        for scheme, names in by_scheme.items():
            more = (
                f" and {len(names) - _LISTED} more, which --json lists" if names[_LISTED:] else ""
            )
            text = f"in {scheme}: {', '.join(names[:_LISTED])}{more}"
            yield textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="    ")
