"""What `golden/v2.pte` computes. It has each form of packed weight."""

import torch
from quantization.intx_models import quantized
from support import ROOT, Model
from torch import nn

import etbackend

TOKENS = torch.tensor([0, 17, 9])


def version_2():
    def filled(layer, unit=32):
        for tensor in layer.parameters():
            tensor.data = (torch.arange(tensor.numel()) * 37 % 61 - 23).view(tensor.shape) / unit
        return layer

    layers = {
        "table": quantized(filled(nn.Embedding(18, 64))),
        "narrow": quantized(filled(nn.Linear(64, 20)), dynamic=True),
        "wide": quantized(filled(nn.Linear(20, 3), 33), 8, 10, symmetric=False),
    }
    return Model(lambda m, tokens: m.wide(m.narrow(m.table(tokens))), **layers)


def assert_version_2_runs():
    got = etbackend.runtime.load(ROOT / "tests/golden/v2.pte")(TOKENS)
    torch.testing.assert_close(got, version_2()(TOKENS), rtol=1e-4, atol=1e-4)
