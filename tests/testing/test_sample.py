"""The sample backend passes every ownership case, by every route."""

from contextlib import ExitStack
from functools import cache
from importlib.metadata import version

import pytest

from etbackend.testing import ROUTES, Conformance
from etbackend.testing.cases import CASES

pytestmark = pytest.mark.slow

ARITHMETIC = {f"aten.{name}.Tensor" for name in ("add", "sub", "mul", "div")} | {
    f"aten.{name}.default" for name in ("addmm", "mm", "bmm", "linear", "convolution")
}


def runs():
    """Unless asked for them all, run each case by one route, on one of the two versions."""
    minor = int(version("executorch").split(".")[1])
    for turn, route in enumerate(ROUTES):
        for number, name in enumerate(CASES):
            is_due = number % len(ROUTES) == turn and number % 2 == minor % 2
            marks = () if is_due else pytest.mark.exhaustive
            yield pytest.param(route, name, marks=marks)


@pytest.fixture(scope="module")
def conformances():
    with ExitStack() as stack:
        partitioner = "etbackend.partitioners:SamplePartitioner"
        yield cache(lambda route: stack.enter_context(Conformance(partitioner, route=route)))


@pytest.mark.parametrize(("route", "name"), list(runs()))
def test_case(conformances, route, name):
    case, result = CASES[name](), conformances(route).run(name)
    allowed = {"matched"}
    if case.may_stay_on_host:
        allowed.add("not delegated")
    if case.may_refuse or (case.needs_lower and route != "lower"):
        allowed.add("cannot run")
    assert result.outcome in allowed, f"{result}\n{result.log}"
    # This is no excuse for the sample: the fault would be in lower() or in the host's part.
    assert "without the backend" not in result.detail
    assert not set(result.host_operators) & (ARITHMETIC - set(case.host_ops))
