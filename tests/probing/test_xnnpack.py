"""XNNPACK with and without `legalize`, in the real runtime."""

import logging
import math
import runpy

import pytest
import torch
import torch.nn.functional as F
from etbackend.partitioners import OwningPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import (
    XnnpackDynamicallyQuantizedPartitioner,
    XnnpackPartitioner,
)
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
from support import ROOT, Model, assert_runs_like, delegated_ops, delegates, host_ops, load
from torch import nn
from torch.export import Dim
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    PerGroup,
    quantize_,
)
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import etbackend
from etbackend._compat import exir
from etbackend.errors import EtBackendWarning
from etbackend.numerics import decibels
from etbackend.sample import SampleBackend

pytestmark = pytest.mark.slow

Q, IMAGE = torch.randn(2, 2, 6, 8), torch.randn(1, 8, 32, 32)
KEPT = torch.rand(2, 1, 6, 6) > 0.4
KEPT[0, 0, 2] = False  # A row that is wholly masked gives zeros.
SEARCH = {"aten.any.dim", "aten.logical_not.default"}


def legalized(model, args, partitioner=None, **options):
    return etbackend.lower(
        model, args, partitioner or XnnpackPartitioner(), legalize=True, **options
    )


def architecture(name):
    model, *calls = runpy.run_path(ROOT / "benchmarks/architectures.py")["MODELS"][name]()
    return model.eval(), calls


def attend(x, mask=None, **options):
    return F.scaled_dot_product_attention(x, x * 2, x + 1, mask, **options).sigmoid()


def additive(kept, low=-math.inf):
    return torch.where(kept, torch.rand(kept.shape), low)


ATTENTION = {
    "no mask": (lambda m, x: attend(x), [()]),
    "causal": (lambda m, x: attend(x, is_causal=True), [()]),
    "a constant mask with a dead row": (lambda m, x: attend(x, KEPT), [()]),
    "booleans": (lambda m, x, mask: attend(x, mask), [(KEPT,), (~KEPT,), (KEPT & False,)]),
    "padding": (lambda m, x, mask: attend(x, mask), [(KEPT[:, :, 2:3],), (KEPT[:, :, :1],)]),
    "floats": (
        lambda m, x, mask: attend(x, mask),
        [(additive(KEPT),), (additive(KEPT, torch.finfo().min),)],
    ),
    "two lowest numbers, which add up to infinity": (
        lambda m, x, mask: attend(x, (low := torch.where(mask, 0, torch.finfo().min)) + low),
        [(KEPT,)],
    ),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_has_a_plain_softmax_and_the_same_answers(name):
    function, masks = ATTENTION[name]
    model, calls = Model(function), [(Q, *mask) for mask in masks]
    lowered = legalized(model, calls[0])
    assert SEARCH.isdisjoint(host_ops(lowered))
    assert sum(ops.count("aten._softmax.default") for ops in delegated_ops(lowered)) == 1
    assert_runs_like(model, lowered, *calls)


@pytest.mark.parametrize("batch", [1, 2])
def test_attention_of_any_length_is_one_delegate(batch):
    def call(length):
        return torch.randn(batch, 2, length, 8), torch.ones(batch, 1, length, length).tril(-1) > 0

    model, length = Model(lambda m, x, mask: attend(x, mask)), Dim("length", max=32)
    lowered = legalized(model, call(6), dynamic_shapes=(({2: length}, {2: length, 3: length}),))
    assert len(delegates(lowered)) == 1
    assert_runs_like(model, lowered, call(6), call(32), call(2), call(1))


@pytest.mark.once
def test_the_batch_may_be_dynamic_too():
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    shapes = ({0: Dim("batch", max=4), 1: Dim("length", max=16)},)
    lowered = legalized(model, (torch.randn(2, 6, 16),), dynamic_shapes=shapes)
    assert SEARCH.isdisjoint(host_ops(lowered))
    assert_runs_like(model, lowered, (torch.randn(4, 16, 16),), (torch.randn(1, 3, 16),))


def test_tables_leave_room_for_the_constants_of_rules():
    def forward(m, x):
        table = torch.arange(512.0).erf()  # It takes all the room that tables have.
        return m.layer(F.rms_norm(x * table * table.erf().erf(), (512,))) + table.sum()

    model, x = Model(forward, layer=nn.Linear(512, 512)), torch.randn(4, 512)
    lowered = legalized(model, (x,))
    assert "aten.mean.dim" not in host_ops(lowered)
    assert_runs_like(model, lowered, (x,))


def test_a_nan_that_the_backend_would_lose_gives_the_plain_model():
    model = Model(lambda m, x: 3.0 ** x.log())  # XNNPACK's `exp` gives 0 for NaN.
    with pytest.warns(EtBackendWarning, match="gave wrong results"):
        assert "aten.pow.Scalar" in host_ops(legalized(model, (IMAGE,)))


def test_a_fractional_power_of_a_negative_number_is_nan_whatever_the_example():
    model = Model(lambda m, x: (x * 2) ** 1.5)
    assert_runs_like(model, legalized(model, (IMAGE.abs(),)), (IMAGE,))


def test_scores_that_are_the_callers_own_keep_their_dead_rows():
    model = Model(lambda m, x: torch.ops.aten._safe_softmax(x * 2, -1).sigmoid())
    scores = additive(KEPT)
    assert_runs_like(model, legalized(model, (scores,)), (scores,))


def after_a_convolution(function):
    return Model(lambda m, x: function(m.layer(x)).sigmoid(), layer=nn.Conv2d(8, 8, 3, padding=1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.softmax(1),
        F.mish,
        lambda x: F.avg_pool2d(x, 3, 1, 1),
        lambda x: F.group_norm(x, 1),
    ],
)
def test_a_slow_kernel_of_the_host_is_replaced(function):
    lowered = legalized(model := after_a_convolution(function), (IMAGE,))
    assert (len(delegates(lowered)), host_ops(lowered)) == (1, [])
    assert_runs_like(model, lowered, (IMAGE,))


@pytest.mark.parametrize(
    "function",
    [lambda x: x.index_select(1, torch.tensor([5, 0, 7, 2, 4, 1, 6, 3])), lambda x: x.cumsum(-1)],
)
def test_a_quick_kernel_of_the_host_is_kept(function):
    model = after_a_convolution(function)
    plain = etbackend.lower(model, (IMAGE,), XnnpackPartitioner())
    assert legalized(model, (IMAGE,)).to_executorch().buffer == plain.to_executorch().buffer


def test_a_small_layer_norm_is_not_worth_its_rewrite():
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 4))
    assert host_ops(legalized(model, (torch.randn(3, 8),))) == ["aten.native_layer_norm.default"]


