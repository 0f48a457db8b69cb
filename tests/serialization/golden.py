"""What the golden files compute. `v2.pte` has each form of packed weight."""

import torch
from quantization.intx_models import quantized
from support import ROOT, Model
from torch import nn

import etbackend

TOKENS = torch.tensor([0, 17, 9])


def filled(layer, unit=32):
    for tensor in layer.parameters():
        tensor.data = (torch.arange(tensor.numel()) * 37 % 61 - 23).view(tensor.shape) / unit
    return layer


def version_2():
    layers = {
        "table": quantized(filled(nn.Embedding(18, 64))),
        "narrow": quantized(filled(nn.Linear(64, 20)), dynamic=True),
        "wide": quantized(filled(nn.Linear(20, 3), 33), 8, 10, symmetric=False),
    }
    return Model(lambda m, tokens: m.wide(m.narrow(m.table(tokens))), **layers)


def assert_version_2_runs():
    got = etbackend.runtime.load(ROOT / "tests/golden/v2.pte")(TOKENS)
    torch.testing.assert_close(got, version_2()(TOKENS), rtol=1e-4, atol=1e-4)


IMAGE = (torch.arange(48.0).view(1, 3, 4, 4) * 7 % 11 - 5) / 5


def version_3():
    """In `golden/v3.pte`, it has NHWC, a pattern, a table, a rescale and both widths."""
    layers = {"stem": filled(nn.Conv2d(3, 4, 3)), "head": filled(nn.Linear(16, 3))}
    return Model(lambda m, x: m.head(m.stem(x).relu().flatten(1).sin()), **layers)
