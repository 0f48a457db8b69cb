import copy

import pytest
import torch
from fx.fx_support import Weights, exported, targets, trained_norm, unchanged
from torch import fx, nn
from torch.ao.quantization import get_default_qat_qconfig_mapping, get_default_qconfig_mapping
from torch.ao.quantization.quantize_fx import convert_fx, fuse_fx, prepare_fx, prepare_qat_fx
from torch.nn import functional as F
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

from etbackend.errors import EtBackendError
from etbackend.fx import isolate_attribute_reads, repair


class Layers(nn.Module):
    """Runs `body(self, x)` on an image."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.conv, self.twin = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        self.twin.weight = self.conv.weight
        self.bare = nn.Conv2d(4, 4, 1, bias=False)
        self.bare.weight_bias = nn.Parameter(torch.randn(4))
        self.up = nn.ConvTranspose2d(4, 4, 1)
        self.bn, self.bn2 = trained_norm(nn.BatchNorm2d(4)), trained_norm(nn.BatchNorm2d(4))
        self.linear, self.bn1d = nn.Linear(4, 4), trained_norm(nn.BatchNorm1d(4))
        self.stage = nn.Sequential(nn.Conv2d(4, 4, 1), trained_norm(nn.BatchNorm2d(4)), nn.ReLU())

    def forward(self, x):
        return self.body(self, x)


def linear_relu(m, x):
    return F.relu(m.linear(x)) + m.linear.bias


def conv_weight(m, x):
    return m.bn(m.conv(x)) + F.conv2d(x, m.conv.weight)


def conv_bias(m, x):
    return m.bn(m.conv(x)) + m.conv.bias


def transposed(m, x):
    return m.bn(m.up(x)) * m.up.weight.sum()


def linear_norm(m, x):
    return m.bn1d(m.linear(x[:, 0, 0])) @ m.linear.weight


def nested(m, x):
    return m.stage(x) + m.stage[0].bias + m.stage[1].weight + m.stage[1].running_mean


def called_twice(m, x):
    return m.bn(m.conv(x)) + m.conv(x.flip(1))


def two_norms(m, x):
    return m.bn(m.conv(x)) + m.bn2(m.conv(x.flip(1)))


def relu_once(m, x):
    return F.relu(m.linear(x)) + m.linear(-x)


def norm_relu(m, x):
    return F.relu(m.bn(x)) + m.bn.weight + m.bn.running_var


def tied(m, x):
    return m.bn(m.conv(x)) + m.twin(x)


def output_read(m, x):
    y = m.conv(x)
    return m.bn(y) + m.bn2(y) + y


def bias_name_taken(m, x):
    return m.bn(m.bare(x)) + m.bare.weight_bias


def count_norms(module):
    return sum("batch_norm" in str(node.target) for node in module.graph.nodes)


def traced(body):
    model = Layers(body).eval()
    return model, fx.symbolic_trace(model), torch.randn(8, 4, 4, 4)


@pytest.mark.parametrize(
    "body", [linear_relu, conv_weight, conv_bias, transposed, linear_norm, nested, norm_relu]
)
def test_module_fusion_keeps_direct_reads(body):
    model, module, x = traced(body)
    with pytest.raises((AttributeError, AssertionError), match=r"has no attribute|not close"):
        torch.testing.assert_close(fuse_fx(copy.deepcopy(module))(x), model(x))
    with unchanged(model, module):
        isolated = isolate_attribute_reads(module)
        fused = fuse_fx(isolated)
    torch.testing.assert_close(fused(x), model(x))
    assert len(fused.graph.nodes) < len(module.graph.nodes)


@pytest.mark.parametrize("body", [called_twice, two_norms, relu_once])
def test_module_fusion_keeps_other_calls(body):
    model, module, x = traced(body)
    assert (fuse_fx(copy.deepcopy(module))(x) - model(x)).abs().max() > 0.5
    fused = fuse_fx(isolate_attribute_reads(module))
    torch.testing.assert_close(fused(x), model(x))
    assert len(fused.graph.nodes) < len(module.graph.nodes)


def test_the_reported_model_quantizes():
    model, module, x = traced(linear_relu)
    with pytest.raises(AttributeError, match="'LinearReLU' object has no attribute 'bias'"):
        prepare_fx(copy.deepcopy(module), get_default_qconfig_mapping(), (x,))(x)
    prepared = prepare_fx(isolate_attribute_reads(module), get_default_qconfig_mapping(), (x,))
    assert type(prepared.linear).__name__ == "LinearReLU"
    assert torch.equal(prepared(x), model(x))
    assert (convert_fx(prepared)(x) - model(x)).abs().max() < 0.1 * model(x).abs().max()


def test_an_unfused_layer_survives_conversion():
    model, module, x = traced(lambda m, x: m.linear(x) + m.linear.bias)

    def convert(module):
        prepared = prepare_fx(module, get_default_qconfig_mapping(), (x,))
        prepared(x)
        return convert_fx(prepared)

    with pytest.raises(TypeError, match="got \\(method"):
        convert(copy.deepcopy(module))(x)
    error = convert(isolate_attribute_reads(module))(x) - model(x)
    assert error.abs().max() < 0.1 * model(x).abs().max()


def test_fx_training_updates_both_readers():
    model, module, x = traced(linear_relu)
    isolated = isolate_attribute_reads(module).train()
    prepared = prepare_qat_fx(isolated, get_default_qat_qconfig_mapping(), (x,))
    assert prepared.linear_bias is prepared.linear.bias is model.linear.bias
    prepared(x).sum().backward()
    # The direct read alone accounts for a gradient of one per row.
    assert (model.linear.bias.grad > 8 * 4 * 4).all()


@pytest.mark.parametrize(
    "body",
    [
        *(conv_weight, conv_bias, transposed, linear_norm, nested, called_twice, two_norms),
        *(tied, output_read, bias_name_taken),
    ],
)
def test_pt2e_folding_keeps_other_readers(body):
    model, x = Layers(body).eval(), torch.randn(8, 4, 4, 4)
    module = exported(model, x)
    with unchanged(model, module):
        prepared = prepare_pt2e(isolate_attribute_reads(module), Weights())
    torch.testing.assert_close(prepared(x), model(x))
    assert count_norms(prepared) == 0
    assert (convert_pt2e(prepared)(x) - model(x)).abs().max() < 0.02 * model(x).abs().max()
    assert (prepare_pt2e(module, Weights())(x) - model(x)).abs().max() > 0.1


def test_pt2e_folding_keeps_a_second_norm():
    model, x = Layers(lambda m, x: m.bn2(m.bn(m.up(x)))).eval(), torch.randn(8, 4, 4, 4)
    module = exported(model, x)
    prepared = prepare_pt2e(isolate_attribute_reads(module), Weights())
    torch.testing.assert_close(prepared(x), model(x))
    assert count_norms(prepared) == 1
    assert (prepare_pt2e(module, Weights())(x) - model(x)).abs().max() > 0.1


def prepare_for_training():
    def body(m, x):
        return two_norms(m, x), m.conv.weight * 1

    model, x = Layers(body), torch.randn(8, 4, 4, 4)
    del model.twin
    prepared = prepare_qat_pt2e(isolate_attribute_reads(exported(model, x)), Weights(qat=True))
    return model, prepared, x


def test_pt2e_training_updates_all_readers():
    model, prepared, x = prepare_for_training()
    assert prepared.conv.weight is prepared.conv.weight_fused is model.conv.weight
    got, expected = (
        torch.autograd.grad((m(x)[0] * x).mean() + m(x)[1].sum(), model.conv.weight)[0]
        for m in (prepared, model)
    )
    assert (got - expected).abs().max() < 0.02 * expected.abs().max()


@pytest.mark.slow  # torchao exports about a hundred patterns to fold a trained batch norm.
@pytest.mark.exhaustive
def test_pt2e_conversion_after_training_keeps_the_reader():
    model, prepared, x = prepare_for_training()
    for _ in range(300):  # Until the running statistics and the observers have settled.
        prepared(x)
    converted = move_exported_model_to_eval(convert_pt2e(prepared))
    assert count_norms(converted) == 0
    (output, weight), (expected, _) = converted(x), model.eval()(x)
    assert torch.equal(weight, model.conv.weight)
    assert (output - expected).abs().max() < 0.05 * expected.abs().max()
    assert all(name.startswith("conv.") for name in targets(repair(converted)))


def test_only_what_fusion_changes_is_separated():
    def body(m, x):
        untouched = m.linear(x) @ m.linear.weight + m.bn.running_mean + m.bn.weight
        return m.bn(m.up(x)) + m.conv(x) + m.twin(x) + untouched

    module = exported(Layers(body).eval(), torch.randn(8, 4, 4, 4))
    isolated = isolate_attribute_reads(module)
    assert targets(isolated) == targets(module)
    assert len(isolated.graph.nodes) == len(module.graph.nodes)
    assert isolated.conv.weight is isolated.twin.weight


@pytest.mark.parametrize(
    "trace", [fx.symbolic_trace, lambda m: exported(m, torch.ones(2, 4, 4, 4))]
)
def test_copies_no_tensor_and_is_idempotent(trace):
    module = trace(Layers(lambda m, x: conv_weight(m, x) + two_norms(m, x)).eval())
    once = isolate_attribute_reads(module)
    assert {id(p) for p in once.parameters()} == {id(p) for p in module.parameters()}
    assert set(isolate_attribute_reads(once).state_dict()) == set(once.state_dict())


def test_refuses_a_plain_module():
    with pytest.raises(EtBackendError, match=r"not Linear.*symbolic_trace"):
        isolate_attribute_reads(nn.Linear(2, 2))
