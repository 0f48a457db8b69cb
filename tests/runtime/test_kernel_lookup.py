"""`inspect` lists the kernels that a selective build needs. tests/native proves the sample's."""

import json

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from support import Model, weight

import etbackend
from etbackend import AutoTagPartitioner, Backend, EtBackendError, op
from etbackend._compat import exir
from etbackend.backend import kernel_lookup
from etbackend.cli import main
from etbackend.diagnostics import inspect
from etbackend.runtime import native
from etbackend.sample import SampleBackend

X = torch.randn(2, 4)


def pte_for(partitioner):
    model = Model(lambda m, x: (x * m.w).sin().cos().topk(2).values, w=weight(4))
    return etbackend.lower(model, (X,), partitioner).to_executorch().buffer


class Opaque(Backend):
    @op("sin")
    def sin(self, node): ...

    def compile(self, graph):
        return b"aten::exp.out"


def test_the_command_lists_the_hosts_kernels_and_the_delegates(tmp_path, capfd, monkeypatch):
    (path := tmp_path / "model.pte").write_bytes(pte_for(SamplePartitioner(["cos"])))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("ETBACKEND_CACHE", str(tmp_path / "cache"))
    wanted = ["aten::cos.out", "aten::sin.out", "aten::topk.values"]
    assert main(["inspect", str(path)]) == 0
    assert f"-DEXECUTORCH_SELECT_OPS_LIST={','.join(wanted)}\n" in capfd.readouterr().out
    assert main(["inspect", str(path), "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["kernels"] == wanted


def test_another_runtime_on_the_loader_may_fall_back_for_anything():
    class Borrower(SampleBackend):
        native_sources = native.LOADER

    pte = pte_for(AutoTagPartitioner(Borrower()))
    wanted = ("aten::cos.out", "aten::mul.out", "aten::sin.out", "aten::topk.values")
    assert inspect(pte).kernels == inspect(pte, backends=Borrower()).kernels == wanted


def test_an_unknown_format_is_named_until_its_backend_declares():
    class Declaring(Opaque):
        id = "Opaque"
        answer = staticmethod(lambda blob: [blob.decode(), "mine::fused.out"])

        @kernel_lookup
        def anything(self, blob):
            return self.answer(blob)

    pte, backend = pte_for(AutoTagPartitioner(Opaque())), Declaring()
    unknown, known = inspect(pte), inspect(pte, backends=[backend])
    assert (unknown.unknown_backends, known.unknown_backends) == (("Opaque",), ())
    assert "blobs of Opaque are in a format that is unknown" in str(unknown)
    assert set(known.kernels) - set(unknown.kernels) == {"aten::exp.out", "mine::fused.out"}
    assert "For mine::fused.out, also link" in str(known)
    for backend.answer in (lambda blob: "aten::exp.out", lambda blob: None, lambda blob: blob[99]):
        with pytest.raises(EtBackendError, match="The @kernel_lookup of Opaque"):
            inspect(pte, backends=[backend])


def test_the_whole_table_is_read_and_names_real_kernels():
    table = native.kernels_by_operator()
    source = (native.SDK / "etbackend/signatures.cpp").read_text()
    assert len(native._GROUP.findall(source)) == source.count('\n    {"')
    assert set(table.values()) <= exir.host_kernels()
