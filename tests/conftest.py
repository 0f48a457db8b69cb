import gc
import sys

import pytest
import speed

# The runtime has room for 16 ids, and ExecuTorch takes five. Any process may get any of the tests.
IDS = {"SampleBackend", "AnyChip", "Buggy", "Chip", "CliWrongTanh", "LiteRtBackend", "Negator"}
IDS |= {"OnnxBackend", "Recording", "Scripted", "Twenty"}


def pytest_pycollect_makemodule():
    seed()  # For the tensors that a module makes as it is imported.


@pytest.fixture(autouse=True)
def seeded():
    seed()


@pytest.fixture(autouse=True)
def with_shared_ids():
    def registered():
        return set(getattr(sys.modules.get("etbackend.runtime.bridge"), "registered", ()))

    before = registered()
    yield
    assert registered() - before <= IDS, "Give the backend one of the ids in conftest.py."


def seed():
    import torch  # Not at the top: the process that hands out the tests has no use for it.

    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def without_fixed_costs():
    speed.tune_torch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("etbackend.testing.conformance._launch", speed.launch_supervisor)
        yield
    gc.unfreeze()  # Or extension modules report leaks at exit.
