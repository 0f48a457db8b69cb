import errno
import io
import os

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from support import Model, edge, load, weight

import etbackend
from etbackend import EtBackendError
from etbackend.backend import weights
from etbackend.sample import SampleBackend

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


@pytest.mark.once
def test_the_host_may_view_a_weight_that_is_in_the_data_file(tmp_path):
    model = Model(lambda m, x: (x @ m.w).view(1, 8) * m.w.view(16).view(2, 8), w=weight(4, 4))
    lowered = etbackend.lower(model, (X,), fold_constants=False)
    etbackend.save(lowered, tmp_path / "m.pte", data_path=tmp_path / "m.ptd")
    assert (tmp_path / "m.ptd").read_bytes().count(model.w.detach().numpy().tobytes()) == 1
    program = etbackend.runtime.load(tmp_path / "m.pte", data_path=tmp_path / "m.ptd")
    torch.testing.assert_close(program(X), model(X))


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


def test_streams():
    model, lowered = lowered_pair()
    etbackend.save(lowered, stream := io.BytesIO())
    assert stream.getvalue() == lowered.to_executorch().buffer
    etbackend.runtime.register(SampleBackend())
    stream.seek(0)
    torch.testing.assert_close(etbackend.runtime.load(stream)(X), model(X))


def test_a_forked_worker_does_not_move_the_position_that_others_read_from(monkeypatch):
    monkeypatch.setattr(weights, "_CHUNK", 64)
    monkeypatch.setattr(weights, "_IN_MEMORY", 0)
    data = os.urandom(1 << 22)
    window = weights.Spool().snapshot(memoryview(data), b"key")

    def is_whole():
        window.write_to_file(stream := io.BytesIO())
        return stream.getvalue() == data

    if not (child := os.fork()):
        os._exit(0 if is_whole() else 1)
    assert is_whole() and os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("name", ["m.pte", "m.ptd"])
def test_any_alignment_holds_in_the_file(tmp_path, name):
    class Aligned(SampleBackend):
        def compile(self, graph):
            graph.store(b"odd" * 7)
            graph.store(b"page" * 100, alignment=8192)
            return super().compile(graph)

    lowered = etbackend.lower(torch.nn.ReLU(), (X,), etbackend.AutoTagPartitioner(Aligned()))
    data_path = tmp_path / name if name == "m.ptd" else None
    etbackend.save(lowered, tmp_path / "m.pte", data_path=data_path)
    assert (tmp_path / name).read_bytes().index(b"page" * 100) % 8192 == 0
    with pytest.warns(etbackend.errors.EtBackendWarning, match="segment_alignment=8192"):
        edge(torch.nn.ReLU(), (X,)).to_backend(etbackend.AutoTagPartitioner(Aligned()))


def test_large_zero_state_is_written_only_on_request():
    model = Model(lambda m, x: m.cache.add_(x).sum(), cache=torch.zeros(4096, 2, 4))
    lowered = etbackend.lower(model, (X,))

    def holds_the_zeros(**options):
        etbackend.save(lowered, stream := io.BytesIO(), **options)
        return stream.tell() > model.cache.nbytes

    assert not holds_the_zeros() and holds_the_zeros(keep_zero_state=True)
    for node in lowered.exported_program().graph.find_nodes(op="placeholder")[:1]:
        node.meta["et_init_buffer"] = True
    assert holds_the_zeros()


def test_a_loaded_file_may_be_replaced_but_not_written_into(tmp_path):
    (model, lowered), (_, other), path = lowered_pair(), lowered_pair(), tmp_path / "m.pte"
    etbackend.runtime.register(SampleBackend())
    etbackend.save(lowered, path)
    program = etbackend.runtime.load(path)
    etbackend.save(other, path)
    torch.testing.assert_close(program(X), model(X))

    program = etbackend.runtime.load(path)
    path.write_bytes(b"shorter")
    with pytest.raises(EtBackendError, match="overwritten while it was loaded"):
        program(X)
