"""What a backend, and the tools around a `Quantizer`, are told about the integers is true."""

import re

import pytest
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from quantization.any_chip import Deployed, chip, npu
from support import Model, load
from torch import nn
from torchao import quantization as ao
from torchao.quantization import quant_primitives as primitives
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import ComposableQuantizer
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

import etbackend
from etbackend import AutoTagPartitioner, op
from etbackend import quantization as schemes
from etbackend._compat import exir
from etbackend.numerics import decibels
from etbackend.quantization import DYNAMIC_INTX, INT8, INT8_INT4, WEIGHT_INT8, Quantizer
from etbackend.sample import SampleBackend

pytestmark = [pytest.mark.slow, pytest.mark.once]

X = torch.randn(4, 64)


def converted(model, x, quantizer):
    observed = prepare_pt2e(torch.export.export(model.eval(), (x,)).module(), quantizer)
    observed(x)
    return convert_pt2e(observed)


@pytest.mark.parametrize(
    "names", ["INT8 INT8_INT4", "INT8 INT8_SYMMETRIC", "INT8 INT8_PER_TENSOR", "INT8_INT4 INT8"]
)
def test_the_scheme_that_was_chosen_is_the_one_that_arrives(names):
    first, second = (getattr(schemes, name) for name in names.split())
    backend = chip(op("linear", quantized=first), op("linear", quantized=second))
    (node,) = Deployed.quantized(backend, nn.Linear(64, 8), X, prefer=second).nodes
    assert (node.scheme, node.args["weight"].quantization.bits) == (second, second.weights.bits)


def test_also_through_a_file(tmp_path):
    backend = chip(op("linear", quantized=INT8), op("linear", quantized=INT8_INT4))
    run = Deployed.quantized(backend, nn.Linear(64, 8), X, prefer=INT8_INT4)
    torch.export.save(run.program, tmp_path / "m.pt2")
    assert (
        Deployed(backend, torch.export.load(tmp_path / "m.pt2"), (X,)).nodes[0].scheme == INT8_INT4
    )


def test_the_scales_of_a_grouped_transposed_convolution():
    model, x = nn.ConvTranspose2d(4, 6, 2, 2, groups=2), torch.randn(1, 4, 3, 3)
    run = Deployed.quantized(chip(op("convolution", quantized=INT8)), model, x)
    operand, weight, bias = (value.quantization.scale for value in run.nodes[0].inputs)
    torch.testing.assert_close(bias, operand * weight.repeat(2))
    assert decibels(run.output, model(x)) > 30


def test_a_faint_channel_keeps_its_own_scale():
    model = nn.Linear(64, 2, bias=False)
    model.weight.data[1] /= 1e6
    run = Deployed.quantized(chip(op("linear", quantized=WEIGHT_INT8)), model, X)
    assert decibels(run.output[:, 1], model(X)[:, 1]) > 30


def dynamic_layer(block, eps):
    def forward(m, x):
        kind, ends = primitives.MappingType.ASYMMETRIC, (torch.int8, -128, 127)
        both = primitives.choose_qparams_affine(x, kind, block, *ends, eps, None, torch.int8)
        integers = primitives.quantize_affine(x, block, *both, *ends)
        return m.layer(primitives.dequantize_affine(integers, block, *both, *ends))

    model = Model(forward, layer=nn.Linear(64, 8, bias=False))
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)))
    return model


@pytest.mark.parametrize(("block", "eps"), [((1, 32), None), ((4, 64), None), ((1, 64), 0.25)])
def test_a_dynamic_quantize_that_is_not_the_chips_is_left_to_the_host(block, eps):
    model, x = dynamic_layer(block, eps), X * torch.logspace(0, -2, 64)
    lowered = etbackend.lower(model, (x,), AutoTagPartitioner(SampleBackend()))
    assert decibels(load(lowered)(x), model(x)) > 60


def test_a_small_eps_is_passed_on():
    backend = chip(op("linear", quantized=DYNAMIC_INTX))
    assert Deployed(backend, dynamic_layer((1, 64), 1e-5), (X,)).nodes[0].least_scale == 1e-5


def test_a_bias_fits_inside_a_composable_quantizer():
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), torch.rand(1, 4, 3, 3) / 5
    model[1].weight.data[0], model[1].bias.data[0] = 1e-6, 3
    program = converted(model, x, ComposableQuantizer([Quantizer(npu(), qat=False)]))
    run = Deployed(npu(), program, (x,))
    assert "convolution" in run.whole and decibels(run.output, model(x)) > 30


def test_all_that_training_computes_with_moves_to_another_device():
    module = torch.export.export(nn.Linear(64, 4).eval(), (X,)).module()
    (prepared := prepare_qat_pt2e(module, Quantizer(npu())))(X)
    (weights,) = (each for each in prepared.to("meta").modules() if hasattr(each, "biases"))
    weights.biases = [bias._replace(operand=0.1) for bias in weights.biases]  # It has no values.
    assert {each.device.type for each in weights.calculate_qparams()} == {"meta"}


def test_each_annotation_has_its_qscheme():
    quantizer, model = Quantizer(npu()), nn.Linear(64, 4, bias=False).eval()
    module = quantizer.transform_for_annotation(torch.export.export(model, (X,)).module())
    nodes = quantizer.annotate(module).graph.nodes
    (found,) = (node.meta[Q_ANNOTATION_KEY] for node in nodes if "linear" in str(node.target))
    specs = [*found.input_qspec_map.values(), found.output_qspec]
    affine = torch.per_tensor_affine, None
    assert [(s.qscheme, s.ch_axis) for s in specs] == [
        affine,
        (torch.per_channel_symmetric, 0),
        affine,
    ]


def test_even_padding_from_another_quantizer_is_delegated():
    model = nn.Sequential(nn.Conv2d(1, 4, (4, 1), padding="same"), nn.ReLU())
    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
    x = torch.randn(1, 1, 16, 1)
    assert not Deployed(npu(), converted(model, x, quantizer), (x,)).host


def test_a_selective_build_has_room_for_the_quantized_kernels():
    run = Deployed.quantized(npu(), nn.Linear(64, 4), X)
    contents = etbackend.diagnostics.inspect(run.lowered.to_executorch().buffer)
    room = int(re.search(r"MAX_KERNEL_NUM=(\d+)", str(contents))[1])
    quantized = [name for name in exir.host_kernels() if name.startswith("quantized_decomposed")]
    assert quantized and room >= len(quantized) + len(contents.kernels)
