"""Each kind of fault is found, is told from the others, and costs only its own case."""

import json
from pathlib import Path

import pytest

from etbackend.testing import Conformance, Report, Result

pytestmark = [pytest.mark.slow, pytest.mark.once]

BACKENDS = Path(__file__).with_name("faulty_backends.py")


@pytest.fixture(scope="module")
def faulty():
    with Conformance(f"{BACKENDS}:Faulty") as conformance:
        yield conformance


@pytest.fixture(scope="module")
def subtle():
    with Conformance(f"{BACKENDS}:ignoring_exclude") as conformance:
        yield conformance


@pytest.mark.parametrize(
    ("name", "fault", "detail", "log"),
    [
        ("stray/stray_attribute", "mismatch", "call 1, output 0: 9 of 9 elements differ", ""),
        ("layout/dtype_bool", "error", "KeyError: 'no such register'", "faulty_backends.py"),
        ("layout/dtype_int64", "crash", "killed by SIGABRT while running", "about to abort"),
        ("layout/channels_last", "crash", "exited with 3 while lowering", ""),
    ],
)
def test_a_fault_is_named_and_the_next_case_runs(faulty, name, fault, detail, log):
    result = faulty.run(name)
    assert (result.outcome, result.fault) == ("wrong", fault)
    assert detail in result.detail
    assert log in result.log
    assert faulty.run("layout/strided").outcome == "matched"


def test_a_hang_is_ended_and_shows_where_it_was():
    with Conformance(f"{BACKENDS}:Faulty", timeout=8) as conformance:
        result = conformance.run("layout/transposed")
        assert (result.fault, result.detail) == ("hang", "still running after 8 s")
        assert "faulty_backends.py" in result.log
        assert conformance.run("layout/strided").outcome == "matched"


def test_a_report_counts_the_outcomes_apart(faulty):
    report = faulty.check(only=["strided", "stray_attribute", "stray_from_numpy", "while_loop"])
    assert report.counts == {"matched": 1, "not delegated": 1, "cannot run": 1, "wrong": 1}
    assert not report.passed
    assert "Wrong (1 mismatch):\n  stray/stray_attribute: mismatch" in str(report)
    assert json.loads(report.to_json())["counts"] == report.counts


def test_delegating_nothing_is_not_a_pass(faulty):
    result = faulty.run("stray/stray_from_numpy")
    assert (result.outcome, result.host_operators) == ("not delegated", ("aten.add.Tensor",))
    assert not Report("Faulty", "lower", False, (result,)).passed


def test_delegating_next_to_nothing_is_not_a_pass():
    def report(matched, left):
        outcomes = ["matched"] * matched + ["not delegated"] * left + ["cannot run"] * 50
        return Report("Few", "lower", False, tuple(Result("a/b", each) for each in outcomes))

    assert report(5, 95).passed and report(1, 0).passed
    assert not report(1, 98).passed and "Only 1 of 99 cases" in str(report(1, 98))


def test_a_kernel_that_the_host_lacks_is_not_the_backends_fault(faulty):
    result = faulty.run("median/median_basic")
    assert result.outcome == "not delegated"
    assert "fails without the backend too" in result.detail


def test_a_model_that_pytorch_rejects_cannot_run(faulty):
    assert faulty.run("avgpool1d/avgpool1d_padding-2").outcome == "cannot run"


@pytest.mark.parametrize(
    ("name", "fault", "detail"),
    [
        ("layout/strided", "ownership", "y is stored 2 times"),
        ("sharing/shared_two_partitions", "ownership", "aten.sin.default was delegated"),
        ("state/counter", "mismatch", "call 2, output 0"),
        ("sharing/bias_read_directly", "error", "blob"),
    ],
)
def test_a_fault_that_one_call_in_one_process_would_hide(subtle, name, fault, detail):
    result = subtle.run(name)
    assert result.fault == fault
    assert detail in result.detail
