"""State that methods share, which the runtime of a backend keeps for them."""

import copy

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from executorch.extension.pybindings.portable_lib import (
    _load_for_executorch,
    _load_for_executorch_from_buffer,
)
from support import ROOT, Model, host_tensors, load
from torch import nn

import etbackend
from etbackend import EtBackendError
from etbackend.sample import SampleBackend

X = torch.arange(4.0)
METHODS = dict.fromkeys(["add", "read", "set"], (X,))


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.last = torch.arange(4.0) + 1, torch.full((4,), 7.0)

    def add(self, x):
        self.total, self.last = self.total + self.last, self.total * x
        return self.total.sum()

    def read(self, x):
        return x.sin() * self.total + self.last

    def set(self, x):
        self.last = x * 3
        return x + 1


def lowered(partitioner=None):
    return etbackend.lower(Memory(), METHODS, partitioner or SamplePartitioner())


@pytest.mark.parametrize("has_data_path", [False, True])
def test_a_default_module_shares_it_and_two_loads_do_not(tmp_path, has_data_path):
    data_path = str(tmp_path / "m.ptd") if has_data_path else None
    etbackend.save(manager := lowered(), tmp_path / "m.pte", data_path=data_path)
    assert not any(host_tensors(manager, name) for name in METHODS)
    etbackend.validate(manager, strict=True)
    etbackend.runtime.register(SampleBackend())
    pairs = [(_load_for_executorch(str(tmp_path / "m.pte"), data_path), Memory()) for _ in range(2)]
    # A `Module` loads each method when it is first called.
    for index, name in [
        (0, "add"),
        (1, "set"),
        (1, "read"),
        (0, "read"),
        (1, "add"),
        (0, "set"),
    ] * 2:
        module, model = pairs[index]
        torch.testing.assert_close(module.run_method(name, [X])[0], getattr(model, name)(X))


def test_two_programs_from_the_same_bytes_share_nothing():
    pte = lowered().to_executorch().buffer
    first, second = load(pte), load(pte)
    one, other = (_load_for_executorch_from_buffer(pte) for _ in range(2))
    one.run_method("add", [X])
    torch.testing.assert_close(other.run_method("read", [X])[0], Memory().read(X))
    first["add"](X)
    torch.testing.assert_close(second["read"](X), Memory().read(X))
    del first, second
    torch.testing.assert_close(load(pte)["read"](X), Memory().read(X))


@pytest.mark.parametrize(
    "partitioner",
    [
        SamplePartitioner(own_state=False),
        SamplePartitioner(["mul"]),
        {"add": SamplePartitioner(), "set": SamplePartitioner()},
    ],
    ids=["by choice", "read by the host", "in one method"],
)
def test_the_host_keeps_it_for_all_methods_or_for_none(partitioner):
    manager, model = lowered(partitioner), Memory()
    assert all("last" in host_tensors(manager, name) for name in METHODS)
    with pytest.raises(EtBackendError, match="share state on the host"):
        manager.to_executorch()
    program = load(manager.to_executorch(shared_arenas=True).buffer)
    for name in [*METHODS, *METHODS]:
        torch.testing.assert_close(program[name](X), getattr(model, name)(X))


def test_a_golden_file_still_shares_it():
    program, model = load((ROOT / "tests/golden/shared_state.pte").read_bytes()), Memory()
    for name in [*METHODS, *METHODS]:
        torch.testing.assert_close(program[name](X), getattr(model, name)(X))


def test_a_damaged_spec_is_refused():
    pte = lowered().to_executorch().buffer
    float32_of_four = (6).to_bytes(4, "little") + bytes([1, 0, 0, 0, 4, 0, 0, 0]) + bytes(60)
    assert float32_of_four in pte
    with pytest.raises(EtBackendError, match="state that the methods share is damaged"):
        load(pte.replace(float32_of_four, b"\x06\0\0\0\x11" + float32_of_four[5:]))


def test_a_buffer_that_is_overwritten_before_it_is_read_is_no_state():
    def forward(m, x):
        m.scratch.copy_(x[0])
        m.scratch.add_(2)
        return x * m.scratch

    model = Model(forward, scratch=nn.Buffer(torch.tensor(9.0)))
    manager = etbackend.lower({"a": model, "b": model}, (X,))
    assert all("scratch" not in host_tensors(manager, name) for name in "ab")
    torch.testing.assert_close(load(manager)["b"](X + 1), copy.deepcopy(model)(X + 1))
