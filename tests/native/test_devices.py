"""A C++ runtime's options, hardware and errors, in both forms, in an application and in Python."""

import os
import re
from pathlib import Path

import pytest
import torch
from executorch.runtime import Runtime
from native_support import documented_bare_runtime, program_from, run
from support import Model

import etbackend
from etbackend import AutoTagPartitioner, Backend, EtBackendError, op
from etbackend.errors import IncompatibleBlobError, UnavailableError
from etbackend.runtime import build, get_options, load, native, register, set_options

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
X = torch.ones(4)
ID = "Negator"  # A process has room for 16 ids, so tests share them.


class Chip(Backend):
    def __init__(self, id, *sources, version=1):
        self.id, self.native_sources, self.blob_version = id, sources, version

    @op("neg")
    def negate(self, node): ...

    def compile(self, graph):
        return bytes([self.blob_version]) + graph.store(torch.tensor(-3.0)).encode()


def pte_for(id, version=1):
    partitioner = AutoTagPartitioner(Chip(id, version=version), compile_specs={"target": b"a\0b"})
    return etbackend.lower(Model(lambda m, x: -x), (X,), partitioner).to_executorch().buffer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One program with three runtimes, the first of them built as for a microcontroller."""
    folder = tmp_path_factory.mktemp("application")
    strict = ["-O0", "-fno-rtti", "-Wall", "-Wextra", "-Werror"]
    (folder / "bare").mkdir()
    bare = documented_bare_runtime(folder)
    objects = build.compile_objects(
        [bare], folder / "bare", [*strict, "-fno-exceptions"], [native.SDK]
    )
    others = [HERE / "throwing_runtime.cpp", HERE / "released_runtime.cpp"]
    objects += build.compile_objects(others, folder, strict, [native.SDK])
    program_from("run_with_options.cpp", folder, *objects, "-pthread")
    return folder


def answers(folder, id, steps, version=1, **environment):
    (folder / "model.pte").write_bytes(pte_for(id, version))
    words = [word for step in steps for word in step.split(" ")]
    command = folder / "program", id, folder / "model.pte", *words
    return run(*command, env=os.environ | environment).split()


def check(folder, id, wanted, **options):
    steps, _ = zip(*wanted, strict=True)
    assert list(zip(steps, answers(folder, id, steps, **options), strict=True)) == wanted


def test_the_bare_form_uses_no_exceptions_no_rtti_and_no_heap(folder):
    symbols = run("nm", "--demangle", folder / "bare/0.o")
    assert "register_backend" in symbols
    assert not re.findall(r"__cxa_(?!pure)|_Unwind|typeinfo|U operator new|U \w*alloc", symbols)


@pytest.mark.parametrize(
    ("id", "key", "results"),
    [("MyBackend", "gain", ["-3", "-6", "-15"]), ("Throwing", "cores", ["5", "6", "9"])],
)
def test_an_application_sets_options_both_ways(folder, id, key, results):
    refused = [
        (f"{way} {key}=9,{bad}", "InvalidArgument")
        for way in ("set", "load")
        for bad in ("unknown=1", f"{key}=text", f"{'k' * 64}=1")
    ]
    wanted = [("load ", results[0]), (f"set {key}=2", "Ok"), *refused, (f"get {key}", "2")]
    wanted += [(f"load {key}=5", results[2]), ("load ", results[1])]
    check(folder, id, [*wanted, ("get unknown", "InvalidArgument")])
    check(folder, id, [("load ", "NotFound")], WHY_UNAVAILABLE="It is off.")


def test_a_released_runtime_compiles_and_refuses_every_option(folder):
    steps = ["set cores=1", "load cores=1", "get cores", "load "]
    *refusals, result = answers(folder, "Released", steps)
    assert refusals == ["InvalidArgument"] * 3 and result.lstrip("-").isdigit()


def test_an_application_gets_a_code_whatever_is_thrown(folder):
    wanted = [
        ("load fault=load:new", "DelegateInvalidCompatibility"),
        *((f"load fault=load:{fault}", "InvalidProgram") for fault in ("int", "fail", "null")),
        *((f"load fault=execute:{fault}", "run:InvalidArgument") for fault in ("int", "fail")),
        *((f"load fault=destroy:{fault}", "5") for fault in ("int", "fail")),
        *((f"load fault={place}:exit", "exited") for place in ("load", "execute")),
    ]
    check(folder, "Throwing", wanted)
    check(folder, "Throwing", [("load ", "NotFound")], WHY_UNAVAILABLE="check:int")
    check(folder, "MyBackend", [("load ", "DelegateInvalidCompatibility")], version=2)


def test_python_reaches_the_options_and_the_errors_of_the_throwing_form(monkeypatch):
    register(Chip(ID, HERE / "throwing_runtime.cpp"), native=True)
    pte, stock = pte_for(ID), Runtime.get().backend_registry
    assert get_options(ID) == {"cores": 1, "fault": "", "negative": False}
    set_options(ID, {"cores": 2})
    programs = load(pte), load(pte, options={ID: {"cores": 5, "negative": True}})
    torch.testing.assert_close([program(X) for program in programs], [X + 5, X - 8])
    if hasattr(stock, "set_option"):
        stock.set_option(ID, {"cores": 7})
        torch.testing.assert_close(load(pte)(X), X + 10)
    set_options(ID, {"cores": 1})
    for options, error, message in [
        ({"core": 2}, EtBackendError, "Did you mean 'cores'"),
        ({"fault": "load:new"}, IncompatibleBlobError, "It is too new"),
        ({"fault": "load:null"}, EtBackendError, "returned no delegate"),
        ({"fault": "load:int"}, EtBackendError, "not a std::exception"),
        ({"fault": "execute:int"}, EtBackendError, "not a std::exception"),
    ]:
        with pytest.raises(error, match=message):
            load(pte, options={ID: options})(X)
    with pytest.raises(ZeroDivisionError):  # It is destroyed, and fails, as this propagates.
        [load(pte, options={ID: {"fault": "destroy:int"}}), 1 / 0]

    assert stock.is_available(ID)
    for reason, message in [("The fan is off.", "The fan is off"), ("check:fail", "It failed")]:
        monkeypatch.setenv("WHY_UNAVAILABLE", reason)
        assert not stock.is_available(ID)
        with pytest.raises(UnavailableError, match=f"not available here: {message}"):
            load(pte)


def test_python_runs_the_bare_form(tmp_path):
    (driver := tmp_path / "driver.cpp").write_text("bool chip_answers() { return true; }")
    register(Chip(ID, documented_bare_runtime(tmp_path), driver), native=True)
    torch.testing.assert_close(load(pte_for(ID), options={ID: {"gain": 2}})(X), -6 * X)
    with pytest.raises(IncompatibleBlobError, match="Update the firmware"):
        load(pte_for(ID, version=2))
