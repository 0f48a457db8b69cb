"""One quick test of each main path, for both versions. The other files go into the details."""

import copy

import torch
from quantization.any_chip import Deployed, net, npu
from support import load
from torch import nn
from torch.nn import functional as F
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

from etbackend import quantization as schemes
from etbackend.numerics import decibels
from etbackend.quantization import Quantizer

X = torch.randn(2, 3, 6, 8, generator=torch.Generator().manual_seed(0))


def test_a_model_is_one_delegate_and_stays_as_it_was():
    model = net()
    before = copy.deepcopy(model.state_dict())
    run = Deployed.quantized(npu(), model, X)
    assert run.whole == ["permute", "convolution+hardtanh", "convolution", "view", "linear"]
    assert decibels(run.output, model(X)) > 30
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    stored = {**run.program.state_dict, **run.program.constants}
    assert stored["head.weight_quantized"].dtype == torch.int8
    assert not [name for name, x in stored.items() if x.is_floating_point() and x.dim() > 1]
    assert run.report.summary().startswith("6 of 6 operators in 1 delegate")
    assert run.report.delegates[0].weight_bytes == 108 + 16 + 480 + 4 * (4 + 4 + 5)


def test_a_model_trains_with_the_quantizer_and_then_deploys():
    torch.manual_seed(0)
    labels = torch.randint(5, (64,))
    images = torch.randn(5, 3, 6, 8)[labels] + torch.randn(64, 3, 6, 8)
    backend = npu(schemes.INT8_INT4)
    model = prepare_qat_pt2e(torch.export.export(net(), (images,)).module(), Quantizer(backend))
    start = {name: p.detach().clone() for name, p in model.named_parameters()}
    assert len(model(images).unique()) <= 256 and len(start) == 6
    assert model(images).argmax(1).eq(labels).float().mean() < 0.6
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    assert not [name for name, p in model.named_parameters() if torch.equal(p, start[name])]

    run = Deployed(backend, convert_pt2e(model), (images[:1],))
    assert run.whole == ["permute", "convolution+hardtanh", "convolution", "view", "linear"]
    deployed = load(run.lowered, backend)
    assert [int(deployed(image[None]).argmax()) for image in images] == labels.tolist()


def test_convolution_and_pooling_arrive_in_nhwc():
    model = nn.Sequential(nn.Conv2d(3, 4, (1, 3)), nn.ReLU(), nn.MaxPool2d(2))
    seen = []
    backend = npu(None, check=lambda node: seen.append(node) or True)
    run = Deployed(backend, model, (X,), least=100)
    assert run.whole == ["permute", "convolution+relu", "max_pool2d", "permute"]
    _, convolution, pool, _ = run.nodes
    assert [value.shape for value in convolution.inputs] == [(2, 6, 8, 3), (4, 1, 3, 3), (4,)]
    assert torch.equal(convolution.args["weight"].data, model[0].weight.permute(0, 2, 3, 1))
    assert (pool.inputs[0], pool.output.shape) == (convolution.output, (2, 3, 3, 4))
    assert {n.inputs[0].shape for n in seen if "convolution" in n.op} == {(2, 6, 8, 3)}
    assert run.report.transposes == 2 and "2 transposes" in str(run.report)


def test_what_trains_follows_from_its_sources_and_not_from_its_name():
    model = net()
    model.stem.requires_grad_(False)
    model.middle.register_buffer("weight_folded", torch.rand(4, 1, 1))
    model.middle.register_forward_hook(lambda layer, args, y: y * layer.weight_folded)
    prepared = prepare_qat_pt2e(torch.export.export(model, (X,)).module(), Quantizer(npu()))
    trained = {name for name, p in prepared.named_parameters() if p.requires_grad}
    assert trained == {"middle.weight", "middle.bias", "head.weight", "head.bias"}
