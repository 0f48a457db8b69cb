"""The cases that are made from a backend's schemes."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from quantization.npus import chip, with_tables

from etbackend.named_backend import NamedBackend
from etbackend.quantization import INT8, Integers, Scheme
from etbackend.testing import Conformance, check, scheme_probes, suites
from etbackend.testing.opinfo_calls import Call

CHIPS = Path(__file__).with_name("faulty_chips.py")


def test_each_operator_has_a_case_for_each_scheme():
    target = NamedBackend(with_tables())
    names = suites.names("schemes", (), target)
    assert len(names) == 2 * 19 + 2 + 4 + 2 * 2
    assert suites.select(names, ["permute", "TABLE/INT16", "RESCALE/*from*"]) == [
        "permute_copy/INT8-shared",
        "permute_copy/INT16-shared",
        "TABLE/INT16",
        "RESCALE/INT8-from-INT16",
        "RESCALE/INT16-from-INT8",
    ]
    default = suites.names("default", (), target)
    assert default[-len(names) :] == names and len(default) == 98 + len(names)
    assert not suites.names("schemes", (), target, quantize=False)


def test_schemes_of_ones_own_have_names_of_their_own():
    twelve = Integers(12, symmetric=True)
    schemes = [Scheme(twelve), Scheme(twelve, Integers(6, per="channel")), INT8, INT8.fixed(1, 0)]
    names = suites.names("schemes", "sigmoid", NamedBackend(chip("sigmoid", schemes=schemes)))
    assert [name.partition("/")[2] for name in names] == ["a12s", "a12sw6c", "INT8", "INT8-fixed"]


@pytest.mark.parametrize("shape", [(), (1, 1)])
def test_a_call_whose_operands_cannot_shrink_is_not_cut_down(shape):
    call = Call(torch.ops.aten.expand_copy.default, (torch.ones(shape), [40, 40]), {})
    assert scheme_probes._cut_down(call) is None


@pytest.mark.slow
@pytest.mark.once
def test_a_sound_chip_passes_and_is_told_what_was_not_reached():
    report = check(f"{CHIPS}:Sound", "schemes")
    assert report.passed and report.counts["not delegated"] == 1, report
    assert report.unreached == ("minimum/INT8", "sin/float")
    assert str(report).endswith("2 declarations:\n  in INT8: minimum\n  in float: sin")


@pytest.mark.slow
@pytest.mark.once
def test_each_kind_of_case_finds_its_own_fault():
    report = check(
        f"{CHIPS}:Faulty", "schemes", ["linear", "TABLE", "RESCALE", "masks", "state", "mul"]
    )
    assert {result.name: result.fault for result in report.wrong} == dict.fromkeys(
        ["TABLE/INT16", "RESCALE/INT8-from-INT16", "linear/WEIGHT_INTX", "linear/DYNAMIC_INTX"]
        + [f"{group}/{scheme}" for group in ("masks", "state") for scheme in ("INT8", "INT16")],
        "mismatch",
    )
    assert all("4 bits" in each.detail for each in report.wrong if "INTX" in each.name)


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "wrong", "words"),
    [
        ("PadsColumnsAsRows", "convolution/INT8", "padding=[2, 1]"),
        ("CountsThePadding", "avg_pool2d/INT8", "count_include_pad=False"),
        ("IgnoresTheEdge", "avg_pool2d/INT8", "ceil_mode=True"),
    ],
)
def test_each_option_of_a_window_is_tried(name, wrong, words):
    report = check(f"{CHIPS}:{name}", "schemes", ["convolution", "avg_pool2d"])
    assert [(each.name, each.fault) for each in report.wrong] == [(wrong, "mismatch")]
    assert words in report.wrong[0].detail


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("name", ["WithLittleMemory", "WithFewChannels", "WithAPickyCompiler"])
def test_a_chip_with_a_limit_gets_the_longest_sums_that_it_takes(name):
    report = check(f"{CHIPS}:{name}", "schemes", ["convolution", "linear"])
    assert [(each.name, each.fault) for each in report.results] == [
        ("convolution/INT16", "mismatch"),
        ("linear/INT16", "mismatch"),
    ]


@pytest.mark.slow
@pytest.mark.once
def test_large_samples_are_cut_down_and_what_cannot_fit_is_named():
    report = check(f"{CHIPS}:WithLittleMemory", "schemes", ["slice", "bmm"])
    assert [(each.outcome, each.host_operators) for each in report.results] == [("matched", ())] * 2
    assert report.unreached == ()
    report = check(f"{CHIPS}:WithNoMemory", "schemes", "bmm")
    (result,) = report.results
    assert result.outcome == "not delegated" and result.detail.endswith("it is full")
    assert report.unreached == ("bmm/INT16",)


@pytest.mark.slow
@pytest.mark.once
def test_a_check_that_raises_in_one_scheme_is_the_backends_fault():
    with Conformance(f"{CHIPS}:RaisesInItsCheck") as conformance:
        for _ in range(2):  # The second log has nothing of the first.
            result = conformance.run("add.Tensor/INT16")
            assert result.fault == "error" and "no such register" in result.detail
    assert result.log.count("KeyError") == 1 and "\0" not in result.log


@pytest.mark.slow
@pytest.mark.once
def test_no_case_is_in_a_dtype_that_an_operator_cannot_have():
    command = [sys.executable, "-m", "etbackend", "check", f"{CHIPS}:Sound", "--suite", "opinfo"]
    names = subprocess.check_output([*command, "--list"], text=True).split()
    kinds = {name.partition("/")[2].partition("-")[0] for name in names if name.startswith("add.")}
    assert kinds == {"float32", "INT8", "INT16"} and "sin/float16" in names


@pytest.mark.slow
@pytest.mark.once
def test_a_pipe_gets_each_result_as_it_comes_and_may_hang_up():
    command = [sys.executable, "-m", "etbackend", "check", f"{CHIPS}:Sound"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout.readline().endswith(": matched\n") and process.poll() is None
        process.stdout.close()
        assert process.wait() == 141 and "Traceback" not in process.stderr.read()