def test_resized_position_embeddings_are_computed_ahead():
    def forward(m, x):
        grid = m.table.reshape(1, 16, 16, 8).permute(0, 3, 1, 2)
        resized = F.interpolate(grid, size=(4, 4), mode="bicubic").permute(0, 2, 3, 1)
        return x + resized.reshape(16, 8)

    model, x = Model(forward, table=nn.Parameter(torch.randn(256, 8))), torch.randn(16, 8)
    lowered = legalized(model, (x,))
    assert (delegated_ops(lowered), host_ops(lowered)) == ([["aten.add.Tensor"]], [])
    assert_runs_like(model, lowered, (x,))


@pytest.mark.parametrize(
    ("name", "is_dynamic", "most"),
    [
        ("bert", True, 1),
        pytest.param("llama", False, 1, marks=pytest.mark.once),
        pytest.param("gpt2", True, 4, marks=pytest.mark.exhaustive),
        pytest.param("llama", True, 3, marks=pytest.mark.exhaustive),
        pytest.param("t5", False, 2, marks=pytest.mark.exhaustive),
        pytest.param("swin", False, 1, marks=pytest.mark.exhaustive),
    ],
)
def test_a_transformer_is_in_few_delegates(name, is_dynamic, most):
    (model, calls), shapes = architecture(name), None
    if is_dynamic:
        shapes = {"inputs": ({1: Dim("length", min=2, max=31)},) * 2}
        calls.append((torch.randint(3, 90, (1, 31)), torch.ones(1, 31).long()))
    lowered = legalized(model, calls[0], dynamic_shapes=shapes)
    assert len(delegates(lowered)) <= most
    assert_runs_like(model, lowered, *calls)


def block():
    def forward(m, x):
        return m.second(attend(m.first(x).view(1, 6, 2, 16).transpose(1, 2)).reshape(1, 6, 32))

    model = Model(forward, first=nn.Linear(32, 32), second=nn.Linear(32, 32))
    return model.eval(), (torch.randn(1, 6, 32),)


def by_its_own_quantizer(model, args, **options):
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True, **options)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    prepared = prepare_pt2e(torch.export.export(model, args).module(), quantizer)
    prepared(*args)
    return convert_pt2e(prepared)


def in_four_bits(model, args):
    options = {"weight_dtype": torch.int4, "weight_granularity": PerGroup(32)}
    quantize_(model, Int8DynamicActivationIntxWeightConfig(**options))
    return model


