"""No rewrite gets round `exclude`, makes the plan worse, or spoils the weights."""

import pytest
import torch
import torch.nn.functional as F
from legalization.chips import Run, Twenty, chip, short
from support import Model, host_ops, load, weight
from torch import nn

import etbackend
from etbackend import AutoTagPartitioner

pytestmark = [pytest.mark.slow, pytest.mark.once]

X = torch.randn(4, 8)


def test_exclude_wins():
    model = Model(lambda m, x: (x + 1).relu().clone() + torch.arange(8.0))
    run = Run(Twenty(), model, (X,), exclude=["relu", "clone", "arange"])
    assert sorted(run.host) == ["_clone_dim_order", "arange", "relu"]
    run = Run(Twenty(), Model(lambda m, x: (x + 1).relu()), (X,), exclude=["maximum"])
    assert "maximum" not in run.delegates[0] + run.host


def test_a_light_operator_gets_no_delegate_of_its_own_and_a_product_does():
    def forward(m, x):
        return m.last((x + 1).sin().relu().cos()).sin() * x

    run = Run(Twenty(), Model(forward, last=nn.Linear(8, 8)), (X,))
    assert (len(run.delegates), run.host) == (3, ["sin", "relu", "cos", "sin"])
    assert "a rewrite would add a delegate for too little work" in run.report


def test_an_expansion_stays_on_the_side_that_reads_it():
    run = Run(Twenty(), Model(lambda m, x: (x + 1).repeat(50, 1).sin()), (X,))
    assert (run.delegates, run.host) == ([["add"]], ["repeat", "sin"])


def test_what_keep_refuses_stays_as_the_model_wrote_it():
    run = Run(Twenty(), nn.GELU(), (X,), min_nodes=20)
    assert (run.delegates, run.host) == ([], ["gelu"])
    assert "fewer than min_nodes" in run.report and "Rewritten" not in run.report


def test_a_mask_gets_no_delegate_of_its_own():
    def forward(m, x, mask):
        mask = (1 - mask.float()) * -1e4
        return (m.layer(x) + mask.masked_fill(mask < 0, -1e9)).softmax(1)

    run = Run(Twenty(), Model(forward, layer=nn.Linear(8, 8)), (X, torch.arange(8) % 2))
    assert len(run.delegates) == 1 and "_softmax" not in run.host


