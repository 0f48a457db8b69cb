"""ETRecord and the Inspector, constant methods, and the reasons of other partitioners."""

import logging

import pytest
import torch
from etbackend.partitioners import OwningPartitioner, SamplePartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools import Inspector
from executorch.devtools.etrecord import parse_etrecord
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from executorch.exir.backend.utils import WhyNoPartition, WhyNoPartitionReporter
from executorch.runtime import Runtime
from quantization.any_chip import Simulator, net, npu
from support import ROUTES, Model, load, lower_by, reasons
from torch import nn
from torch.nn import functional as F

import etbackend
from etbackend import AutoTagPartitioner, EtBackendError, pattern
from etbackend.backend import Compiled
from etbackend.runtime.native import LOADER
from etbackend.sample import SampleBackend

pytestmark = pytest.mark.filterwarnings("ignore:Unsupported kwarg", "ignore:The given buffer")
RUNTIMES = [False, pytest.param(True, marks=pytest.mark.slow)]
X = torch.randn(1, 3, 6, 6)


@pytest.fixture
def inspect(tmp_path):
    def inspect(lowered, args, backend=None, native=False):
        final = lowered.to_executorch()
        record, paths = final.get_etrecord(), [str(tmp_path / name) for name in "abc"]
        record.update_representative_inputs(args)
        record.save(paths[2])
        etbackend.runtime.register(backend or SampleBackend(), native=native)
        options = {"enable_etdump": True, "debug_buffer_size": 1 << 20}
        program = Runtime.get().load_program(final.buffer, **options)
        program.load_method("forward").execute(args)
        program.write_etdump_result_to_file(*paths[:2])
        return Inspector(paths[0], etrecord=paths[2], debug_buffer_path=paths[1])

    yield inspect
    etbackend.runtime.register(SampleBackend())


def events(inspector):
    return [e for block in inspector.event_blocks for e in block.events if e.is_delegated_op]


def operators(event):
    return [name.split(".")[1] for name in event.op_types if "getitem" not in name]


def gaps(inspector, **options):
    rows = inspector.calculate_numeric_gap("MSE", **options)
    return {row.aot_ops[-1]: max(row.gap) for row in rows.itertuples()}


def residual():
    def forward(m, x):
        y = m.norm(m.conv(x)).relu()
        y = F.max_pool2d(m.second(y) + y, 2).flatten(1)
        z = F.gelu(m.head(y))
        return m.last(z), z.softmax(1)

    layers = {"conv": nn.Conv2d(3, 4, 3), "norm": nn.BatchNorm2d(4), "second": nn.Conv2d(4, 4, 1)}
    layers["norm"].running_mean.normal_()
    return Model(forward, **layers, head=nn.Linear(16, 8), last=nn.LayerNorm(8))


@pytest.mark.parametrize("native", RUNTIMES)
def test_the_numeric_gap_has_a_row_for_each_operator(inspect, native):
    lowered = etbackend.lower(residual(), (X,), SamplePartitioner(), generate_etrecord=True)
    inspector = inspect(lowered, (X,), native=native)
    found = gaps(inspector)
    wanted = "conv2d batch_norm relu conv2d_1 add max_pool2d flatten linear gelu layer_norm softmax"
    assert sorted(found) == sorted(wanted.split()) and max(found.values()) < 1e-10
    assert max(gaps(inspector, reference_graph="edge_dialect_exported_program").values()) < 1e-10


@pytest.mark.parametrize("native", RUNTIMES)
def test_the_numeric_gap_shows_where_a_fault_starts(inspect, native):
    class Wrong(SampleBackend):
        id = "SampleBackend"

        def operator(self, node):
            if "gelu" in node.op:
                node.args["approximate"] = "tanh"
            return node

    partitioner = AutoTagPartitioner(Wrong())
    lowered = etbackend.lower(residual(), (X,), partitioner, generate_etrecord=True)
    found = gaps(inspect(lowered, (X,), native=native))
    assert found["linear"] < 1e-12 < found["gelu"]


@pytest.mark.parametrize("native", RUNTIMES)
def test_a_pattern_is_one_event(inspect, native):
    class Fusing(SampleBackend):
        id = "SampleBackend"

        @pattern("linear", "exp")
        def fused(self, node):
            return node

    model, args = Model(lambda m, x: m.a(x).exp().half().neg().float(), a=nn.Linear(6, 2)), (X,)
    lowered = etbackend.lower(model, args, AutoTagPartitioner(Fusing()), generate_etrecord=True)
    inspector = inspect(lowered, args, native=native)
    assert operators(events(inspector)[0]) == ["linear", "exp"]
    assert gaps(inspector)["exp"] < 1e-10 and gaps(inspector)["neg"] < 1e-5


