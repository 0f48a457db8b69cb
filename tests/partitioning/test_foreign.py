"""A backend that is not an `etbackend.Backend` gets the idioms that `to_edge` makes."""

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
from support import Foreign, Model, assert_runs_like, delegated_ops, weight
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import etbackend
from etbackend import AutoTagPartitioner

pytestmark = pytest.mark.slow

X = torch.randn(2, 8)


def test_xnnpack_finds_the_transpose_and_not_the_weight_norm():
    model = nn.Sequential(nn.Linear(8, 8), weight_norm(nn.Linear(8, 8)), nn.Linear(8, 3, False))
    lowered = etbackend.lower(model, (X,), AutoTagPartitioner(XnnpackBackend))
    (ops,) = delegated_ops(lowered)
    assert {op.split(".")[1] for op in ops} == {"permute_copy", "addmm", "mm"}
    assert_runs_like(model, lowered, (X,))


def test_xnnpack_with_a_weight_that_needs_no_transpose():
    model = Model(lambda m, x: torch.addmm(m.b, x, m.w), w=weight(8, 8), b=weight(8))
    assert_runs_like(model, etbackend.lower(model, (X,), AutoTagPartitioner(XnnpackBackend)), (X,))


def test_folding_can_be_turned_off():
    model = Model(lambda m, x: x * m.w.exp(), w=weight(8))
    for partitioner in (SamplePartitioner(), AutoTagPartitioner(Foreign)):
        for fold in (True, False):
            (ops,) = delegated_ops(etbackend.lower(model, (X,), partitioner, fold_constants=fold))
            assert ("aten.exp.default" in ops) != fold
