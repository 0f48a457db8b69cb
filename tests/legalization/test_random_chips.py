"""Seeded random models on random chips. Set ETBACKEND_SEEDS to a range for a longer run."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from legalization.chips import Run, chip
from torch import nn
from torch.export import Dim

SEEDS = range(*map(int, os.environ.get("ETBACKEND_SEEDS", "0:8").split(":")))

OPERATORS = """add.Tensor add.Scalar sub.Tensor mul.Tensor mul.Scalar div.Tensor neg reciprocal sqrt
    rsqrt pow.Tensor_Scalar exp log tanh sigmoid erf relu clamp.default hardtanh maximum minimum abs
    sum.dim_IntList mean.dim amax amin _softmax native_layer_norm layer_norm avg_pool2d max_pool2d
    _adaptive_avg_pool2d mm bmm addmm linear matmul convolution view unsqueeze squeeze.dims permute
    slice.Tensor split_with_sizes cat.default expand repeat constant_pad_nd index_select embedding
    gather index.Tensor silu gelu""".split()  # noqa: SIM905
USUAL = {"view", "permute", "slice.Tensor", "cat.default", "add.Tensor", "mul.Tensor"}

# Every value is (batch, 4, 4, 6), so that any step can read any other.
MODULES = {
    "linear": lambda: nn.Linear(6, 6),
    "convolution": lambda: nn.Conv2d(4, 4, 3, padding=1),
    "depthwise": lambda: nn.Conv2d(4, 4, (1, 3), padding=(0, 2), dilation=2, groups=4, bias=False),
    "normed": lambda: nn.Sequential(nn.Conv2d(4, 4, 1, groups=2), nn.BatchNorm2d(4)),
    "down and up": lambda: nn.Sequential(nn.Conv2d(4, 2, 2, 2), nn.ConvTranspose2d(2, 4, 2, 2)),
    "spread": lambda: nn.Sequential(nn.MaxPool2d(2), nn.ConvTranspose2d(4, 4, 3, 2, 1, 1)),
    "1-D": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 4, 3, 1, 1), nn.Unflatten(2, (4, 6))),
    "batch norm": lambda: nn.BatchNorm2d(4),
    "layer norm": lambda: nn.LayerNorm(6),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "rms norm": lambda: nn.RMSNorm(6, 1e-5),
    "prelu": lambda: nn.PReLU(4),
    "average": lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    "maximum": lambda: nn.MaxPool2d(3, 1, 1),
    "nearest": lambda: nn.Sequential(nn.AdaptiveAvgPool2d((2, 4)), nn.Upsample((4, 6))),
    "bilinear": lambda: nn.Sequential(nn.AvgPool2d(2), nn.Upsample((4, 6), mode="bilinear")),
    **{cls.__name__: cls for cls in (nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Tanh)},
    **{cls.__name__: cls for cls in (nn.ELU, nn.LeakyReLU, nn.Softplus, nn.Hardswish, nn.Dropout)},
}
FUNCTIONS = {
    "add": lambda a, b: torch.add(a, b, alpha=0.5),
    "sub": lambda a, b: 1 - a - b,
    "div": lambda a, b: a / (b * b + 1).sqrt(),
    "minimum": lambda a, b: torch.minimum(a, b.abs()),
    "softmax": lambda a, b: a.softmax(1) + b.log_softmax(-1) / 4,
    "attention": lambda a, b: F.scaled_dot_product_attention(a, b, a, is_causal=True),
    "product": lambda a, b: (a @ b.transpose(2, 3)).tanh() @ b,
    "reduce": lambda a, b: a.mean((1, 3), keepdim=True) + b.amax(2).unsqueeze(2) + a,
    "variance": lambda a, b: a - b.var(3, keepdim=True).tanh(),
    "cumsum": lambda a, b: a.cumsum(2) / 2,
    "split": lambda a, b: torch.cat([*a.split([1, 2, 3], 3)[::-1], b], 3)[..., 1::2],
    "pad": lambda a, b: (
        F.pad(a, (2, -2, -1, 1), value=0.5) + F.pad(b[..., 2:], (1, 1, 0, 0), "reflect")
    ),
    "roll": lambda a, b: a.roll(1, 3).flip(1) + b[:, [1, 1, 3, 0]],
    "shuffle": lambda a, b: F.pixel_unshuffle(F.pixel_shuffle(a, 2).roll(1, 2), 2),
    "six": lambda a, b: (a.view(-1, 2, 2, 4, 3, 2).permute(0, 2, 3, 1, 5, 4) * 2).reshape(a.shape),
    "stack": lambda a, b: torch.stack([a, b], 2).mean(2) + a[:, :, 1, None].expand_as(a),
    "mask": lambda a, b: a.masked_fill(torch.arange(6) % 3 == 0, -2.0).tril(1),
    "host": lambda a, b: a.sin(),
}


class RandomModel(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.steps, self.layers = [], nn.ModuleDict()
        for count in range(1, rng.randint(4, 8)):
            kind = rng.choice([*MODULES, *FUNCTIONS])
            if kind in MODULES and kind not in self.layers:  # A second use shares the weights.
                self.layers[kind] = MODULES[kind]()
            self.steps.append((kind, rng.randrange(count)))

    def forward(self, x):
        values = [x]
        for kind, other in self.steps:
            last = values[-1].contiguous()
            is_layer = kind in MODULES
            values.append(
                self.layers[kind](last) if is_layer else FUNCTIONS[kind](last, values[other])
            )
        return values[-1], values[len(values) // 2]


def random_run(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    share = rng.uniform(0.15, 0.7)
    operators = [name for name in OPERATORS if rng.random() < (0.85 if name in USUAL else share)]
    dynamic = rng.choice([False, False, False, True, "sizes"])
    backend = chip(" ".join(operators), rank=rng.choice([4, 4, 4, 5, 8]), dynamic=dynamic)
    model = RandomModel(rng)
    model(torch.randn(3, 4, 4, 6))  # So that the batch norms have statistics.
    calls = [(torch.randn(batch if dynamic else 2, 4, 4, 6),) for batch in (2, 5)]
    shapes = ({0: Dim("batch", min=2, max=5)},) if dynamic else None
    return Run(backend, model, *calls, dynamic_shapes=shapes)


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_model_on_a_random_chip_gives_pytorchs_numbers(seed):
    run = random_run(seed)
    assert f"in {len(run.delegates)} delegate" in run.report
