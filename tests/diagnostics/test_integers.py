"""`compare`, `signal_to_noise` and `check` on integer backends."""

import json

import pytest
import torch
from quantization.any_chip import Simulator, chip, npu, only_2d
from quantization.intx_models import quantized as in_four_bits
from support import Model, graphs_of
from torch import nn

import etbackend
from etbackend import AutoTagPartitioner, EtBackendError, op
from etbackend.diagnostics import signal_to_noise
from etbackend.diagnostics.noise import Layer, Noise
from etbackend.named_backend import NamedBackend
from etbackend.numerics import decibels
from etbackend.quantization import DYNAMIC_INTX, edges_of, with_integer_io
from etbackend.simulation import Interpreter
from etbackend.simulation.computing import kernel_of
from etbackend.testing import stages

pytestmark = [pytest.mark.slow, pytest.mark.once]

X = torch.randn(2, 3, 6, 8, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
        self.stem[1].running_mean.normal_(std=0.3)
        self.pool, self.head = nn.MaxPool2d(2), nn.Linear(48, 16)
        self.add_module("<i>", nn.Conv2d(8, 8, 1))

    def forward(self, x):
        x = self.pool(self.stem(x))
        y = x + getattr(self, "<i>")(x).relu()
        return self.head((y * x.sigmoid()).flatten(1))


class Faulty(Simulator):
    """Changes the results of some operators. A class attribute stands in for a hardware fault."""

    id, faults = Simulator.id, {}

    def load(self, blob, weights):
        def kernel(node):
            right, family = kernel_of(node), node.op.split(".")[1]

            def faulty(**args):
                result = right(**args)
                return result if result.is_meta else self.faults.get(family, torch.clone)(result)

            return faulty

        graph = etbackend.serialization.read(blob, weights)
        parts = (part for node in graph.nodes for part in node.operators)
        return Interpreter(graph, (), {part.op: kernel(part) for part in parts})


@pytest.fixture(scope="module")
def subject():
    torch.manual_seed(0)
    model, backend = Net().eval(), npu(base=Faulty)
    quantized = etbackend.quantize(model, (X,), backend, calibration=[(X,)])
    return model, quantized, etbackend.lower(quantized, partitioner=AutoTagPartitioner(backend))


def step_of(lowered, family):
    (node,) = (node for node in graphs_of(lowered)[0].nodes if f".{family}." in node.op)
    return float(node.output.quantization.scale)


def test_a_right_backend_matches_either_model_but_not_another(subject):
    model, quantized, lowered = subject
    result = etbackend.compare(quantized, lowered, [(X,), (-X,)])
    assert result and len(result.operators) == 9 and "none of 9 integer operators" in str(result)
    assert 25 < json.loads(etbackend.compare(model, lowered, (X,)).to_json())["decibels"] < 60
    torch.manual_seed(1)
    result = etbackend.compare(Net().eval(), lowered, (X,))
    assert not result and not result.culprit and "No backend is at fault" in str(result)


def test_a_dynamic_layer_fails_for_a_bias_and_gets_a_line_for_noise(monkeypatch):
    torch.manual_seed(0)
    model, x = nn.Sequential(in_four_bits(nn.Linear(64, 48), dynamic=True)), torch.randn(3, 64)
    backend = chip(op("linear", quantized=DYNAMIC_INTX), base=Faulty)
    lowered = etbackend.lower(model, (x,), AutoTagPartitioner(backend))
    said = str(etbackend.compare(model, lowered, (x,)))
    assert "outside the tolerance" in said and "check its" not in said
    monkeypatch.setattr(Faulty, "faults", {"linear": lambda x: x * 1.02})
    result = etbackend.compare(model, lowered, (x,))
    assert not result and "steadily 2.0% too large" in str(result)
    signs = torch.randn(3, 48).sign()
    monkeypatch.setattr(Faulty, "faults", {"linear": lambda x: x * (1 + signs / 100)})
    assert "in 0 has only 40 dB" in str(etbackend.compare(model, lowered, (x,)))
    monkeypatch.setattr(Faulty, "faults", {"linear": lambda x: x * 1.00001})
    assert 99 < etbackend.compare(model, lowered, (x,)).decibels < 101


def test_one_step_is_no_fault_and_twenty_are(subject, monkeypatch, tmp_path):
    _, quantized, lowered = subject
    add, mul = step_of(lowered, "add"), step_of(lowered, "mul")
    monkeypatch.setattr(Faulty, "faults", {"add": lambda x: x + add * 0.9})
    result = etbackend.compare(quantized, lowered, (X,))
    assert result and "aten.add.Tensor is +0.8" in str(result)
    assert not etbackend.compare(quantized, lowered, (X,), steps=0, narrow=False)

    Faulty.faults["mul"] = lambda x: x - mul * 20
    result = etbackend.compare(quantized, lowered, (X,))
    assert not result and [suspect.op for suspect in result.culprit.operators] == [
        "aten.mul.Tensor"
    ]
    assert result.operators[0].steps == 20 and "y * x.sigmoid()" in str(result)
    assert "quantize_per_tensor" in result.save_repro(tmp_path).read_text()


@pytest.mark.parametrize(
    ("family", "fault", "module"),
    [
        ("max_pool2d", lambda x: x.roll(1, -1), "pool"),
        ("relu", lambda x: x * 0.9, "<i>"),
        ("sigmoid", torch.tanh, ""),
        ("linear", lambda x: x.index_fill(1, torch.tensor(3), 0), "head"),
    ],
)
def test_a_planted_bug_is_named(subject, monkeypatch, family, fault, module):
    monkeypatch.setattr(Faulty, "faults", {family: fault})
    result = etbackend.compare(*subject[1:], (X,), narrow=False)
    assert [each.module for each in result.operators if each.problem] == [module]
    assert family in result.culprit.operators[-1].op


def test_each_layer_has_its_noise(subject):
    model, quantized, lowered = subject
    noise = signal_to_noise(model, quantized, [(X,), (X.flip(0),)])
    names = ["stem.0 (conv2d)", "pool (max_pool2d)", "<i> (conv2d + relu)", "add", "sigmoid", "mul"]
    assert [layer.name for layer in noise.layers] == [*names, "head (linear)"]
    assert noise.worst.alone > 30
    last = decibels(quantized.module()(X), model(X))
    assert noise.layers[-1].so_far == pytest.approx(last, abs=0.01)
    page = etbackend.explain(lowered, noise=noise).to_html()
    assert page.count('<rect class="worst"') == 1 and "<i>" not in page and "&lt;i&gt;" in page
    with pytest.raises(EtBackendError, match="No quantized layer"):
        signal_to_noise(model, torch.export.export(model, (X,)), (X,))


def test_a_rewritten_layer_is_followed_into_its_new_shape():
    layers = nn.Conv1d(3, 4, 3), nn.ReLU(), nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 7)
    model, x = nn.Sequential(*layers).eval(), X[:, :, 0].contiguous()
    quantized = etbackend.quantize(model, (x,), only_2d(), calibration=[(x,)])
    noise = signal_to_noise(model, quantized, (x,))
    assert [layer.name for layer in noise.layers] == [
        "0 (conv1d + relu)",
        "2 (linear + relu)",
        "4 (linear)",
    ]
    assert min(layer.so_far for layer in noise.layers) > 30


