"""Whatever was released stays, and can still be called as it could then."""

import dataclasses
import inspect
import re

import api
import pytest
from support import ROOT

from etbackend.cli.arguments import parser
from etbackend.diagnostics import comparison, contents, narrowing, placements

RELEASED = (ROOT / "tests/golden/api.txt").read_text().splitlines()


def surface():
    for path, value in api.names():
        yield path + api.signature(value)
        if inspect.isclass(value):
            yield from (f"{path}.{n}{api.signature(m)}" for n, m in api.members(value).items())
    for module in (comparison, contents, narrowing, placements):  # What the reports hold.
        for name, value in vars(module).items():
            if dataclasses.is_dataclass(value) and value.__module__ == module.__name__:
                yield from (f"report {name}.{member}" for member in api.members(value))
    for command, sub in parser()._subparsers._group_actions[0].choices.items():
        for action in sub._actions:
            yield from (f"etbackend {command} {o}" for o in action.option_strings or [action.dest])


def parameters(line):
    """Return the positional and the keyword-only parameters."""
    positional, _, keywords = line.partition("(")[2].removesuffix(")").partition("*, ")
    return [re.findall(r"[^,\s][^,]*", part) for part in (positional, keywords)]


def still_works(old, new):
    (before, named_before), (now, named_now) = parameters(old), parameters(new)
    added = [*now[len(before) :], *(set(named_now) - set(named_before))]
    kept = now[: len(before)] == before and set(named_before) <= set(named_now)
    return kept and all("=" in parameter or "*" in parameter for parameter in added)


def test_the_released_api_still_works():
    current = {line.partition("(")[0]: line for line in surface()}
    for line in RELEASED:
        assert still_works(line, current[line.partition("(")[0]]), line


@pytest.mark.parametrize(
    ("new", "works"),
    [
        ("f(a, b=1, d=0, *, e=0, c=2)", True),
        ("f(a, d=0, b=1, *, c=2)", False),
        ("f(a, b=3, *, c=2)", False),
        ("f(a, b=1)", False),
        ("f(a, b=1, *, c=2, e)", False),
    ],
)
def test_what_counts_as_a_break(new, works):
    assert still_works("f(a, b=1, *, c=2)", new) == works
