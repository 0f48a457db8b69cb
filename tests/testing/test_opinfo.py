"""The suite that is made from a backend's declarations, and a seeded slice of it."""

import random
from importlib.metadata import version
from pathlib import Path

import pytest

from etbackend.named_backend import NamedBackend
from etbackend.testing import Conformance, suites

pytestmark = pytest.mark.slow

BACKENDS = Path(__file__).with_name("faulty_backends.py")
# Each of these goes wrong in ExecuTorch's own kernels.
HARD = ["remainder.Scalar/int32", "gt.Scalar/bfloat16", "mean.dim/float32-long"]
HARD += ["flip/float32-channels_last", "cumsum/bfloat16-long"]


@pytest.mark.parametrize(
    ("backend", "native"),
    [pytest.param("sample", False, marks=pytest.mark.once), ("sample", True), ("host", False)],
)
def test_a_seeded_slice(backend, native):
    draw = random.Random(f"{version('executorch')} {backend} {native}")
    every = [
        name for name in suites.cases("opinfo", NamedBackend(backend)) if name.endswith("/float16")
    ]
    with Conformance(backend, native=native) as conformance:
        report = conformance.check("opinfo", [*HARD, *draw.sample(every, 4)])
    assert not report.wrong, report
    assert all(result.outcome == "matched" for result in report.results if result.name in HARD)


@pytest.mark.once
def test_cases_follow_the_declarations_and_find_planted_faults():
    with Conformance(f"{BACKENDS}:Careless") as conformance:
        groups = {name.partition("/")[0] for name in conformance.names("opinfo")}
        assert groups == {"flip", "maximum", "sum.dim_IntList"}
        assert conformance.run("maximum/int32").outcome == "not delegated"
        assert conformance.run("flip/float32").outcome == "matched"
        for name, detail in [
            ("flip/float32-channels_last", "call 1, result 0 of aten.flip.default(float32["),
            ("maximum/float32", "not nan"),
            ("sum.dim_IntList/bfloat16-long", "512, 1024]"),
        ]:
            result = conformance.run(name)
            assert result.fault == "mismatch" and detail in result.detail, result
