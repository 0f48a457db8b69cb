"""The one worklist, on tiny programs, with no runtime."""

import pytest
import torch
from quantization.any_chip import npu
from support import Model, edge, operators

from etbackend import AutoTagPartitioner
from etbackend._ir import graphs, programs
from etbackend._ir.constants import Store
from etbackend.legalization.cancel import Canceller

pytestmark = pytest.mark.unit

X = torch.randn(2, 3, 4)
Q, GRID = torch.ops.quantized_decomposed, (0.05, 0, -128, 127, torch.int8)


def rounded(x):
    return Q.dequantize_per_tensor(Q.quantize_per_tensor(x, *GRID), *GRID)


def cancelled(function, is_disposable=True):
    program = edge(Model(lambda m, x: function(x.sin()).cos()), (X,)).exported_program()
    target = AutoTagPartitioner(npu()).as_target()
    work = Canceller(program, target, Store([program]))
    if is_disposable:
        work.disposable.update(graphs.operators(program.graph_module))
    work.cancel()
    programs.restore_invariants(program)
    torch.testing.assert_close(program.module()(X), function(X.sin()).cos(), rtol=0, atol=0)
    return [name.split(".")[1].split("_")[0] for name in operators(program)[1:-1]]


def there_and_back(x):
    return x.permute(0, 2, 1).permute(1, 0, 2).permute(1, 2, 0)


def test_conversions_merge_and_vanish_only_if_they_are_disposable():
    assert cancelled(there_and_back) == []
    assert cancelled(there_and_back, is_disposable=False) == ["permute"] * 3
    assert cancelled(lambda x: x.view(6, 4).view(24).view(2, 12)) == ["view"]


def test_permutes_cancel_across_integers_and_leave_one_rounding():
    def function(x):
        return rounded(rounded(rounded(x).permute(0, 2, 1)).permute(0, 2, 1))

    assert cancelled(function) == ["quantize", "dequantize"]


def test_two_readers_share_one_conversion():
    assert cancelled(lambda x: x.permute(2, 1, 0) * x.permute(2, 1, 0)) == ["permute", "mul"]


def test_an_index_that_is_widened_and_narrowed_stays_narrow():
    assert len(cancelled(lambda x: x.int().long().int().float())) == 2
