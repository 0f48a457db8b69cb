"""Quantize and dequantize operators near a cut."""

from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Registers torch.ops.quantized_decomposed.
from torch import Tensor, nn
from torch.nn import functional as F

from etbackend.testing.case import SIN, Case, Model, random_calls


def quantize_pairs_around_host_op() -> Case:
    """Quantize and dequantize pairs surround a host operator that a residual bypasses."""

    def snap(x: Tensor) -> Tensor:
        ops = torch.ops.quantized_decomposed
        grid = (0.0625, 0, -128, 127, torch.int8)
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *grid), *grid)

    def forward(m: Any, x: Tensor) -> Tensor:
        trunk = snap(snap(x).relu())
        return snap(trunk + snap(trunk.sin()))

    return Case(Model(forward), random_calls(2, 4, count=2), (SIN,))


def dequantized_weight_shared_across_a_cut() -> Case:
    """An int8 weight is dequantized once and then used on both sides of a host operator."""

    def forward(m: Any, x: Tensor) -> Tensor:
        dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor
        weight = dequantize(m.codes, 0.01, 0, -127, 127, torch.int8)
        return F.linear(F.linear(x, weight).sin(), weight)

    model = Model(forward, codes=nn.Buffer(torch.randint(-127, 128, (8, 8), dtype=torch.int8)))
    return Case(model, random_calls(2, 8, count=2), (SIN,))
