"""`TABLE`, and the range of what a flat function reads."""

import io

import pytest
import torch
from quantization import npus
from quantization.any_chip import Deployed, npu
from quantization.npus import closeness, deployed
from support import Model, assert_runs_like
from torch import nn
from torch.nn import functional as F

import etbackend
from etbackend import EtBackendError, op
from etbackend._ir import tables
from etbackend.backend import Quantization
from etbackend.diagnostics import signal_to_noise
from etbackend.quantization import INT8, INT16, TABLE, interpolate, interpolated_table, lookup_table

X = torch.linspace(-4, 4, 256).view(16, 16)
pytestmark = pytest.mark.once
slow = pytest.mark.slow
CHAINS = {
    "mish": F.mish,
    "one operator": torch.sin,
    "scalars": lambda x: (x * 2 + 1).tanh() / 3 - 1,
    "hardswish": F.hardswish,
    "a polynomial": lambda x: x * (x + 0.04 * x.pow(3)).sigmoid(),
    "booleans": lambda x: torch.where(x > 1, x.cos(), x * (x < -1)),
    "five dimensions": lambda x: F.elu(x.view(2, 2, 4, 4, 4)),
}


@pytest.mark.parametrize(
    "name", [n if n == "mish" else pytest.param(n, marks=slow) for n in CHAINS]
)
def test_a_chain_is_one_table_and_its_node_gives_the_function(name):
    run = deployed(npus.with_tables(), Model(lambda m, x: CHAINS[name](x)), [(X,)], INT8)
    (node,) = (node for node in run.nodes if "view" not in node.op)
    assert node.op == TABLE and set(run.host) <= {"view"}
    torch.testing.assert_close(node.function(X).flatten(), CHAINS[name](X).flatten())
    operand, result = node.inputs[0].quantization, node.output.quantization
    looked_up = lookup_table(node.function, operand, result)[operand.quantize(X).long() + 128]
    torch.testing.assert_close(result.dequantize(looked_up).flatten(), run.output.flatten())


@slow
def test_what_is_fused_read_elsewhere_or_declared_stays_out_of_a_table():
    def forward(m, x):
        y = m.fc(x).relu().sqrt()
        return (y.cos().exp() + y) * 2

    run = deployed(npus.with_tables(), Model(forward, fc=nn.Linear(16, 16)), [(X,)])
    assert run.whole == ["linear+relu", "table"]
    model = Model(lambda m, x: (lambda y: y.cos().exp() @ y)(x.sin()))
    assert deployed(npus.with_tables(), model, [(X,)]).whole.count("table") == 2
    assert deployed(npus.with_tables(), Model(lambda m, x: x * 2), [(X,)]).whole == ["mul"]


@slow
def test_a_table_needs_no_legalize_is_saved_and_falls_back_to_its_steps():
    backend, model = npus.chip(TABLE, legalize=False), Model(lambda m, x: F.mish(x))
    run = deployed(backend, model, [(X,)])
    assert run.whole == ["table"] and "aten.mish.default: table" in str(run.report).replace(
        "etbackend.", ""
    )
    torch.export.save(run.program, file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert Deployed(backend, program, (X,)).whole == ["table"]
    on_host = etbackend.lower(
        program, partitioner=etbackend.AutoTagPartitioner(backend, ops=["view"])
    )
    assert_runs_like(model, on_host.to_executorch().buffer, (X,), tolerance=1e-3)


def test_a_table_names_no_other_code_and_needs_integers():
    with pytest.raises(EtBackendError, match="no step"):
        tables.function(tables.encode([("aten.from_file.default", {"filename": "x"})]))(X)
    with pytest.raises(EtBackendError, match="with a scheme"):
        op(TABLE)


def test_an_interpolated_table():
    def form(scale, dtype=torch.int16):
        return Quantization(dtype, torch.tensor(scale).double(), torch.tensor(0), -32768, 32767)

    operand, result, every = form(8 / 32768), form(1 / 32768), torch.arange(-32768, 32768).short()
    table = interpolated_table(torch.sigmoid, operand, result)
    error = interpolate(table, every).long() - lookup_table(torch.sigmoid, operand, result)
    assert table.shape == (513,) and not error[::128].any() and error.abs().max() == 1
    assert interpolate(torch.tensor([0, 1000] + [0] * 511).short(), every[32]) == 250
    with pytest.raises(EtBackendError, match="reads int16"):
        interpolated_table(torch.sigmoid, form(1.0, torch.int8), result)


@slow
def test_the_simulator_can_interpolate():
    model, x = Model(lambda m, x: (x * 9).sin()), 4 * torch.rand(16, 16)
    runs = [
        deployed(npus.with_tables(interpolates_tables=on), model, [(x,)]) for on in (True, False)
    ]
    assert 1e-4 < (runs[0].output - runs[1].output).abs().max() < 5e-3


@pytest.mark.parametrize("observer", ["minmax", pytest.param("histogram", marks=slow)])
def test_a_range_stops_where_its_only_reader_is_flat(observer):
    model, x = Model(lambda m, x: (x + x).flatten().sigmoid()), 2 * X
    x[0, :2] = torch.tensor([-20, 20])
    run = Deployed.quantized(npu(), model, x, observer=observer)
    assert 6 < run.nodes[0].output.quantization.scale * 128 < 8
    assert signal_to_noise(model, run.program, (x,)).worst.alone > 25


@slow
def test_but_not_if_anything_else_reads_it():
    model = Model(lambda m, x: ((y := x + x).sigmoid(), y))
    run = Deployed.quantized(npu(INT16), model, 10 * X)
    assert run.nodes[0].output.quantization.scale * 32768 > 79
    whole = Model(lambda m, x: (x + x).sigmoid())
    assert closeness(Deployed.quantized(npu(INT16), whole, 10 * X), whole, [(10 * X,)]) > 70
