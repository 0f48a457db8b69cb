import errno

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from support import Model, edge, load, weight

import etbackend
from etbackend import EtBackendError

X = torch.randn(2, 4)


def lowered_pair():
    model = Model(lambda m, x: (x @ m.w) * (x * m.y).sin(), w=weight(4, 4), y=weight(4))
    return model, etbackend.lower(model, (X,), SamplePartitioner(["mul"]))


def test_weights_go_to_a_separate_file_that_cannot_be_mixed_up(tmp_path):
    (model, lowered), (_, other) = lowered_pair(), lowered_pair()
    etbackend.save(lowered, tmp_path / "m.pte", data_path=tmp_path / "m.ptd")
    etbackend.save(other, tmp_path / "other.pte", data_path=tmp_path / "other.ptd")
    for tensor in (model.w, model.y):
        data = tensor.detach().numpy().tobytes()
        assert [(tmp_path / name).read_bytes().count(data) for name in ("m.pte", "m.ptd")] == [0, 1]
    torch.testing.assert_close(load(lowered)(X), model(X))
    program = etbackend.runtime.load(tmp_path / "m.pte", data_path=tmp_path / "m.ptd")
    torch.testing.assert_close(program(X), model(X))
    for data_path in (None, tmp_path / "other.ptd", tmp_path / "absent.ptd"):
        with pytest.raises(EtBackendError, match="data_path"):
            etbackend.runtime.load(tmp_path / "m.pte", data_path=data_path)


def test_a_model_without_weights_still_gets_its_data_file(tmp_path):
    lowered = edge(Model(lambda m, x: x.sin()), (X,))
    etbackend.save(lowered, tmp_path / "m.pte", data_path=tmp_path / "m.ptd")
    program = etbackend.runtime.load(tmp_path / "m.pte", data_path=tmp_path / "m.ptd")
    torch.testing.assert_close(program(X), X.sin())


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failure_leaves_both_earlier_files_whole(tmp_path, monkeypatch, failure):
    paths = {"path": tmp_path / "m.pte", "data_path": tmp_path / "m.ptd"}
    for path in paths.values():
        path.write_bytes(b"earlier")
    synced = []

    def fail_on_the_second_file(descriptor):
        synced.append(descriptor)
        if len(synced) == 2:
            raise failure

    model, lowered = lowered_pair()
    monkeypatch.setattr("os.fsync", fail_on_the_second_file)
    with pytest.raises(EtBackendError if isinstance(failure, OSError) else KeyboardInterrupt):
        etbackend.save(lowered, **paths)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"] * 2
    torch.testing.assert_close(load(lowered)(X), model(X))


def test_bad_arguments(tmp_path):
    model, lowered = lowered_pair()
    spent = edge(model, (X,))
    spent.to_executorch()
    for arguments, message in [
        ((lowered, tmp_path / "absent" / "m.pte"), "Cannot write"),
        ((lowered, tmp_path), "is not a file"),
        ((model, tmp_path / "m.pte"), "Expected the result of lower"),
        ((torch.export.export(model, (X,)), tmp_path / "m.pte"), "has not been lowered"),
        ((spent, tmp_path / "m.pte"), "already rewritten"),
    ]:
        with pytest.raises(EtBackendError, match=message):
            etbackend.save(*arguments)
    with pytest.raises(EtBackendError, match="two different paths"):
        etbackend.save(lowered, tmp_path / "m.pte", data_path=tmp_path / "m.pte")
    assert not list(tmp_path.iterdir())
