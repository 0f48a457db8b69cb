import ast

import pytest
import torch
from support import ROOT, delegates, host_ops, load

import etbackend
from etbackend._loading import import_file
from etbackend.testing import conformance_test

pytestmark = pytest.mark.slow
pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

EXAMPLE = ROOT / "examples" / "onnx_backend.py"
example = import_file(EXAMPLE)

QUICK = ["batch_norm", "counter_nonzero_start", "dynamic_batch", "tied_two_partitions"]
QUICK += ["conv1d_dtype", "maxpool2d_dtype", "add_f32_alpha", "clamp_dtype", "gelu_dtype"]

test_some_cases = pytest.mark.once(
    conformance_test(example.OnnxBackend, "all", QUICK, must_delegate=QUICK)
)
test_ownership = pytest.mark.exhaustive(
    conformance_test(example.OnnxBackend, only=["stray", "layout"], must_delegate="stray")
)


def test_it_uses_public_names_only():
    for node in ast.walk(ast.parse(EXAMPLE.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("etbackend"):
            public = {"etbackend": etbackend, "etbackend.backend": etbackend.backend}[node.module]
            assert {alias.name for alias in node.names} <= set(public.__all__)
        assert not (isinstance(node, ast.Attribute) and node.attr.startswith("_"))


def test_weights_are_in_the_data_file_and_not_in_the_blob(tmp_path):
    model, x = torch.nn.Linear(256, 256), torch.randn(2, 256)
    lowered = etbackend.lower(model, (x,), etbackend.AutoTagPartitioner(example.OnnxBackend()))
    assert host_ops(lowered) == []
    etbackend.save(lowered, tmp_path / "a.pte", data_path=tmp_path / "a.ptd")
    assert (tmp_path / "a.pte").stat().st_size < model.weight.nbytes / 20
    etbackend.runtime.register(example.OnnxBackend())
    program = etbackend.runtime.load(tmp_path / "a.pte", data_path=tmp_path / "a.ptd")
    torch.testing.assert_close(program(x), model(x))


@pytest.mark.once
def test_a_transformer_layer_is_rewritten_into_one_delegate():
    model = torch.nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True).eval()
    backend, x = example.OnnxBackend(), torch.randn(2, 5, 8)
    lowered = etbackend.lower(model, (x,), etbackend.AutoTagPartitioner(backend))
    assert (len(delegates(lowered)), host_ops(lowered)) == (1, [])
    torch.testing.assert_close(load(lowered, backend)(x), model(x))


@pytest.mark.pretrained
@pytest.mark.exhaustive
def test_resnet_50_is_one_delegate_and_matches():
    model, args = example.resnet50()
    backend = example.OnnxBackend()
    lowered = etbackend.lower(model, args, etbackend.AutoTagPartitioner(backend))
    assert (len(delegates(lowered)), host_ops(lowered)) == (1, [])
    (logits,) = load(lowered, backend)(*args)
    with torch.no_grad():
        torch.testing.assert_close(logits, model(*args).logits, atol=1e-4, rtol=1e-4)
