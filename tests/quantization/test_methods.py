"""Several methods that are quantized together, and state in integers."""

import copy

import pytest
import torch
from quantization import npus
from quantization.any_chip import Deployed, npu
from support import Model, graphs_of, host_tensors, load
from torch import nn

import etbackend
from etbackend import AutoTagPartitioner, EtBackendError
from etbackend._ir import programs
from etbackend.numerics import decibels
from etbackend.quantization import sequences

X = torch.randn(2, 4)
EXAMPLES = {"add": (X,), "read": (X[:1],)}


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.total = nn.Linear(4, 4), nn.Buffer(torch.full((1, 4), 0.5))

    def add(self, x):
        y = self.layer(x)
        self.total += y.mean(0, keepdim=True)
        return y

    def read(self, x):
        return self.layer(x) + self.total


def sequence():
    return [(name, (torch.randn_like(*EXAMPLES[name]),)) for name in ("add", "add", "read")]


def quantized(calibration, model=None, **options):
    model = model or Memory().eval()
    return etbackend.quantize(model, EXAMPLES, npu(), calibration=calibration, **options)


@pytest.mark.parametrize("owns_state", [True, False])
def test_a_method_that_only_reads_sees_what_another_wrote(owns_state):
    model, chip = Memory().eval(), npu(owns_state=owns_state)
    methods = quantized((sequence() for _ in range(24)), model)
    assert model.total.eq(0.5).all()
    lowered = etbackend.lower(methods, partitioner=AutoTagPartitioner(chip))
    held = [e for m in methods for e in programs.with_delegated(lowered.exported_program(m))]
    assert [e.tensor.dtype for e in held if e.name == "total"] == [torch.int8] * 2
    assert ("total" in host_tensors(lowered, "read")) != owns_state
    program = load(lowered.to_executorch(shared_arenas=not owns_state).buffer, chip)
    for name, args in sequence():
        assert decibels(program[name](*args), getattr(model, name)(*args)) > 25
    first, second = (graphs_of(lowered, name)[0].nodes[0] for name in methods)
    for name in ("weight", "bias"):
        assert torch.equal(first.args[name].data, second.args[name].data)


def test_what_was_quantized_is_not_traced_to_the_edge_dialect_again(monkeypatch):
    methods = quantized([sequence()], goal=None)
    monkeypatch.delattr("etbackend.passes.decomposing.to_edge")
    lowered = etbackend.lower(methods, partitioner=AutoTagPartitioner(npu(owns_state=True)))
    assert [len(graphs_of(lowered, name)) for name in methods] == [1, 1]


def test_logits_that_have_much_in_common_keep_their_probabilities():
    layers = nn.Embedding(200, 16), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 200)
    model, calls = nn.Sequential(*layers).eval(), list(torch.randint(200, (16, 1, 1, 24)))
    model[3].weight.data *= 10
    model[3].bias.data -= 600  # Eight bits then give many decibels, in steps of more than 2.
    chip = npus.with_tables()
    program = etbackend.quantize(model, tuple(calls[0]), chip, calibration=map(tuple, calls))
    run, tokens = Deployed(chip, program, tuple(calls[0])), torch.randint(200, (8, 1, 24))
    got, want = (torch.cat([f(x).log_softmax(-1) for x in tokens]) for f in (run.loaded, model))
    assert (want.exp() * (want - got)).sum(-1).mean() < 0.02
    assert etbackend.diagnostics.accuracy_of(program).plain < 15


def test_the_reports_take_the_dict_and_name_its_methods():
    methods, accuracy_of = quantized([sequence()] * 2, goal=0), etbackend.diagnostics.accuracy_of
    assert accuracy_of(methods, "read") == accuracy_of(methods["read"])
    with pytest.raises(EtBackendError, match=r"one of \['add', 'read'\] as the method"):
        accuracy_of(methods)


def test_each_sequence_starts_from_the_initial_state():
    def scale(calibration):
        methods = quantized(calibration, copy.deepcopy(model), goal=None, integer_io=True)
        return float(etbackend.quantization.edges_of(methods["read"]).outputs[0].scale)

    model, calls = Memory().eval(), [("add", (X,)), ("read", (X[:1],))]
    assert scale([calls] * 9) == scale(calls) < scale([calls * 9]) / 2


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([[("ad", (X,))]], r"call 0 of sequence 0 is of 'ad'.*\['add', 'read'\]"),
        ([[("add", (X,))]], "No sequence .* calls 'read'"),
        ([], "No sequence .* calls 'add'"),
        ([sequence(), [("add", (X,)), ("read", (X,))]], r"call 1 of sequence 1 \('read'\) is a"),
        ([[("add", (X[:, :3],))]], r"float32\[2, 3\], and the example is a float32\[2, 4\]"),
        ([[("add", (X, X))]], "not like the example inputs"),
        ([(X,)], "does not name its method"),
        ({"add": [(X,)]}, "is a dict"),
    ],
)
def test_bad_sequences_are_refused(calibration, message):
    with pytest.raises(EtBackendError, match=message):
        quantized(calibration)


def test_state_that_the_host_reads_in_float_stays_so():
    def forward(m, x):
        m.total += m.layer(x)
        return m.total.sin() + m.total

    def lowered(**options):
        model = Model(forward, layer=nn.Linear(4, 4), total=nn.Buffer(torch.zeros(2, 4))).eval()
        program = etbackend.quantize(model, (X,), npu(), calibration=[(X,), (-X,)], **options)
        return etbackend.lower(program, partitioner=AutoTagPartitioner(npu())).exported_program()

    def dtype(program):
        return next(e.tensor.dtype for e in programs.stored(program).values() if e.mutated)

    assert dtype(lowered()) == torch.int8
    assert dtype(lowered(in_float="add_")) == torch.float32


def test_a_large_model_is_judged_on_beginnings_and_on_one_whole_sequence(monkeypatch):
    monkeypatch.setattr(sequences, "_WORK", 0)
    names = ["a", "a", *["b"] * 8]
    calls = [sequences.Call(x, [], not n) for _ in range(20) for n, x in enumerate(names)]
    calls[50:52] = [sequences.Call("a", [], True), sequences.Call("rare", [], False)]
    kept = sequences.thinned(calls, [])
    assert len(kept) < 40 and kept[-10:] == list(range(190, 200)) and 51 in kept
    assert all(calls[number].is_first or number - 1 in kept for number in kept)
