"""What Windows is told, and what works there, as far as Linux can show."""

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from support import python

import etbackend
from etbackend import EtBackendError
from etbackend.sample import SampleBackend

# torch and ExecuTorch have their own ways on Windows, so they are imported first.
WITHOUT_POSIX = """
import os, signal, sys, torch, executorch.exir, executorch.runtime
torch.export.export(torch.nn.ReLU(), (torch.ones(1),))
for name in "fork register_at_fork pread pwrite getuid fchmod killpg setsid sysconf".split():
    delattr(os, name)
del signal.SIGUSR1, signal.SIGKILL
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))

import etbackend, etbackend.testing
from etbackend.cli import main
from etbackend.partitioners import SamplePartitioner
torch.manual_seed(0)
model = torch.nn.Linear(1024, 1024)  # Large enough for its weight to go through a file.
etbackend.save(etbackend.lower(model, (torch.ones(1, 1024),), SamplePartitioner()), "model.pte")
sys.exit(main(["inspect", "model.pte"]))
"""


@pytest.mark.slow
@pytest.mark.once
def test_importing_lowering_and_saving_need_nothing_of_posix(tmp_path):
    done = python("-c", WITHOUT_POSIX, cwd=tmp_path)
    assert done.returncode == 0 and "weight: float32[1024, 1024]" in done.stdout, done.stderr
    torch.manual_seed(0)
    model, x = torch.nn.Linear(1024, 1024), torch.randn(1, 1024)
    etbackend.runtime.register(SampleBackend())
    torch.testing.assert_close(etbackend.runtime.load(tmp_path / "model.pte")(x), model(x))


def test_running_a_backend_is_refused_with_the_reason(monkeypatch):
    class Unregistered(SampleBackend): ...

    model, x = torch.nn.ReLU(), torch.ones(2)
    lowered = etbackend.lower(model, (x,), SamplePartitioner())
    other = etbackend.lower(model, (x,), etbackend.AutoTagPartitioner(Unregistered()))
    monkeypatch.setattr("platform.system", lambda: "Windows")
    for attempt in (
        lambda: etbackend.runtime.register(SampleBackend()),
        lambda: etbackend.runtime.register(SampleBackend(), native=True),
        lambda: etbackend.runtime.load(other.to_executorch().buffer),
        lambda: etbackend.compare(model, lowered, (x,), native=True),
        lambda: etbackend.testing.check("sample"),
    ):
        with pytest.raises(EtBackendError, match=r"on Windows.* under WSL"):
            attempt()
