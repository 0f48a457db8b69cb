"""Naming cases and backends."""

import sys

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from support import Foreign

from etbackend import AutoTagPartitioner, EtBackendError
from etbackend.named_backend import NamedBackend
from etbackend.sample import SampleBackend
from etbackend.testing import Conformance, operator_suite, suites


def test_the_suites_are_whole_and_share_no_name():
    assert [len(suites.names(s)) for s in ("ownership", "operators", "all")] == [100, 937, 1037]


@pytest.mark.parametrize("name", ["stray/stray_global", "conv2d/conv2d_dtype"])
def test_a_case_is_the_same_each_time_and_shares_nothing(name):
    first, second = suites.find(name)(), suites.find(name)()
    assert first.model is not second.model
    assert first.calls[0][0] is not second.calls[0][0]
    assert torch.equal(first.model(*first.calls[0]), second.model(*second.calls[0]))


def test_cases_are_chosen_by_group_name_or_pattern():
    names = ["a/x", "a/y-1", "a/y-2", "b/x", "b/z"]
    assert suites.select(names, "b") == ["b/x", "b/z"]
    assert suites.select(names, ["z", "y"]) == ["a/y-1", "a/y-2", "b/z"]
    assert suites.select(names, ["*/x"]) == ["a/x", "b/x"]
    with pytest.raises(EtBackendError, match="Did you mean 'state'"):
        suites.names("ownership", "stat")


def test_a_package_that_the_operator_suite_lacks_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("executorch.backends.test")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "pytest", None)
    with pytest.raises(EtBackendError, match=r"imports 'pytest'.*Install it with pip"):
        operator_suite.cases.__wrapped__()


@pytest.mark.parametrize(
    ("given", "backend_id", "can_exclude"),
    [
        ("sample", "SampleBackend", True),
        ("etbackend.sample:SampleBackend", "SampleBackend", True),
        ("etbackend.sample.SampleBackend", "SampleBackend", True),
        (SampleBackend(), "SampleBackend", True),
        (SamplePartitioner, "SampleBackend", True),
        (SamplePartitioner(), "SampleBackend", False),
        (Foreign, "Foreign", True),
    ],
)
def test_ways_to_name_a_backend(given, backend_id, can_exclude):
    target = NamedBackend(given)
    assert isinstance(target.partitioner(), AutoTagPartitioner)
    assert (target.partitioner().backend_id, target.can_exclude) == (backend_id, can_exclude)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("sampel", "Did you mean 'sample'"),
        ("absent_module:Backend", "Cannot import 'absent_module'"),
        ("absent.py:Backend", "There is no file"),
        ("backend.py", "names no object"),
        ("etbackend.sample:SampleBacken", "Did you mean 'SampleBackend'"),
        ("os:sep", "gives a str"),
        (AutoTagPartitioner, "If it needs arguments"),
    ],
)
def test_ways_to_misname_a_backend(given, message):
    with pytest.raises(EtBackendError, match=message):
        NamedBackend(given)


def test_an_exclusion_is_never_dropped():
    with pytest.raises(EtBackendError, match="cannot be told to exclude"):
        NamedBackend(SamplePartitioner()).partitioner(["sin"])


@pytest.mark.parametrize(
    "options", [{"route": "fast"}, {"timeout": 0}, {"tolerance": -1}, {"tolerance": float("nan")}]
)
def test_bad_options(options):
    with pytest.raises(EtBackendError, match=next(iter(options))):
        Conformance("sample", **options)


def test_a_backend_that_no_other_process_can_import():
    class Local(SampleBackend):
        pass

    with pytest.raises(EtBackendError, match="top level of a module"):
        Conformance(Local)
