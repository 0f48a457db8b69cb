import gc

import pytest
import speed


def pytest_pycollect_makemodule():
    seed()  # For the tensors that a module makes as it is imported.


@pytest.fixture(autouse=True)
def seeded():
    seed()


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