def test_nor_does_a_small_table_of_biases():
    def forward(m, x, mask):
        return m.layer(x) + m.biases(torch.arange(4)[:, None] // 2).sum(1).masked_fill(mask, -9)

    model = Model(forward, layer=nn.Linear(2000, 8), biases=nn.Embedding(2, 8))
    backend = chip("linear add.Tensor sum.dim_IntList embedding", check=has_constant_weights)
    assert Run(backend, model, (torch.randn(4, 2000), X > 0)).delegates == [["linear", "add"]]


def has_constant_weights(node):
    return "weight" not in node.args or node.args["weight"].is_constant


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(400, 64)

    def forward(self, ids):
        return F.linear(self.table(ids).relu(), self.table.weight)


@pytest.mark.parametrize("product", ["bmm", "convolution"])
def test_a_tied_weight_is_stored_once(product):
    backend = chip(f"view permute embedding maximum {product}", check=has_constant_weights)
    run = Run(backend, model := Tied(), (torch.randint(400, (1, 3)),))
    assert run.whole and len(run.pte) < 1.1 * model.table.weight.nbytes


def test_a_weight_is_stored_once_if_only_one_of_its_products_is_rewritten():
    def one_row(node):
        return "mm" not in node.op or node.output.shape[0] == 1

    model = Model(lambda m, x, y: (x @ m.w, y @ m.w), w=weight(128, 96))
    backend = chip("mm view permute convolution", check=one_row)
    run = Run(backend, model, (torch.randn(1, 128), torch.randn(5, 128)))
    assert {"mm", "convolution"} <= set(run.whole) and len(run.pte) < 1.2 * model.w.nbytes


def test_a_rewrite_does_not_give_the_host_three_casts_for_one_operator():
    backend = chip("maximum add.Tensor", dtypes=(torch.float32, torch.int32))
    run = Run(backend, Model(lambda m, x: (x + 1, x.argmax(1).maximum(x.argmin(1)))), (X,))
    assert (run.delegates, run.host) == ([["add"]], ["argmax", "argmin", "maximum"])
    assert "a rewrite would add more to the host than it took" in run.report


def test_a_weight_is_not_folded_into_one_of_its_readers():
    def forward(m, x):
        return m.second(m.convolution(m.first(m.convolution(x))))

    layers = {"first": nn.BatchNorm2d(64), "second": nn.BatchNorm2d(64)}
    model = Model(forward, convolution=nn.Conv2d(64, 64, 3), **layers)
    model(x := torch.randn(2, 64, 7, 7))
    run = Run(Twenty(), model, (x,))
    assert run.whole and len(run.pte) < 1.1 * model.convolution.weight.nbytes


def test_nor_into_a_convolution_whose_own_result_is_returned():
    def forward(m, x):
        return (y := m.convolution(x)), m.norm(y)

    model = Model(forward, convolution=nn.Conv2d(2, 2, 1), norm=nn.BatchNorm2d(2))
    assert Run(Twenty(), model, (torch.randn(1, 2, 3, 3),)).whole == ["convolution", "mul", "add"]


def test_two_methods_share_a_rewritten_weight():
    layer, backend = nn.Linear(128, 128), chip("view convolution")
    args = {"one": (torch.randn(1, 128),), "many": (torch.randn(5, 128),)}
    lowered = etbackend.lower(dict.fromkeys(args, layer), args, AutoTagPartitioner(backend))
    pte = lowered.to_executorch().buffer
    assert all(len(method.delegates) == 1 for method in etbackend.explain(lowered).methods)
    assert len(pte) < 1.15 * layer.weight.nbytes
    torch.testing.assert_close(load(pte, backend)["many"](*args["many"]), layer(*args["many"]))


def test_large_masks_and_expansions_are_not_stored():
    def forward(m, x):
        return torch.cat([x + torch.ones(400, 400).triu(1), m.w.expand(400, 400)])

    run = Run(Twenty(), Model(forward, w=weight(400)), (torch.randn(400, 400),))
    assert len(run.delegates) == 1 and len(run.pte) < 30_000


def test_quantized_weights_stay_integers():
    def forward(m, x):
        real = torch.ops.quantized_decomposed.dequantize_per_tensor(
            m.w, 0.1, 0, -128, 127, m.w.dtype
        )
        return F.linear(x + 1, real)

    model = Model(forward, w=nn.Buffer(torch.randint(-9, 9, (64, 64), dtype=torch.int8)))
    run = Run(Twenty(), model, (torch.randn(2, 64),))
    assert run.delegates == [["add"]] and len(run.pte) < 2 * model.w.nbytes
    assert "a rewrite would undo its quantization" in run.report


def test_nothing_random_and_no_dequantize_is_computed_ahead():
    def forward(m, x):
        real = torch.ops.quantized_decomposed.dequantize_per_tensor(m.b, 0.1, 0, -99, 99, m.b.dtype)
        return x * torch.rand(8) + real

    model = Model(forward, b=nn.Buffer(torch.arange(8, dtype=torch.int32)))
    lowered = etbackend.lower(model, (X,), AutoTagPartitioner(Twenty()))
    assert sorted(short(host_ops(lowered))) == ["dequantize_per_tensor", "rand"]


def test_a_copy_or_an_expansion_that_a_check_needs_is_kept():
    def is_simple(node):
        return len({(value.shape, value.dim_order) for value in node.inputs}) == 1

    model = Model(lambda m, x, y: x.contiguous() + y + y[:, :1].expand_as(y))
    y = torch.randn(1, 2, 3, 4)
    x = y.contiguous(memory_format=torch.channels_last)
    assert Run(chip("add.Tensor", check=is_simple), model, (x, y + 1)).delegates == [["add", "add"]]
    assert Run(chip("add.Tensor slice.Tensor"), model, (y, y + 1)).whole == ["add", "slice", "add"]


def test_the_callers_model_is_not_changed():
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))
    model(x := torch.randn(2, 2, 3, 3))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert Run(Twenty(), model, (x,)).whole == ["convolution"]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
