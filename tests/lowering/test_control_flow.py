import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from support import (
    ROUTES,
    Model,
    assert_runs_like,
    edge,
    host_ops,
    host_tensors,
    load,
    lower_by,
    owned,
    weight,
)
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan

import etbackend

X = torch.randn(2, 4)


def lower(model):
    return etbackend.lower(model, (X,), SamplePartitioner())


def test_a_branch_owns_its_folded_weight():
    model = Model(lambda m, x: torch.cond(x.sum() > 0, lambda v: v @ m.w.t(), torch.neg, (x,)))
    model.w = weight(4, 4)
    lowered = lower(model)
    assert ["w_folded"] in owned(lowered) and host_tensors(lowered) == []
    assert_runs_like(model, lowered, (X.abs(),), (-X.abs(),))


@pytest.mark.parametrize("other", [lambda b, x: b + 1, lambda b, x: b * x[0]], ids=["both", "one"])
def test_a_branch_that_folds_to_a_constant(other):
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda: m.a * 3, lambda: other(m.b, x), ()) + 1

    model = Model(forward, a=weight(4), b=weight(4))
    assert_runs_like(model, lower(model), (X.abs(),), (-X.abs(),))


@pytest.mark.parametrize("route", ["lower", "to_edge_transform_and_lower"])
def test_literals_inside_control_flow(route):
    def high(row):
        return row * torch.tensor([1.5, 2.5, 3.5, 4.5]) + torch.tensor(0.25)

    def low(row):
        return row - torch.tensor([0.1, 0.2, 0.3, 0.4])

    def step(carry, row):
        return carry * torch.tensor([2.0, 3.0, 4.0, 5.0]) + row, carry + 1

    def forward(m, x):
        rows = map_rows(lambda row: torch.cond(row.sum() > 0, high, low, (row,)), x)
        return scan(step, torch.ones(4), rows)

    model = Model(forward)
    lowered = lower_by(route, model, (X,), SamplePartitioner())
    assert "aten.mul.Tensor" not in host_ops(lowered)
    assert_runs_like(model, lowered, (X.abs(),), (-X.abs(),))


def choose(x):
    return torch.cond(x.sum() > 0, lambda v: (v * 2).sin() + v, lambda v: (v - 2).cos() * v, (x,))


def twice(m, x):
    first = choose(x)
    return first, choose(first) * 7 + first


def then_a_loop(m, x):
    first = choose(x)
    return first.view(8) + map_rows(lambda row: (row * 3).sin() + row, first).view(8)


def inside_a_loop(m, x):
    return map_rows(lambda row: twice(m, row)[1], x)


@pytest.mark.parametrize(
    ("forward", "route"), list(zip([twice, then_a_loop, inside_a_loop], ROUTES, strict=True))
)
def test_a_result_outlives_later_control_flow(forward, route):
    model = Model(forward)
    lowered = lower_by(route, model, (X,), SamplePartitioner(["sin"]))
    assert_runs_like(model, lowered, (X.abs(),), (-X.abs(),))


def test_save_protects_a_result_that_stock_overwrites(tmp_path):
    model = Model(twice)
    assert not torch.allclose(load(edge(model, (X,)))(X)[0], model(X)[0])
    etbackend.save(edge(model, (X,)), tmp_path / "m.pte")
    assert_runs_like(model, (tmp_path / "m.pte").read_bytes(), (X,))
