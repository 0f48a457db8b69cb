import errno
import io
import os
from pathlib import Path

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from support import Model, edge, load, weight
from torch.export import Dim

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


@pytest.mark.parametrize("name", ["m.pte", "m.ptd"])
@pytest.mark.parametrize(
    ("part", "words"), [("data", "is damaged: the weight"), ("size", "corrupt|points past its end")]
)
def test_a_damaged_weight_is_noticed(tmp_path, name, part, words):
    model, lowered = lowered_pair()
    path, data_path = tmp_path / "m.pte", tmp_path / name if name == "m.ptd" else None
    etbackend.save(lowered, path, data_path=data_path)
    data = bytearray((tmp_path / name).read_bytes())
    size = model.w.nbytes.to_bytes(8, "little")
    data[data.index(size if part == "size" else model.w.detach().numpy().tobytes(), 64) + 6] ^= 64
    (tmp_path / name).write_bytes(data)
    for read in (etbackend.runtime.load, etbackend.diagnostics.inspect):
        for source in (path, path.read_bytes()):
            with pytest.raises(EtBackendError, match=words):
                read(source, data_path=data_path)


@pytest.mark.parametrize("replaced", [0, 1, 2])
def test_a_kill_leaves_a_pair_that_loads_and_the_next_save_tidies_up(tmp_path, replaced):
    (old, earlier), (new, later) = lowered_pair(), lowered_pair()
    path, data_path = tmp_path / "m.pte", tmp_path / "m.ptd"
    etbackend.save(earlier, path, data_path=data_path)
    if not (child := os.fork()):
        steps = [Path.replace] * replaced + [lambda *_: os._exit(9)]
        Path.replace = lambda *paths: steps.pop(0)(*paths)
        try:
            etbackend.save(later, path, data_path=data_path)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    etbackend.runtime.register(SampleBackend())
    program = etbackend.runtime.load(path, data_path=data_path)
    torch.testing.assert_close(program(X), (new if replaced == 2 else old)(X))
    assert len(list(tmp_path.iterdir())) > 2
    etbackend.save(later, path, data_path=data_path)
    assert sorted(tmp_path.iterdir()) == [data_path, path]
    assert old.w.detach().numpy().tobytes() not in data_path.read_bytes()


def test_a_tilde_means_home(tmp_path, monkeypatch):
    etbackend.runtime.register(SampleBackend())
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(home))
    model, _ = lowered_pair()
    with etbackend.diagnostics.dump_passes("~/passes"):
        lowered = etbackend.lower(model, (X,), SamplePartitioner(), cache="~/cache")
    etbackend.save(lowered, "~/m.pte", data_path="~/m.ptd", artifacts=Path("~/artifacts"))
    etbackend.explain(lowered).save("~/page.html")
    assert etbackend.diagnostics.inspect("~/m.pte", data_path="~/m.ptd").methods
    torch.testing.assert_close(etbackend.runtime.load("~/m.pte", data_path="~/m.ptd")(X), model(X))
    made = {"passes", "cache", "m.pte", "m.ptd", "artifacts", "page.html"}
    assert os.listdir() == ["home"] and made <= set(os.listdir(home))


@pytest.mark.parametrize("size", [Dim("n"), Dim.AUTO, Dim.DYNAMIC])
def test_a_size_with_no_maximum_is_refused(size, tmp_path):
    lowered = etbackend.lower(torch.nn.ReLU(), (X,), dynamic_shapes=({0: size},))
    with pytest.raises(EtBackendError, match=r"dimension 0 of input 0.*no maximum"):
        etbackend.save(lowered, tmp_path / "m.pte")
    assert not list(tmp_path.iterdir())
