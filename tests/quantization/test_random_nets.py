"""Seeded random nets on random chips. Set ETBACKEND_SEEDS to a range for a longer run."""

import os
import random
import warnings

import pytest
import torch
from quantization.any_chip import ARITHMETIC, MOVEMENT, Deployed, npu
from support import Model
from torch import nn
from torch.nn import functional as F

import etbackend
from etbackend import op
from etbackend._ir import graphs, meta, quantization
from etbackend.numerics import decibels
from etbackend.quantization import INT8, INT16, RESCALE, UINT8

SEEDS = range(*map(int, os.environ.get("ETBACKEND_SEEDS", "0:3").split(":")))

STEPS = [
    lambda x, y, m: m.conv(x),
    lambda x, y, m: m.norm(m.conv(x)).relu(),
    lambda x, y, m: F.relu6(m.depthwise(x)),
    lambda x, y, m: m.transposed(x),
    lambda x, y, m: m.line(x.flatten(2)).view(x.shape),
    lambda x, y, m: m.linear(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
    lambda x, y, m: m.norm(x),
    lambda x, y, m: x * m.single(y),
    lambda x, y, m: (x + y).relu(),
    lambda x, y, m: x * y.mean((2, 3), True).sigmoid(),
    lambda x, y, m: x + y.mean(1, True) * m.norm.weight[:, None, None],
    lambda x, y, m: x + y.mean((0, 1)),
    lambda x, y, m: x - y[:, 1:2, :, 2][..., None],
    lambda x, y, m: F.max_pool2d(x, 3, 1, 1),
    lambda x, y, m: F.avg_pool2d(F.pad(x, (0, 1, 1, 0), value=0.5), 2, 1),
    lambda x, y, m: torch.cat([x[:, :1], y[:, 1:]], 1),
    lambda x, y, m: torch.cat(x.split([2, 4], 3)[::-1], -1),
    lambda x, y, m: x.unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2),
    lambda x, y, m: x.transpose(1, 2) + y,
    lambda x, y, m: x.transpose(2, 3).reshape(x.shape),
    lambda x, y, m: x.contiguous(memory_format=torch.channels_last),
    lambda x, y, m: F.hardswish(x) + 1,
    lambda x, y, m: x.sin(),
    lambda x, y, m: x.softmax(1) + y.tanh(),
]


def random_net(dice):
    steps = [
        (dice.choice(STEPS), dice.random(), dice.randrange(2)) for _ in range(dice.randint(3, 8))
    ]
    extra, has_head = dice.random(), dice.random() < 0.5

    def forward(m, x):
        values = [x]
        for step, other, layers in steps:
            values.append(step(values[-1], values[int(other * len(values))], m.layers[layers]))
        last = m.head(values[-1].flatten(1)) if has_head else values[-1]
        return last, values[int(extra * len(values))] * 2

    def layers():
        norm = nn.BatchNorm2d(4)
        norm.running_mean.normal_(std=0.3)
        convolutions = {"conv": nn.Conv2d(4, 4, 3, 1, 1), "line": nn.Conv1d(4, 4, 3, 1, 1)}
        convolutions["depthwise"] = nn.Conv2d(4, 4, 3, 1, 1, groups=4, bias=False)
        convolutions["single"] = nn.Conv2d(4, 1, 1)
        convolutions["transposed"] = nn.ConvTranspose2d(4, 4, 3, 1, 1)
        return Model(None, norm=norm, linear=nn.Linear(4, 4), **convolutions)

    return Model(forward, layers=nn.ModuleList([layers(), layers()]), head=nn.Linear(96, 3))


def random_run(seed):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    model, x = random_net(dice), torch.randn(dice.choice([1, 2]), 4, 4, 6)
    scheme = dice.choice([None, None, INT8, INT8, UINT8, INT16])
    more = [op("_softmax", "sub.Tensor", "split_with_sizes", "select.int", quantized=scheme)]
    more += [op(RESCALE, quantized=scheme), op("tanh", "sin")] if scheme else []
    backend = npu(
        scheme,
        *dice.sample(more, dice.randint(0, len(more))),
        without=" ".join(dice.sample(f"{ARITHMETIC} {MOVEMENT}".split(), dice.randint(0, 4))),
        fuses=dice.random() < 0.7,
        legalize=dice.random() < 0.7,
        channels_last=not scheme or dice.random() < 0.8,
    )
    if not scheme:
        return Deployed(backend, model, (x,), least=90)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Nothing was quantized")
        program = etbackend.quantize(model, (x,), backend, calibration=[(x,)])
    assert min(map(decibels, program.module()(x), model(x))) > 15
    return Deployed(backend, program, (x,), least=25)


def random_line(seed):
    """Deploy a net of 1-D convolutions on a chip that has only 2-D ones."""
    dice = random.Random(seed)
    torch.manual_seed(seed)
    layers, length = [], 32
    for _ in range(dice.randint(2, 3)):
        activations = [nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.Hardswish, nn.SiLU, nn.Identity]
        layers += [nn.Conv1d(4, 4, 3, 1, 1, groups=dice.choice([1, 1, 4]))]
        layers += [nn.BatchNorm1d(4)] if dice.random() < 0.3 else []
        layers += [dice.choice(activations)()]
        if dice.random() < 0.6:
            layers += [dice.choice([nn.MaxPool1d, nn.AvgPool1d])(2), dice.choice(activations)()]
            length //= 2
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * length, 3)).eval()
    x, scheme = torch.randn(dice.choice([1, 2]), 4, 32), dice.choice([None, INT8, INT8])

    def is_2d(node):
        return "conv" not in node.op or len(node.output.shape) == 4

    backend = npu(scheme, check=is_2d, fuses=dice.random() < 0.7)
    return Deployed.quantized(backend, model, x) if scheme else Deployed(backend, model, (x,))


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_change_of_form_never_changes_the_result(seed):
    run = random_run(seed)
    on_host = graphs.operators(run.lowered.exported_program().graph_module)
    marked = [n for n in on_host if meta.QUANTIZED.of(n) and not quantization.is_conversion(n)]
    assert not marked, "the host got an operator that was quantized for the chip"
