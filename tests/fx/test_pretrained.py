"""Quantized pretrained models, lowered to the sample backend and run in ExecuTorch."""

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from fx.fx_support import Weights, quantize, targets
from torch import nn

import etbackend
from etbackend import runtime
from etbackend.fx import repair
from etbackend.sample import SampleBackend

pytestmark = pytest.mark.pretrained


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *args):
        return self.model(*args)[0]


def check(model, args, quantizer, tolerance, folder):

    model = FirstOutput(model).eval()
    etbackend.save(etbackend.lower(model, args, SamplePartitioner()), folder / "float.pte")
    quantized = quantize(model, args, quantizer)
    etbackend.save(etbackend.lower(quantized, args, SamplePartitioner()), folder / "int8.pte")
    ratio = (folder / "int8.pte").stat().st_size / (folder / "float.pte").stat().st_size

    runtime.register(SampleBackend())
    actual = runtime.load(folder / "int8.pte")(*args)
    with torch.no_grad():
        expected = quantized(*args)
    error = (actual - expected).abs().max() / expected.abs().max()
    print(f"size ratio {ratio:.4f}, error {error:.2g} of the largest output")
    assert ratio <= 0.27
    assert error <= tolerance
    assert all(name.startswith("model.") for name in targets(repair(quantized)))


@pytest.mark.exhaustive
def test_resnet_50(tmp_path):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    check(model, (torch.randn(1, 3, 224, 224),), quantizer, 0.05, tmp_path)


def test_minilm(tmp_path):
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    batch = AutoTokenizer.from_pretrained(name)("One table, stored once.", return_tensors="pt")
    args = (batch["input_ids"], batch["attention_mask"])
    check(AutoModel.from_pretrained(name), args, Weights(), 1e-4, tmp_path)
