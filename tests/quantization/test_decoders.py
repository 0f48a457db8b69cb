"""A prefill and a decode on an integer chip, with one set of weights and the cache in the chip."""

import pytest
import torch
from quantization import npus
from quantization.decoders import CONTEXT, WIDTH, WORDS, Decoder, OnChip, sequences
from support import graphs_of, host_tensors
from torch import nn

import etbackend
from etbackend import op
from etbackend.quantization import INT8, INT16, INT16_INT4, INT16_INT4_BLOCKS

pytestmark = [pytest.mark.slow, pytest.mark.once]
ROTATION = "rotation of the residual stream"


def weights_of(run, method):
    (graph,) = graphs_of(run.lowered, method)
    large = (value.data for value in graph.constants if value.data.numel() >= WIDTH)
    return {data.numpy().tobytes() for data in large}


def assert_is_whole(run):
    for method in run.programs:
        (graph,) = graphs_of(run.lowered, method)
        assert len(graph.state) == 2 and all(old.quantization for old in graph.state)
        assert not {"layer.keys", "layer.values"} & set(host_tensors(run.lowered, method))
    assert weights_of(run, "prefill") == weights_of(run, "decode")


def tables(run):
    (graph,) = graphs_of(run.lowered, "decode")
    return [value for value in graph.constants if value.shape == (WORDS, WIDTH)]


def test_with_layer_norms_and_learned_positions_and_an_outlier():
    run = OnChip(Decoder(outlier=60))
    kept = {each.method: each.gain for each in run.accuracy.methods if each.is_kept}
    assert kept[ROTATION] > 3 and len(kept) > 1
    assert_is_whole(run)
    assert len(tables(run)) == 1 and run.closeness() > 19

    def scales(method):
        (graph,) = graphs_of(run.lowered, method)
        layers = (node for node in graph.nodes if "linear" in node.op)
        return [(node.inputs[0].quantization, node.output.quantization) for node in layers]

    assert scales("prefill") == scales("decode")
    call = sequences(1)[0][0][1]
    noise = etbackend.diagnostics.signal_to_noise(run.model, run.programs["prefill"], call)
    assert min(layer.alone for layer in noise.layers) > 5  # None is held against an unrotated one.
    assert etbackend.compare(run.programs["prefill"], run.lowered, call, method="prefill")


def test_a_rotation_needs_no_further_product_where_every_weight_can_take_it():
    run = OnChip(Decoder(nn.RMSNorm, outlier=60, is_tied=False), prefer=INT8, goal=15)
    assert any(each.method == ROTATION and each.is_kept for each in run.accuracy.methods)
    (graph,) = graphs_of(run.lowered, "decode")
    assert sum("linear" in node.op for node in graph.nodes) == 7
    assert run.closeness() > run.accuracy.plain + 3


def test_what_only_looks_like_a_norm_is_not_rotated():
    class ByLargest(nn.RMSNorm):
        def forward(self, x):
            return x * x.abs().amax(-1, keepdim=True).reciprocal() * self.weight

    run = OnChip(Decoder(ByLargest, outlier=60))
    assert run.accuracy.plain < 20 and ROTATION not in [x.method for x in run.accuracy.methods]
    assert run.closeness() > 19


@pytest.mark.parametrize("scheme", [INT16_INT4, INT16_INT4_BLOCKS], ids=["channels", "blocks"])
def test_four_bit_weights_gain_by_error_feedback_and_stay_tied(scheme):
    @op("linear", "embedding", check=npus.example.fits, quantized=scheme)
    def layer(self, node): ...

    chip = npus.with_tables(layer=layer)  # It has eight bits too, for a layer that does not fit.
    prefer = {"": INT16, "linear": scheme, "embedding": scheme}
    model = Decoder()
    for table in (model.words, model.places):  # As in a trained model, its channels are alike.
        table.weight.data = table.weight.data[:, :4] @ torch.randn(4, WIDTH)
    run = OnChip(model, chip, prefer=prefer, goal=10)
    assert_is_whole(run)
    (table,) = tables(run)
    (graph,) = graphs_of(run.lowered, "decode")
    weights = [node.args["weight"] for node in graph.nodes if "linear" in node.op]
    assert len(weights) >= 7 and {x.quantization.bits for x in (table, *weights)} == {4}
    assert bool(table.quantization.block_size) == (scheme is INT16_INT4_BLOCKS)
    (feedback,) = (each for each in run.accuracy.methods if "feedback" in each.method)
    assert feedback.is_kept and feedback.gain > 0.5 and run.closeness() > 15


@pytest.mark.parametrize("scheme", [INT8, INT16], ids=["int8", "int16"])
def test_a_chip_with_no_lookup_writes_its_cache_and_leaves_the_rest_of_it_alone(scheme):
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.rows = nn.Linear(4, 4), nn.Buffer(torch.zeros(2, CONTEXT, 4))

        def forward(self, x, positions):
            self.rows[:, positions] = self.layer(x)
            return self.rows.transpose(1, 2)

    model, chip = Cache().eval(), npus.chip("linear bmm add.Tensor mul.Tensor", owns_state=True)
    calls = [(torch.randn(2, 2, 4), torch.tensor([n % 7, -1])) for n in range(40)]
    run = npus.deployed(chip, model, calls, prefer=scheme)
    (graph,) = run.graphs
    assert [old.dtype for old in graph.state] == [scheme.activations.dtype]
    first = run.loaded(calls[0][0], torch.tensor([0, 1]))[..., :2].clone()
    for x, _ in calls:
        last = run.loaded(x, torch.tensor([2, 5]))
    assert first.any() and torch.equal(last[..., :2], first)


def test_sixteen_bits_leave_room_for_other_texts_though_the_goal_is_met_without():
    layers = nn.Embedding(500, 16), nn.Linear(16, 64), nn.Linear(64, 64)
    model, calls = nn.Sequential(*layers), [(x,) for x in torch.randint(499, (32, 1, 32))]
    model[0].weight.data[499] = (
        1.5 * model[0].weight[model(torch.arange(499)).abs().amax(1).argmax()]
    )
    run = npus.deployed(npus.with_tables(), model, calls)
    assert npus.closeness(run, model, [(torch.full((1, 32), 499),)]) > 35
