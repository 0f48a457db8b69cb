import json

import pytest
import torch
from executorch.exir.backend.backend_api import to_backend
from support import (
    ROUTES,
    Model,
    NegToMul,
    assert_runs_like,
    delegated_ops,
    delegates,
    edge,
    host_ops,
    load,
    lower_by,
    reasons,
    weight,
)
from torch import nn
from torch.nn import functional as F

import etbackend
from etbackend import AutoTagPartitioner, Backend, EtBackendError, Unsupported, op, pattern
from etbackend import serialization as format
from etbackend.backend import Dim
from etbackend.sample import SampleBackend

X = torch.randn(2, 4)
IMAGE = torch.randn(1, 2, 4, 4)


@torch.library.custom_op("etbackend_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


triple.register_fake(torch.empty_like)


class Recording(Backend):
    """Remembers the graphs that it compiles. Its subclasses share one slot in the runtime."""

    def __init_subclass__(cls):
        super().__init_subclass__()
        cls.id = "Recording"

    def __init__(self):
        self.graphs = []

    def compile(self, graph):
        self.graphs.append(graph)
        self.emitted = [self.emit(node) for node in graph.nodes]
        return format.write(graph)

    def load(self, blob, weights):
        return SampleBackend().load(blob, weights)


def test_compile_sees_a_typed_graph_with_bound_arguments():
    class Typed(Recording):
        @op("sub", "max_pool2d_with_indices", "mul")
        def any(self, node):
            return node.op

    model = Model(lambda m, a, b: F.max_pool2d(b * m.y - a, 2), y=torch.randn(4, 4).t())
    backend, shapes = Typed(), (({0: (batch := torch.export.Dim("n", max=5))}, {0: batch}),)
    args = torch.randn(3, 2, 4, 4), torch.randn(3, 2, 4, 4)
    partitioner = AutoTagPartitioner(backend, compile_specs={"level": b"3"})
    lowered = etbackend.lower(model, args, partitioner, dynamic_shapes=shapes)
    (graph,) = backend.graphs
    (constant,), (multiply, subtract, pool) = graph.constants, graph.nodes
    assert (constant.name, constant.is_constant) == ("y", True)
    assert constant.data.is_contiguous() and torch.equal(constant.data, model.y)
    assert set(graph.inputs) == {multiply.args["self"], subtract.args["other"]}
    assert multiply.args["other"] is constant and subtract.args["alpha"] == 1
    assert list(pool.args)[1:] == ["kernel_size", "stride", "padding", "dilation", "ceil_mode"]
    assert pool.args["dilation"] == [1, 1] and [v.is_unused for v in pool.outputs] == [False, True]
    assert graph.outputs == (pool.output,) and graph.compile_specs == {"level": b"3"}
    assert isinstance(pool.output.shape[0], Dim) and pool.output.max_shape == (5, 2, 2, 2)
    assert_runs_like(model, lowered, args, (args[0][:2], args[1][:2]), backends=[backend])


@pytest.mark.parametrize("route", ["lower", "to_edge_transform_and_lower"])
def test_one_declaration_checks_preserves_and_emits(route):
    class Narrow(Recording):
        limit = 4

        def small(self, node):
            return node.output.shape[-1] <= self.limit or Unsupported("too wide")

        @op("linear", check=small)
        def linear(self, node):
            return node.args["weight"].name

    model = Model(lambda m, x: m.wide(m.narrow(x)), narrow=nn.Linear(4, 4), wide=nn.Linear(4, 9))
    lowered = lower_by(route, model, (X,), AutoTagPartitioner(backend := Narrow()))
    assert backend.emitted == ["narrow.weight"] and "aten.addmm.default" in host_ops(lowered)
    assert_runs_like(model, lowered, (X,), backends=[backend])


@pytest.mark.parametrize("route", ROUTES)
def test_a_pattern_is_taken_whole_or_not_at_all(route):
    class Fused(Recording):
        @pattern("convolution", ["relu", "tanh"])
        def fused(self, node):
            return [part.op for part in node.parts], [value.name for value in node.inputs[1:]]

    def forward(m, x):
        shared = m.b(m.a(x).relu())
        return shared.relu() + shared

    model = Model(forward, a=nn.Conv2d(2, 2, 1), b=nn.Conv2d(2, 2, 1))
    lowered = lower_by(route, model, (IMAGE,), AutoTagPartitioner(backend := Fused()))
    ops = ["aten.convolution.default", "aten.relu.default"]
    assert backend.emitted == [(ops, ["a.weight", "a.bias"])]
    assert list(reasons(lowered)["the backend takes it only as part of a pattern"]) == ops
    assert_runs_like(model, lowered, (IMAGE,), backends=[backend])
    assert not delegates(
        lower_by(route, model, (IMAGE,), AutoTagPartitioner(Fused(), exclude="relu"))
    )


def test_passes_custom_operators_and_packed_weights():
    class Packed(Recording):
        passes = (NegToMul(),)

        @op(torch.ops.etbackend_tests.triple, "neg")
        def tripled(self, node, graph):
            return graph.store(torch.full((4,), 3.0).half().numpy().tobytes())

        @op("mul.Tensor")
        def multiplied(self, node, graph):
            return graph.store(node.args["other"].data.half())

        def compile(self, graph):
            return json.dumps([self.emit(node, graph) for node in graph.nodes]).encode()

        def load(self, blob, weights):
            factors = [weights.tensor(key, torch.float16, [4]) for key in json.loads(blob)]
            return lambda x: x * torch.stack(factors).float().prod(0)

    model = Model(lambda m, x: -triple(x) * m.w, w=nn.Parameter(torch.tensor([1, 2, 4, 0.5])))
    lowered = etbackend.lower(model, (X,), AutoTagPartitioner(Packed()))
    assert "aten.neg.default" in delegated_ops(lowered)[0]  # The pass ran on a copy.
    assert_runs_like(model, lowered, (X,), backends=[Packed()])


def test_each_partition_is_compiled_by_its_own_instance():
    def define(mark):  # As a notebook cell that is run again would.
        class Redefined(Backend):
            @op("sin", "cos")
            def any(self, node): ...

            def compile(self, graph):
                return mark

        return Redefined()

    first = AutoTagPartitioner(define(b"first"), ops=["sin"])
    second = AutoTagPartitioner(define(b"second"), ops=["cos"])
    lowered = lower_by("to_backend", Model(lambda m, x: x.sin().cos()), (X,), first, second)
    assert [delegate.processed_bytes for delegate in delegates(lowered)] == [b"first", b"second"]


def test_weights_are_snapshots():
    model = Model(lambda m, x: x @ m.w, w=weight(4, 1 << 18))
    lowered, want = etbackend.lower(model, (X,), AutoTagPartitioner(SampleBackend())), model(X)
    model.w.data.zero_()
    torch.testing.assert_close(load(lowered)(X), want)


def test_mistakes_in_a_backend_are_named():
    with pytest.raises(EtBackendError, match=r"Twice\.one and Twice\.other declare the same"):

        class Twice(Backend):
            @op("add")
            def one(self, node): ...

            @op("add.Tensor")
            def other(self, node): ...

    class Careless(Backend):
        @op("sin", check=lambda node: None)
        @op("cos")
        def any(self, node): ...

        def compile(self, graph):
            return "text"

    partitioner = AutoTagPartitioner(Careless())
    for function, message in ((torch.sin, "returned None"), (torch.cos, "Return bytes")):
        with pytest.raises(EtBackendError, match=message):
            etbackend.lower(Model(lambda m, x, f=function: f(x)), (X,), partitioner)
    with pytest.raises(EtBackendError, match="by its id alone"):
        to_backend("Careless", edge(Model(lambda m, x: x.cos()), (X,)).exported_program(), [])
    with pytest.raises(EtBackendError, match="Pass an instance"):
        AutoTagPartitioner(Careless)
    with pytest.raises(EtBackendError, match="already has a backend named 'Foreign'"):
        AutoTagPartitioner(type("Foreign", (Careless,), {})())
