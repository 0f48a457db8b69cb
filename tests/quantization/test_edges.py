"""A .pte says what its integer inputs and outputs stand for, as ExecuTorch's own pass has it."""

import io

import pytest
import torch
from executorch.exir import to_edge
from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs
from quantization.npus import with_tables
from support import Model
from torch import nn

import etbackend
from etbackend import AutoTagPartitioner, EtBackendError
from etbackend.diagnostics import inspect
from etbackend.numerics import decibels
from etbackend.quantization import INT8, INT16, edges_of

X = torch.linspace(-1, 3, 24).view(3, 8)
TOKENS = torch.tensor([4, 0, 9])


def saved(lowered, **options):
    etbackend.save(lowered, file := io.BytesIO(), **options)
    return file.getvalue()


def quantized(model, args, **options):
    options = {"calibration": [args], "goal": None, "integer_io": True, **options}
    return etbackend.quantize(model, args, with_tables(), **options)


def on_chip(program, **options):
    etbackend.runtime.register(with_tables())
    return saved(etbackend.lower(program, None, AutoTagPartitioner(with_tables()), **options))


def constants(pte):
    methods = etbackend.runtime.load(pte).methods
    return {name: method.execute([]) for name, method in methods.items() if name != "forward"}


@pytest.mark.parametrize("scheme", [INT8, INT16])
def test_the_file_alone_takes_real_numbers_there_and_back(scheme, tmp_path):
    layers = {"table": nn.Embedding(10, 8), "head": nn.Linear(8, 5)}
    model = Model(lambda m, t, x: (t, m.head(m.table(t) + x)), **layers)
    program = quantized(model, (TOKENS, X), prefer=scheme)
    (path := tmp_path / "model.pte").write_bytes(on_chip(program))

    loaded = etbackend.runtime.load(path)
    edges = edges_of(loaded)
    assert edges == edges_of(program) == edges_of(path) == edges_of(path.read_bytes())
    assert edges.inputs[0] is edges.outputs[0] is None
    _, got = loaded(TOKENS, edges.inputs[1].quantize(X))
    assert decibels(edges.outputs[1].dequantize(got), model(TOKENS, X)[1]) > 30

    (method,) = inspect(path).methods
    given, returned = method.edges
    assert (given.name, returned.name) == ("input 1", "output 1")
    assert (given.scale, given.max) == (float(edges.inputs[1].scale), scheme.activations.max)
    assert f"output 1: int{scheme.activations.bits} from {returned.min}" in str(inspect(path))
    with pytest.raises(EtBackendError, match="Did you mean 'forward'"):
        edges_of(path, "foward")


@pytest.mark.parametrize("name", [None, "forward"])
def test_the_names_and_values_are_those_of_executorchs_pass(name):
    import executorch.kernels.quantized  # noqa: F401

    model = nn.Linear(8, 5).eval()
    stock = to_edge(quantized(model, (X,), integer_io=False))
    stock = stock.transform([QuantizeInputs(stock, [0], name), QuantizeOutputs(stock, [0], name)])
    theirs, ours = stock.to_executorch().buffer, on_chip(quantized(model, (X,)))
    assert len(constants(theirs)) == 10
    assert constants(theirs).items() <= constants(ours).items()
    assert edges_of(theirs) == edges_of(ours)


def test_an_output_is_numbered_as_the_runtime_returns_it():
    def forward(m, count, x):
        count.add_(1)
        return m.head(x)

    args = torch.tensor([1]), X
    program = quantized(Model(forward, head=nn.Linear(8, 5)), args)
    pte = on_chip(program)
    assert edges_of(pte) == edges_of(program)
    given = [args[0], edges_of(pte).inputs[1].quantize(X)]
    returned = etbackend.runtime.load(pte)["forward"].execute(given)
    assert [x.dtype for x in returned] == [torch.int64, torch.int8]
    assert "output1_scale" in constants(pte) and "output0_scale" not in constants(pte)


def test_each_method_has_its_own_beside_shared_state_and_a_data_file(tmp_path):
    class Memory(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.held = nn.Linear(8, 8), nn.Buffer(torch.zeros(3, 8))

        def write(self, x):
            self.held.copy_(self.layer(x))
            return x * x

        def read(self, x):
            return self.held + x

    model, args = Memory().eval(), {"write": (X,), "read": (X * 9,)}
    methods = {"write": model.write, "read": model.read}
    programs = quantized(methods, args, calibration=[list(args.items())])
    lowered = etbackend.lower(programs, None, AutoTagPartitioner(with_tables()))
    pte = saved(lowered, data_path=tmp_path / "weights.ptd")
    assert edges_of(pte, "write") != edges_of(pte, "read")
    for name, program in programs.items():
        assert edges_of(pte, name) == edges_of(program) and all(edges_of(program).outputs)


def test_a_float_file_has_none_and_the_callers_constants_stay():
    model = nn.Linear(8, 5).eval()
    pte = on_chip(quantized(model, (X,), integer_io=False))
    assert not constants(pte) and edges_of(pte).inputs == (None,)
    own = {"get_eos_id": 2, "input0_zp": 77}
    found = constants(on_chip(quantized(model, (X,)), constant_methods=own))
    assert (found["get_eos_id"], found["input0_zp"], len(found)) == ([2], [77], 21)