@pytest.mark.parametrize(
    ("quantize", "chain"),
    [
        (by_its_own_quantizer, [XnnpackPartitioner]),
        (in_four_bits, [XnnpackPartitioner]),
        (in_four_bits, [XnnpackDynamicallyQuantizedPartitioner, XnnpackPartitioner]),
    ],
)
def test_a_quantized_model_keeps_its_integers(quantize, chain):
    model, args = block()
    model = quantize(model, args)
    plain = etbackend.lower(model, args, [each() for each in chain])
    lowered = legalized(model, args, [each() for each in chain])
    assert not host_ops(lowered) and len(delegates(lowered)) < len(delegates(plain))
    assert len(lowered.to_executorch().buffer) < len(plain.to_executorch().buffer)
    assert decibels(load(lowered)(*args), load(plain)(*args)) > 40


@pytest.mark.parametrize("legalize", [None, True])
def test_four_bit_weights_alone_keep_their_scales(legalize):
    model, args = block()
    quantize_(model, IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=PerGroup(32)))
    lowered = etbackend.lower(model, args, XnnpackPartitioner(), legalize=legalize)
    assert_runs_like(model, lowered, args)


@pytest.mark.parametrize("ours_first", [True, False])
def test_beside_one_of_ours(ours_first):
    model, args = block()
    chain = [etbackend.AutoTagPartitioner(SampleBackend(), ops=["sigmoid"]), XnnpackPartitioner()]
    lowered = legalized(model, args, chain if ours_first else chain[::-1])
    assert not host_ops(lowered)
    assert_runs_like(model, lowered, args)


def test_state_is_as_it_was_after_the_trial_run():
    def forward(m, x):
        m.total.add_(x**3)
        return F.mish(m.total * 2).sigmoid()

    model = Model(forward, total=nn.Buffer(torch.ones(1, 8, 32, 32)))
    lowered = legalized(model, (IMAGE,))
    assert "aten.pow.Tensor_Scalar" not in host_ops(lowered) and model.total.eq(1).all()
    assert_runs_like(model, lowered, (IMAGE,), (IMAGE,))


def test_a_wrong_result_of_the_backends_gives_the_plain_model(monkeypatch):
    """XNNPACK really gets this one wrong, once the cost that steers round it is gone."""
    monkeypatch.setattr("etbackend.host.speed.in_a_delegate", lambda node: 1)
    model = after_a_convolution(lambda x: x.softmax(1))
    with pytest.warns(EtBackendWarning, match="gave wrong results"):
        lowered = legalized(model, (IMAGE,))
    assert_runs_like(model, lowered, (IMAGE,))


@pytest.mark.skipif(not exir.VERSION.startswith("1.5."), reason="1.6 runs it")
def test_a_delegate_that_does_not_run_gives_the_plain_model():
    def forward(m, x):
        return m.second(F.mish(m.first(x)).permute(0, 3, 1, 2).contiguous())

    model, args = Model(forward, first=nn.Linear(32, 4), second=nn.Conv2d(4, 4, 2)), (IMAGE,)
    model = by_its_own_quantizer(model.eval(), args, is_dynamic=True)
    with pytest.warns(EtBackendWarning, match="could not run"):
        lowered = legalized(model, args)
    assert decibels(load(lowered)(*args), model(*args)) > 25


@pytest.mark.parametrize(
    "partitioner",
    [
        XnnpackPartitioner,
        lambda: OwningPartitioner(XnnpackPartitioner()),
        lambda: etbackend.AutoTagPartitioner(XnnpackBackend, ops=["convolution"]),
    ],
)
def test_a_convolution_in_one_dimension_may_have_a_computed_or_a_plain_weight(partitioner):
    layer, x = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3)), torch.randn(1, 4, 9)
    model = Model(lambda m, x: F.conv1d(m.layer(x), m.w), layer=layer, w=torch.randn(2, 4, 3))
    lowered = etbackend.lower(model, (x,), partitioner())
    assert not host_ops(lowered)
    assert_runs_like(model, lowered, (x,))


def test_nobody_is_told_that_the_route_is_deprecated():
    records, log = [], logging.getLogger(XnnpackPartitioner.__module__)
    log.addFilter(records.append)
    try:
        etbackend.lower(nn.ReLU(), (Q,), XnnpackPartitioner())
        assert not records
        exir.EdgeProgramManager.to_backend(etbackend.lower(nn.ReLU(), (Q,)), XnnpackPartitioner())
        assert "DEPRECATION" in records[0].getMessage()
    finally:
        log.removeFilter(records.append)


@pytest.mark.once
@pytest.mark.parametrize("first", [[], [XnnpackDynamicallyQuantizedPartitioner]])
def test_explain_foretells_what_legalize_gives(first):
    (model, args), chain = block(), [each() for each in (*first, XnnpackPartitioner)]
    model = in_four_bits(model, args) if first else model
    then = etbackend.explain(etbackend.lower(model, args, chain)).methods[0].with_legalize
    lowered = legalized(model, args, chain)
    assert (then.delegates, then.host_operators) == (len(delegates(lowered)), 0)