@pytest.mark.parametrize("native", RUNTIMES)
def test_through_rewrites_events_have_the_users_operators_and_lines(inspect, native):
    ops = "convolution relu add.Tensor mul.Tensor max_pool2d_with_indices view tanh _softmax "
    ops += "mean.dim sub.Tensor rsqrt"
    partitioner = SamplePartitioner(ops=ops.split(), legalize=True)
    lowered = etbackend.lower(residual(), (X,), partitioner, generate_etrecord=True)
    assert len(etbackend.explain(lowered).methods[0].blocks) == 1
    inspector = inspect(lowered, (X,), native=native)
    found = events(inspector)
    assert sorted(operators(found[0])) == ["_native_batch_norm_legit_no_training", "convolution"]
    for name, line in {"gelu": "F.gelu(m.head(y))", "native_layer_norm": "m.last(z)"}.items():
        parts = [event for event in found if operators(event) == [name]]
        assert len(parts) > 3
        assert all(line in "".join(event.stack_traces.values()) for event in parts)
    assert all(event.op_types for event in found)
    found = gaps(inspector)
    assert {"batch_norm", "relu", "softmax"} <= set(found) and max(found.values()) < 1e-8


def test_an_idiom_has_all_the_operators_that_it_stands_for(inspect):
    model = Model(lambda m, x: (x * torch.sigmoid(x)).cos())
    partitioner = SamplePartitioner(ops=["silu", "cos"], legalize=True)
    lowered = etbackend.lower(model, (X,), partitioner, generate_etrecord=True)
    assert list(map(operators, events(inspect(lowered, (X,))))) == [["sigmoid", "mul"], ["cos"]]


@pytest.mark.parametrize("route", ROUTES)
def test_a_source_map_of_an_integer_chip_on_each_route(inspect, route):
    def compile(self, graph):
        return Compiled(Simulator.compile(self, graph), {0: graph.nodes[:2], 1: graph.nodes[2:]})

    def load(self, blob, weights):
        run = Simulator.load(self, blob, weights)

        def timed(*inputs):
            with etbackend.runtime.event(1):
                return run(*inputs)

        return timed

    backend, x = npu(compile=compile, load=load), torch.randn(1, 3, 6, 8)
    program = etbackend.quantize(net(), (x,), backend, calibration=[(x,)])
    partitioner, options = AutoTagPartitioner(backend), {"generate_etrecord": True}
    if route == "lower":
        lowered = etbackend.lower(program, partitioner=partitioner, **options)
    elif route == "to_backend":
        lowered = etbackend.prepare(to_edge(program, **options), partitioner).to_backend(
            partitioner
        )
    else:
        lowered = to_edge_transform_and_lower(program, partitioner=[partitioner], **options)
    (event,) = (each for each in events(inspect(lowered, (x,), backend)) if each.name == "1")
    assert "convolution" in operators(event)
    assert "return F.linear(" in "".join(filter(None, event.stack_traces.values()))


def test_state_and_a_branch(inspect):
    def forward(m, x):
        m.total.add_(x)
        return torch.cond(x.sum() > 0, lambda y: y * m.w, torch.sin, (m.total.cos(),))

    model = Model(forward, w=torch.randn(6))
    model.register_buffer("total", torch.ones(1, 3, 6, 6))
    lowered = etbackend.lower(model, (X,), SamplePartitioner(), generate_etrecord=True)
    assert ["cos"] in map(operators, events(inspect(lowered, (X,))))


def test_the_numeric_gap_of_a_delegate_that_keeps_state(inspect):
    model = Model(lambda m, x: m.total.add_(x) * x)
    model.register_buffer("total", torch.ones(1, 3, 6, 6))
    lowered = etbackend.lower(
        model, (X,), SamplePartitioner(own_state=True), generate_etrecord=True
    )
    assert gaps(inspect(lowered, (X,))) == {"add_": 0, "mul": 0}


def test_a_record_of_several_methods_is_saved(tmp_path):
    models = {"one": nn.ReLU(), "other": nn.Tanh()}
    args = dict.fromkeys(models, (X,))
    lowered = etbackend.lower(models, args, SamplePartitioner(), generate_etrecord=True)
    lowered.to_executorch().get_etrecord().save(tmp_path / "record")
    assert set(parse_etrecord(str(tmp_path / "record")).edge_dialect_program) == set(models)


