import pytest
import torch
from etbackend.partitioners import OwningPartitioner, SamplePartitioner, SubmodulePartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from support import (
    ROUTES,
    Model,
    assert_runs_like,
    delegated_ops,
    delegates,
    host_tensors,
    lower_by,
    owned,
    weight,
)
from torch import nn

import etbackend
from etbackend import EtBackendError, OwnershipError
from etbackend.sample import SampleBackend

pytestmark = pytest.mark.slow

X = torch.randn(2, 4)


def mixed():
    def forward(m, x):
        m.total.add_(x.erf())
        return (m.layer(x) * m.y).erf() * m.y + m.w * m.total

    state = nn.Buffer(torch.ones(2, 4))
    return Model(forward, layer=nn.Linear(4, 4), y=torch.randn(4), w=weight(4), total=state)


@pytest.mark.parametrize("route", ROUTES)
def test_xnnpack_passes_and_gains_ownership(route):
    stock = lower_by(route, mixed(), (X,), XnnpackPartitioner())
    etbackend.validate(stock)
    with pytest.raises(OwnershipError, match="OwningPartitioner"):
        etbackend.validate(stock, strict=True)
    lowered = lower_by(route, model := mixed(), (X,), OwningPartitioner(XnnpackPartitioner()))
    etbackend.validate(lowered, strict=True)
    assert host_tensors(lowered) == ["total"]
    assert_runs_like(model, lowered, (X,), (X,))


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("route", ROUTES)
def test_before_and_after_xnnpack(route, ours_first):
    ours = SamplePartitioner(ops=["erf", "mul"] if ours_first else None)
    chain = [ours, XnnpackPartitioner()][:: 1 if ours_first else -1]
    lowered = lower_by(route, model := mixed(), (X,), *chain)
    backends = {delegate.backend_id: [] for delegate in delegates(lowered)}
    for delegate, names in zip(delegates(lowered), owned(lowered), strict=True):
        backends[delegate.backend_id] += names
    assert "layer.bias" in backends["XnnpackBackend"]
    assert "layer.bias" not in backends["SampleBackend"]
    assert_runs_like(model, lowered, (X,), (X,))


class Gate(nn.Sigmoid):
    pass


def nested():
    blocks = nn.ModuleList([nn.Sequential(nn.Tanh(), Gate()), nn.ReLU()])
    return Model(lambda m, x: m.blocks[1](m.blocks[0](x.exp())), blocks=blocks)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("blocks.0", ["tanh", "sigmoid"]),
        ("blocks", ["tanh", "sigmoid", "relu"]),
        (["*.1"], ["sigmoid", "relu"]),
        (nn.Sigmoid, ["sigmoid"]),
    ],
)
def test_submodules_by_name_or_class(choice, expected):
    lowered = etbackend.lower(
        model := nested(), (X,), SubmodulePartitioner(SampleBackend(), choice)
    )
    assert delegated_ops(lowered) == [[f"aten.{name}.default" for name in expected]]
    assert_runs_like(model, lowered, (X,))


def test_an_unknown_submodule():
    with pytest.raises(EtBackendError, match=r"Did you mean 'blocks\.[01]'"):
        etbackend.lower(nested(), (X,), SubmodulePartitioner(SampleBackend(), "block.0"))
