"""Legalization outside `lower`, and for backends that are not etbackend's."""

import pytest
import torch
import torch.nn.functional as F
from etbackend.partitioners import OwningPartitioner, SamplePartitioner
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
from executorch.exir import to_edge, to_edge_transform_and_lower
from legalization.chips import Twenty, chip, short
from support import (
    Model,
    assert_runs_like,
    delegated_ops,
    edge,
    host_ops,
    load,
    operators,
    owned,
    weight,
)
from torch import nn

import etbackend
from etbackend import AutoTagPartitioner, EtBackendError, prepare
from etbackend.errors import EtBackendWarning
from etbackend.sample import SampleBackend

pytestmark = pytest.mark.slow

X = torch.randn(1, 2, 5, 8)


def block():
    def forward(m, x):
        x = m.norm(m.linear(x))
        x = F.scaled_dot_product_attention(x, x, x.roll(1, 2), is_causal=True)
        m.total.add_(x.mean((0, 1, 2)))
        return F.mish(x.transpose(1, 2).flatten(2)) * m.total.sum()

    total = nn.Buffer(torch.ones(8))
    return Model(forward, linear=nn.Linear(8, 8), norm=nn.LayerNorm(8), total=total)


@pytest.mark.parametrize("route", ["prepare", "to_edge_transform_and_lower"])
def test_executorchs_routes(route):
    model, partitioner = block(), AutoTagPartitioner(Twenty())
    program = torch.export.export(model, (X,))
    if route == "prepare":
        given = to_edge(program)
        before = operators(given.exported_program())
        lowered = prepare(given, partitioner).to_backend(partitioner)
        assert operators(given.exported_program()) == before
    else:
        lowered = to_edge_transform_and_lower(program, partitioner=[partitioner])
    assert (len(delegated_ops(lowered)), host_ops(lowered)) == (1, [])
    assert "aten.mish.default: " in str(etbackend.explain(lowered))
    assert_runs_like(model, lowered, (X,), (X * 2,), backends=[Twenty()])


def test_a_branch_is_rewritten_and_can_be_traced_again():
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda v: -F.gelu(v * m.w), torch.neg, (x,))

    model, chain = Model(forward, w=weight(8)), [AutoTagPartitioner(Twenty())]
    lowered = to_edge_transform_and_lower(torch.export.export(model, (X,)), partitioner=chain)
    assert short(host_ops(lowered)) == ["gt", "cond"]
    assert_runs_like(model, lowered, (X,), (-X,), backends=[Twenty()])


def test_prepare_puts_together_what_to_edge_took_apart():
    model = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.LayerNorm(8), nn.Softmax(-1))
    partitioner = AutoTagPartitioner(backend := chip("linear silu layer_norm softmax.int view"))
    lowered = prepare(edge(model, (X,)), partitioner).to_backend(partitioner)
    (made,) = map(short, delegated_ops(lowered))
    assert [name for name in made if name != "view"] == ["linear", "silu", "layer_norm", "softmax"]
    assert_runs_like(model, lowered, (X,), backends=[backend])


@pytest.mark.once
def test_prepare_brings_the_other_edits_and_keeps_constant_methods():
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda v: v * m.w.exp(), torch.neg, (x,))

    model, partitioner = Model(forward, w=weight(8)), SamplePartitioner()
    given = edge(model, (X,), constant_methods={"width": 8})
    lowered = prepare(given, {"forward": partitioner}).to_backend(partitioner)
    assert ["w_folded"] in owned(lowered) and load(lowered)["width"]() == 8
    assert_runs_like(model, lowered, (X,), (-X,))


@pytest.mark.once
def test_plain_to_backend_says_that_it_cannot_legalize():
    with pytest.warns(EtBackendWarning, match=r"Call etbackend\.prepare"):
        lowered = edge(nn.ReLU(), (X,)).to_backend(AutoTagPartitioner(Twenty()))
    assert host_ops(lowered) == ["aten.relu.default"]


@pytest.mark.once
def test_mistakes_in_calling_prepare():
    program, partitioner = torch.export.export(nn.ReLU(), (X,)), AutoTagPartitioner(Twenty())
    with pytest.raises(EtBackendError, match=r"takes what to_edge\(\) returns"):
        prepare(program, partitioner)
    given = to_edge(program)
    with pytest.raises(EtBackendError, match="is not a partitioner"):
        prepare(given, Twenty())
    with pytest.raises(EtBackendError, match=r"no method 'foward'\. Did you mean 'forward'"):
        prepare(given, {"foward": partitioner})
    assert operators(prepare(given.exported_program(), partitioner)) == ["aten.maximum.default"]


@pytest.mark.parametrize("route", ["lower", pytest.param("prepare", marks=pytest.mark.once)])
def test_xnnpacks_own_backend_given_ops(route):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.LeakyReLU(0.1))
    ops = ["linear", "sigmoid", "mul.Tensor", "add.Tensor", "maximum"]
    partitioner, x = AutoTagPartitioner(XnnpackBackend, ops=ops, legalize=True), X[0, 0]
    if route == "lower":
        lowered = etbackend.lower(model, (x,), partitioner)
    else:
        lowered = prepare(edge(model, (x,)), partitioner).to_backend(partitioner)
    assert (len(delegated_ops(lowered)), host_ops(lowered)) == (1, [])
    assert_runs_like(model, lowered, (x,))


@pytest.mark.once
def test_an_earlier_partitioner_gets_the_model_as_it_was():
    model = Model(lambda m, x: x.relu().sigmoid())
    first, second = SamplePartitioner(ops=["relu"]), OwningPartitioner(AutoTagPartitioner(Twenty()))
    lowered = etbackend.lower(model, (X,), [first, second])
    assert list(map(short, delegated_ops(lowered))) == [["relu"], ["mul", "exp", "add", "div"]]
    assert_runs_like(model, lowered, (X,), backends=[SampleBackend(), Twenty()])
