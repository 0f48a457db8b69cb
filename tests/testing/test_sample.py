"""The sample backend passes every ownership case, by every route."""

import pytest

from etbackend.testing import ROUTES, Conformance
from etbackend.testing.cases import CASES

ARITHMETIC = {f"aten.{name}.Tensor" for name in ("add", "sub", "mul", "div")} | {
    f"aten.{name}.default" for name in ("addmm", "mm", "bmm", "linear", "convolution")
}


@pytest.fixture(scope="module", params=ROUTES)
def route(request):
    return request.param


@pytest.fixture(scope="module")
def conformance(route):
    with Conformance("etbackend.partitioners:SamplePartitioner", route=route) as running:
        yield running


@pytest.mark.parametrize("name", CASES)
def test_case(conformance, route, name):
    case, result = CASES[name](), conformance.run(name)
    allowed = {"matched"}
    if case.may_stay_on_host:
        allowed.add("not delegated")
    if case.may_refuse or (case.needs_lower and route != "lower"):
        allowed.add("cannot run")
    assert result.outcome in allowed, f"{result}\n{result.log}"
    # This is no excuse for the sample: the fault would be in lower() or in the host's part.
    assert "without the backend" not in result.detail
    assert not set(result.host_operators) & (ARITHMETIC - set(case.host_ops))
