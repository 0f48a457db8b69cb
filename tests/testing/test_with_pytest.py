"""`conformance_test`, as a backend's own test file uses it."""

import pytest
from speed import script

from etbackend import Backend, op, serialization
from etbackend.sample import SampleBackend
from etbackend.testing import conformance_test

pytestmark = [pytest.mark.slow, pytest.mark.once]


class OnlyMul(Backend):
    """Defined in a test file, which pytest imports under a name that is on no path."""

    def __init__(self, prefix):
        self.prefix = prefix

    @op("mul.Tensor")
    def mul(self, node):
        return node

    def compile(self, graph):
        return self.prefix + serialization.write(graph)

    def load(self, blob, weights):
        return SampleBackend().load(blob[len(self.prefix) :], weights)


CASES = ["shared_two_partitions", "counter", "multiply_f32_bcast_first"]
test_an_instance = conformance_test(OnlyMul(b"mul"), "all", CASES, must_delegate=CASES)


def test_what_passes_fails_and_is_skipped(tmp_path, request):
    backend = f"{request.path.with_name('faulty_backends.py')}:Faulty"
    only = ["strided", "dtype_int64", "stray_from_numpy", "stray_in_object"]
    (tmp_path / "test_it.py").write_text(
        "from etbackend.testing import conformance_test\n"
        f"test_it = conformance_test({backend!r}, only={only}, must_delegate='stray_in_object')\n"
    )
    done = script("-m", "pytest", "-v", cwd=tmp_path)
    for line in (
        "[layout/strided] PASSED",
        "[layout/dtype_int64] FAILED",
        "[stray/stray_from_numpy] SKIPPED",
        "[stray/stray_in_object] FAILED",
        "about to abort",
    ):
        assert line in done.stdout
