import copy
import subprocess
import sys

import pytest
import torch
from fx.fx_support import Weights, exported, unchanged
from torch import fx, nn
from torch.ao.quantization import get_default_qat_qconfig_mapping
from torch.ao.quantization.quantize_fx import convert_fx, prepare_qat_fx
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

from etbackend.errors import EtBackendError
from etbackend.fx import build_graph_module, isolate_attribute_reads


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.fc.mask = torch.rand(4)
        self.gains = nn.ParameterList([torch.randn(4)])
        self.saved = nn.Buffer(torch.randn(4))
        self.unsaved = nn.Buffer(torch.randn(4), persistent=False)

    def forward(self, x):
        return self.fc(x * self.fc.mask) * self.gains[0] + self.saved - self.unsaved


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(4))
        self.plain = torch.randn(4)
        self.block = Block()
        self.head = nn.Linear(4, 4)
        self.head.weight = self.block.fc.weight

    def forward(self, x):
        return self.head(self.block(x + self.token) * self.plain) + torch.tensor(2.0)


class NoLeaves(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, module, name):
        return False


class BlockIsLeaf(fx.Tracer):
    def is_leaf_module(self, module, name):
        return isinstance(module, Block | nn.Linear)


def build(model):
    return build_graph_module(model, fx.Tracer().trace(model))


def train(module, x, steps=30):
    optimizer = torch.optim.Adam(module.parameters(), lr=0.05)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = module(x).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_stock_fails_with_a_dict_of_submodules():
    model = Model()
    with pytest.raises(RuntimeError, match="referenced target token but that target was not"):
        fx.GraphModule(dict(model.named_modules()), fx.Tracer().trace(model))


@pytest.mark.parametrize("tracer", [fx.Tracer, NoLeaves, BlockIsLeaf])
def test_gives_eager_numbers_and_gradients(tracer):
    model, x = Model(), torch.randn(3, 4)
    graph = tracer().trace(model)
    with unchanged(model):
        built = build_graph_module(model, graph)
    assert graph.owning_module is None
    assert torch.equal(built(x), model(x))
    assert {id(p) for p in built.parameters()} == {id(p) for p in model.parameters()}
    got, expected = (torch.autograd.grad(m(x).sum(), model.parameters()) for m in (built, model))
    torch.testing.assert_close(got, expected)


def test_keeps_kinds_and_ties():
    model = Model()
    built = build(model)
    assert set(built.state_dict()) == set(model.state_dict())
    assert built.head.weight is built.block.fc.weight is model.head.weight
    buffers = dict(built.named_buffers())
    assert buffers["plain"] is model.plain
    assert buffers["block.fc.mask"] is model.block.fc.mask
    assert buffers["block.unsaved"] is model.block.unsaved


def test_modes_are_copied_and_then_independent():
    model = Model()
    model.block.eval()
    built = build(model)
    assert built.training and not built.block.training and not built.block.fc.training
    built.eval()
    assert model.head.training


def test_keeps_a_pytree_signature():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.randn(2))

        def forward(self, pair):
            return {"sum": pair["a"] + pair["b"] * self.w}

    model, pair = Pair(), {"a": torch.randn(2), "b": torch.randn(2)}
    graph = fx.Tracer().trace(model, concrete_args={"pair": {"a": fx.PH, "b": fx.PH}})
    assert torch.equal(build_graph_module(model, graph)(pair)["sum"], model(pair)["sum"])


def test_trains_under_prepare_qat_fx():
    model, x = Model(), torch.randn(16, 4)
    token = model.token.detach().clone()
    # Quantization replaces `block.fc`, which holds a tensor that the graph reads.
    built = isolate_attribute_reads(build(model))
    prepared = prepare_qat_fx(built, get_default_qat_qconfig_mapping(), (x,))
    losses = train(prepared, x)
    assert losses[-1] < losses[0] / 2
    assert not torch.equal(model.token, token)
    assert type(model.head) is nn.Linear
    assert convert_fx(prepared.eval())(x).square().mean() < losses[0] / 2


def test_exports_after_pt2e_training():
    model, x = Model(), torch.randn(16, 4)
    token = model.token.detach().clone()
    prepared = prepare_qat_pt2e(exported(build(model), x), Weights(qat=True))
    losses = train(prepared, x)
    converted = convert_pt2e(prepared)
    program = torch.export.export(converted, (x,))
    assert torch.equal(program.module()(x), converted(x))
    assert converted(x).square().mean() < losses[0] / 2
    assert not torch.equal(program.state_dict["token"], token)


def test_can_be_deep_copied():
    model, x = Model(), torch.randn(3, 4)
    assert torch.equal(copy.deepcopy(build(model))(x), model(x))


@pytest.mark.parametrize(
    ("op", "target", "message"),
    [
        ("get_attr", "block.fc.wieght", "Did you mean 'block.fc.weight'"),
        ("get_attr", "plane", "Did you mean 'plain'"),
        ("call_module", "blok.fc", "Did you mean 'block.fc'"),
        ("call_module", "token", "is a Parameter and not a module"),
        ("get_attr", "graph", "a GraphModule has a 'graph' of its own"),
        ("get_attr", 'a") or print("', "cannot write that name"),
    ],
)
def test_bad_targets(op, target, message):
    graph = fx.Graph()
    graph.output(graph.create_node(op, target))
    with pytest.raises(EtBackendError, match=message):
        build_graph_module(Model(), graph)


def test_refuses_a_dict():
    model = Model()
    with pytest.raises(EtBackendError, match="not dict and Graph"):
        build_graph_module(dict(model.named_modules()), fx.Tracer().trace(model))


def test_needs_no_executorch():
    script = (
        "import sys, torch, etbackend.fx as efx\n"
        "model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())\n"
        "built = efx.build_graph_module(model, torch.fx.Tracer().trace(model))\n"
        "efx.repair(efx.isolate_attribute_reads(efx.restore_names(built, model)))\n"
        "assert 'executorch' not in sys.modules\n"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
