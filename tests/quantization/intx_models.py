"""Models that torchao's `quantize_` has been through."""

import torch
from support import Model
from torch import nn
from torchao import quantization as ao

TOKENS = torch.tensor([[3, 199, 0, 17, 64], [5, 5, 120, 16, 15]])


def quantized(module, bits=4, group=32, *, dynamic=False, symmetric=True):
    """Quantize one layer in place. A group of 0 is a whole row."""
    mapping = ao.MappingType.SYMMETRIC if symmetric else ao.MappingType.ASYMMETRIC
    kind = ao.Int8DynamicActivationIntxWeightConfig if dynamic else ao.IntxWeightOnlyConfig
    size = ao.PerGroup(group) if group else ao.PerAxis(0)
    ao.quantize_(module, kind(getattr(torch, f"int{bits}"), size, mapping), lambda *_: True)
    return module


def language_model(**form):
    """A table that is tied to the head, and one layer between them."""
    torch.manual_seed(0)
    table, head = nn.Embedding(200, 128), nn.Linear(128, 200, bias=False)
    head.weight = table.weight
    layers = {"table": quantized(table, **form), "head": quantized(head, dynamic=True, **form)}
    layers["middle"] = quantized(nn.Linear(128, 128), dynamic=True, **form)
    return Model(lambda m, x: m.head(m.middle(m.table(x)).relu()), **layers)


FLOAT_BYTES = 4 * 128 * (200 + 128)
