"""The repairs, seen from the `.pte` and from ExecuTorch's runtime."""

import signal

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from executorch.exir import to_edge
from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from executorch.exir.passes.constant_prop_pass import constant_prop_pass
from fx.fx_support import LAYERS, Translator, Weights, quantize, tokens, unchanged
from speed import script
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torchao.quantization.pt2e.quantizer import ComposableQuantizer
from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer

import etbackend
from etbackend import runtime, serialization
from etbackend.errors import EtBackendWarning
from etbackend.fx import restore_names, share_table_observers
from etbackend.sample import SampleBackend

ROWS, WIDTH = 1024, 128
DEQUANTIZE = [f"quantized_decomposed.dequantize_per_{kind}" for kind in ("channel", "tensor")]


def translator():
    return Translator(((0, 768), (8, ROWS), (0, ROWS)), ROWS, WIDTH)


def lower_and_run(module, args, path, exclude=()):
    lowered = etbackend.lower(module, args, SamplePartitioner(exclude=exclude))
    etbackend.save(lowered, path)
    runtime.register(SampleBackend())
    return lowered, runtime.load(path)(*args)


def blob_names(lowered):
    delegates = get_lowered_backend_modules(lowered.exported_program().graph_module)
    graphs = [serialization.read(delegate.processed_bytes) for delegate in delegates]
    return {constant.name for graph in graphs for constant in graph.constants}


def test_a_float_table_is_stored_once(tmp_path):
    model, args, table = translator(), tokens(), ROWS * WIDTH * 4
    stock = to_edge(torch.export.export(model, args))
    constant_prop_pass(stock.exported_program())
    assert len(stock.to_executorch().buffer) > 2.7 * table
    _, output = lower_and_run(model, args, tmp_path / "m.pte", ["tanh"])
    torch.testing.assert_close(output, model(*args))
    assert (tmp_path / "m.pte").stat().st_size < 1.1 * table


@pytest.mark.parametrize("exclude", [["tanh"], ["embedding"], DEQUANTIZE], ids=str)
def test_a_quantized_table_is_stored_once(exclude, tmp_path):
    args = tokens()
    module = quantize(translator(), args)
    with unchanged(module):
        lowered, output = lower_and_run(module, args, tmp_path / "m.pte", exclude)
    torch.testing.assert_close(output, module(*args))
    # Where only the lookups stay on the host, the host reads the table too.
    copies = 2 if exclude == ["embedding"] else 1
    assert (tmp_path / "m.pte").stat().st_size < (copies + 0.3) * ROWS * WIDTH
    if exclude != DEQUANTIZE:
        roles = ("quantized", "scale", "zero_point")
        assert blob_names(lowered) == {f"shared.weight_{role}" for role in roles}


def test_float_zero_points_run_on_the_host(tmp_path):
    args = tokens()
    module = quantize(translator(), args, EmbeddingQuantizer(), between=share_table_observers)
    _, output = lower_and_run(module, args, tmp_path / "m.pte", DEQUANTIZE)
    torch.testing.assert_close(output, module(*args))
    assert (tmp_path / "m.pte").stat().st_size < 1.3 * ROWS * WIDTH


def test_two_grids_keep_their_numbers(tmp_path):
    args, quantizer = tokens(), ComposableQuantizer([EmbeddingQuantizer(), Weights(LAYERS)])
    module = quantize(translator(), args, quantizer)
    with pytest.warns(EtBackendWarning, match="stored 2 times"):
        _, output = lower_and_run(module, args, tmp_path / "m.pte")
    torch.testing.assert_close(output, module(*args))
    assert (tmp_path / "m.pte").stat().st_size < 2.3 * ROWS * WIDTH


@pytest.mark.slow
def test_stock_stores_three_tables_and_aborts(tmp_path):
    import executorch.kernels.quantized  # noqa: F401

    args, quantizer = tokens(), ComposableQuantizer([EmbeddingQuantizer(), Weights(LAYERS)])
    program = torch.export.export(quantize(translator(), args, quantizer), args)
    buffer = to_edge(program).to_executorch().buffer
    assert len(buffer) > 2.7 * ROWS * WIDTH
    (tmp_path / "stock.pte").write_bytes(buffer)
    (tmp_path / "run.py").write_text(
        "import torch\n"
        "from executorch.runtime import Runtime\n"
        "import executorch.kernels.quantized\n"
        "program = Runtime.get().load_program('stock.pte')\n"
        "ids = [torch.zeros(2, length, dtype=torch.int64) for length in (5, 3)]\n"
        "program.load_method('forward').execute(ids)\n"
    )
    run = script("run.py", cwd=tmp_path)
    assert run.returncode == -signal.SIGABRT
    assert "zero_point" in run.stderr, run.stderr


def test_restored_names_reach_the_blob(tmp_path):
    model, x = nn.Sequential(nn.LayerNorm(4), nn.Tanh(), nn.LayerNorm(4)), torch.randn(2, 4)
    model[2].weight = model[0].weight
    nn.init.normal_(model[2].bias)
    module = restore_names(make_fx(model)(x), model)
    lowered, output = lower_and_run(module, (x,), tmp_path / "m.pte", ["tanh"])
    torch.testing.assert_close(output, model(x))
    assert blob_names(lowered) == {"0.weight", "0.bias", "2.bias"}
