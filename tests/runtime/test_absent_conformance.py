"""What conformance says of a backend whose hardware is absent."""

import pytest

from etbackend import Unsupported
from etbackend.backend import hardware_check
from etbackend.cli import main
from etbackend.sample import SampleBackend


class Unplugged(SampleBackend):
    @hardware_check
    def find(self):
        return Unsupported("the board is unplugged")


@pytest.mark.slow
@pytest.mark.once
def test_its_cases_cannot_run_and_that_is_no_pass(capfd):
    assert main(["check", f"{__file__}:Unplugged", "stray/stray_attribute"]) == 1
    printed = capfd.readouterr().out
    assert "1 case cannot run: Unplugged is not available here: the board is unplugged" in printed
    assert "Wrong" not in printed
