"""The sample backend passes every ownership case, by every route."""

from contextlib import ExitStack
from functools import cache

import pytest

from etbackend.testing import ROUTES, Conformance
from etbackend.testing.cases import CASES

pytestmark = pytest.mark.slow

ARITHMETIC = {f"aten.{name}.Tensor" for name in ("add", "sub", "mul", "div")} | {
    f"aten.{name}.default" for name in ("addmm", "mm", "bmm", "linear", "convolution")
}


@pytest.fixture(scope="module")
def conformances():
    with ExitStack() as stack:
        partitioner = "etbackend.partitioners:SamplePartitioner"
        yield cache(lambda route: stack.enter_context(Conformance(partitioner, route=route)))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("route", ROUTES)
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