def test_floats_for_a_program_that_takes_integers_get_a_remedy(subject):
    model, quantized, _ = subject
    program = with_integer_io(quantized)
    lowered = etbackend.lower(program, partitioner=AutoTagPartitioner(npu(without="permute")))
    assert edges_of(lowered) == edges_of(program)
    integers = (edges_of(lowered).inputs[0].quantize(X),)
    assert etbackend.compare(program, lowered, integers)
    for reference, call in ((program, (X,)), (model, integers)):
        with pytest.raises(EtBackendError, match="edges_of"):
            etbackend.compare(reference, lowered, call)


def test_the_worst_layer_is_the_one_to_leave_in_float():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))).eval()
    model[1].weight.data[:, 0] = 10  # It dwarfs the other weights, and meets only zeros.
    model[0].weight.data[0], model[0].bias.data[0] = 0, 0
    x = torch.randn(64, 32)

    def measured(**options):
        quantized = etbackend.quantize(model, (x,), npu(), calibration=[(x,)], goal=None, **options)
        return signal_to_noise(model, quantized, (x,))

    noise = measured()
    assert noise.worst.module == "1" and "in_float=['1']" in str(noise)
    assert measured(in_float="1").layers[-1].so_far > noise.layers[-1].so_far + 15


def test_an_output_that_a_float_operator_ruins_has_a_row():
    model = Model(lambda m, x: (m.a(x).relu() * 500).sin(), a=nn.Linear(8, 8)).eval()
    noise = signal_to_noise(
        model, etbackend.quantize(model, (X,), npu(), calibration=[(X,)], goal=None), (X,)
    )
    assert noise.worst.name == "output 0" and noise.worst.so_far < 10
    assert noise.layers[-2].so_far > 25 and "An operator in float magnifies" in str(noise)


def test_inputs_of_another_shape_get_a_remedy(subject):
    model, quantized, lowered = subject
    with pytest.raises(EtBackendError, match=r"takes float32\[2, 3, 6, 8\].*like the example"):
        signal_to_noise(model, quantized, (X[:1],))
    with pytest.raises(EtBackendError, match="Input 0"):
        etbackend.compare(quantized, lowered, (X[:1],))


def test_an_early_layer_that_drowns_the_signal_is_named_beside_the_worst():
    def advice(*figures):
        layers = (Layer("abcd"[i], "conv2d", None, *pair) for i, pair in enumerate(figures))
        return str(Noise(tuple(layers))).splitlines()[-1]

    said = advice((30, 30), (11, 13), (50, 50), (5, 12))
    assert said.startswith("d (conv2d) loses") and said.endswith("b (conv2d): by 19.0 dB, to 11.0.")
    assert "so far" not in advice((30, 30), (27, 31), (50, 50), (20, 21))


def test_conformance_allows_one_step_and_no_more(monkeypatch):
    target = NamedBackend(npu(base=Faulty))
    built = stages.Compiler(target, "lower").build("layers/weight_norm", delegate=True)
    runner = stages.Runner(target, native=False, tolerance=None)
    assert built.delegates == 1 and runner.run(built.payload) is None

    def steps(count):
        return {"linear": lambda x: x + count * (x.max().clamp(min=0) - x.min().clamp(max=0)) / 255}

    monkeypatch.setattr(Faulty, "faults", steps(0.9))
    assert runner.run(built.payload) is None
    monkeypatch.setattr(Faulty, "faults", steps(2.1))
    assert "elements differ" in runner.run(built.payload)
    assert not stages.Compiler(target, "lower", False).build("layers/weight_norm", True).delegates