FUSING = """
#include "etbackend/plan.h"
using namespace etbackend;

static void lower(Plan& plan, const Node& neg) {
  const Node* relu = plan.sole_reader(neg.output());
  plan.absorb(*relu);
  Tensor *in = neg[0].tensor(), *out = relu->output();
  plan.step({in}, {out}, [=] {
    std::transform(in->data<float>(), in->data<float>() + in->numel(), out->data<float>(),
                   [](float x) { return std::max(-x, 0.f); });
  });
}

static std::unique_ptr<Delegate> load(std::string_view blob, const Weights& weights) {
  return std::make_unique<Plan>(blob, weights, lower);
}

ETBACKEND_RUNTIME("SampleBackend", load)
"""


@pytest.mark.slow
@pytest.mark.once
def test_a_fused_result_is_logged_under_the_node_that_it_belongs_to(inspect, tmp_path):
    (tmp_path / "fusing.cpp").write_text(FUSING)
    backend, model = SampleBackend(), Model(lambda m, x: x.neg().relu())
    backend.native_sources = (*LOADER, tmp_path / "fusing.cpp")
    lowered = etbackend.lower(model, (X,), SamplePartitioner(), generate_etrecord=True)
    assert gaps(inspect(lowered, (X,), backend, native=True)) == {"relu": 0}


def test_constant_methods(tmp_path):
    table = torch.arange(3)
    given = {"size": 7, "ids": [1, 2], "name": "net", "rate": 0.5, "table": table, "on": True}
    lowered = etbackend.lower(nn.ReLU(), (X,), SamplePartitioner(), constant_methods=given)
    table += 1
    etbackend.runtime.register(SampleBackend())
    etbackend.save(lowered, tmp_path / "m.pte", data_path=tmp_path / "m.ptd")
    program = etbackend.runtime.load(tmp_path / "m.pte", data_path=tmp_path / "m.ptd")
    got = {name: program[name]() for name in given}
    assert got.pop("table").tolist() == [0, 1, 2] and list(got.pop("ids")) == [1, 2]
    assert got == {"size": 7, "name": "net", "rate": 0.5, "on": True}
    assert torch.equal(load(lowered)(X), X.relu()) and etbackend.compare(nn.ReLU(), lowered, (X,))
    assert len(etbackend.diagnostics.inspect(tmp_path / "m.pte").methods) == 7


@pytest.mark.parametrize(
    ("given", "message"),
    [({"forward": 1}, "both a method"), ({"a": [None]}, "cannot hold"), ([1], "dict by name")],
)
def test_bad_constant_methods(given, message):
    with pytest.raises(EtBackendError, match=message):
        etbackend.lower(nn.ReLU(), (X,), constant_methods=given)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "is_wrapped"), [*((route, True) for route in ROUTES), ("lower", False)]
)
def test_explain_gives_xnnpacks_reasons(route, is_wrapped):
    model = Model(lambda m, x: x.relu().softmax(1).cumsum(0))
    partitioner = OwningPartitioner(XnnpackPartitioner()) if is_wrapped else XnnpackPartitioner()
    found = {
        next(iter(ops)): why
        for why, ops in reasons(lower_by(route, model, (X,), partitioner)).items()
    }
    assert (
        "XnnpackPartitioner did not take it: dim must be the last dim"
        in found["aten._softmax.default"]
    )
    assert ":" not in found["aten.cumsum.default"]


def test_both_of_executorchs_helpers_are_heard_with_logging_off():
    class Fussy(Partitioner):
        def partition(self, program):
            sine, cosine = (node for node in program.graph.nodes if node.op == "call_function")
            WhyNoPartition(logging.getLogger("fussy"))(sine, reason="no sines")
            WhyNoPartitionReporter().report_reject(cosine, "no\n cosines.")
            return PartitionResult(program, {})

    before = WhyNoPartition.__call__
    logging.disable(logging.CRITICAL)
    try:
        lowered = etbackend.lower(
            Model(lambda m, x: x.sin().cos()), (X,), OwningPartitioner(Fussy())
        )
    finally:
        logging.disable(logging.NOTSET)
    assert list(reasons(lowered)) == [
        f"Fussy did not take it: no {x}" for x in ("sines", "cosines")
    ]
    assert WhyNoPartition.__call__ is before
