import warnings

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir.backend.backend_api import to_backend
from support import (
    ROUTES,
    Foreign,
    Model,
    NegToMul,
    assert_runs_like,
    delegated_ops,
    delegates,
    edge,
    host_ops,
    host_tensors,
    lower_by,
    owned,
    reasons,
    weight,
)
from torch import nn
from torch.nn import functional as F

import etbackend
from etbackend import AutoTagPartitioner, EtBackendError, Unsupported
from etbackend.errors import EtBackendWarning

X = torch.randn(2, 4)
KEEPING_ROUTES = ["lower", "to_edge_transform_and_lower"]


def cut():
    return Model(lambda m, x: (x * m.y).sin().exp() + m.y, y=torch.randn(4))


def linear():
    return Model(lambda m, x: m.layer(x), layer=nn.Linear(4, 4))


@pytest.mark.parametrize("backend", [Foreign, "Foreign"])
@pytest.mark.parametrize("route", ROUTES)
def test_any_backend_gets_a_stray_tensor_as_a_named_buffer(route, backend):
    model = Model(lambda m, x: x / m.y, y=torch.randn(2, 4))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        lowered = lower_by(route, model, (X,), AutoTagPartitioner(backend))
    (delegate,) = delegates(lowered)
    assert delegate.original_module.graph_signature.buffers == ("y",)
    assert host_tensors(lowered) == []


def test_the_given_program_stays_usable():
    model = cut()
    program = edge(model, (X,))
    for _ in range(2):
        assert_runs_like(model, program.to_backend(SamplePartitioner(["sin"])), (X,))
    lowered = to_backend(program.exported_program(), SamplePartitioner(["sin"]))
    assert type(lowered) is torch.export.ExportedProgram
    torch.testing.assert_close(program.exported_program().module()(X), model(X))


@pytest.mark.parametrize("route", ROUTES)
def test_a_tensor_that_a_pass_left_is_owned(route):
    model, partitioner = Model(lambda m, x: x.neg().sin().neg()), SamplePartitioner(["sin"])
    if route == "lower":
        lowered = etbackend.lower(model, (X,), partitioner, passes=[NegToMul()])
    elif route == "to_backend":
        lowered = edge(model, (X,)).transform([NegToMul()]).to_backend(partitioner)
    else:
        program = torch.export.export(model, (X,))
        lowered = to_edge_transform_and_lower(program, [NegToMul()], [partitioner])
    assert [len(d.original_module.graph_signature.buffers) for d in delegates(lowered)] == [1, 1]
    assert host_tensors(lowered) == []
    assert_runs_like(model, lowered, (X,))


def test_a_foreign_backend_gets_a_pass_tensor_as_a_buffer_of_its_graph_module():
    program = edge(Model(lambda m, x: x.neg()), (X,)).transform([NegToMul()])
    (delegate,) = delegates(program.to_backend(AutoTagPartitioner(Foreign)))
    (buffer,) = delegate.original_module.graph_module.buffers()
    assert buffer.tolist() == [-1] * 4


@pytest.mark.parametrize("route", ROUTES)
def test_hooks_and_their_reasons(route):
    asked, offered = set(), []

    class Choosy(SamplePartitioner):
        def supports(self, node):
            asked.add((node.op, tuple(value.is_constant for value in node.inputs)))
            return node.op != "aten.exp.default" or Unsupported("no exponentials")

        def keep(self, partition):
            offered.append([len(part) for part in (partition.inputs, partition.outputs)])
            return partition.nodes[0].op == "aten.mul.Tensor"

    lowered = lower_by(route, model := cut(), (X,), Choosy(["sin"]))
    assert ("aten.mul.Tensor", (False, True)) in asked and "aten.sin.default" not in dict(asked)
    assert offered == [[1, 1], [1, 1]]
    assert reasons(lowered) == {
        "it is excluded": {"aten.sin.default": 1},
        "no exponentials": {"aten.exp.default": 1},
        "its partition was not kept: Choosy.keep() returned False": {"aten.add.Tensor": 1},
    }
    assert_runs_like(model, lowered, (X,))


def test_options():
    def lowered(**options):
        return lower_by("to_backend", cut(), (X,), AutoTagPartitioner(Foreign, **options))

    assert delegated_ops(lowered(ops=["sin", "exp"], exclude=["exp"])) == [["aten.sin.default"]]
    assert [len(ops) for ops in delegated_ops(lowered(exclude=["sin"], min_nodes=2))] == [2]
    assert owned(lowered(exclude=["sin"])) == [["y"], ["y"]]
    shared = lowered(exclude=["sin"], keep_shared_on_host=True, compile_specs={"k": b"v"})
    assert owned(shared) == [[], []] and host_tensors(shared) == ["y"]
    assert [(s.key, s.value) for s in delegates(shared)[1].compile_specs] == [("k", b"v")]
    for bad in ({"min_nodes": 0}, {"compile_specs": {"k": "text"}}, {"ops": ["nope"]}):
        with pytest.raises(EtBackendError):
            AutoTagPartitioner(Foreign, **bad)
    with pytest.raises(EtBackendError, match="Did you mean 'Foreign'"):
        AutoTagPartitioner("Foriegn")


def test_a_named_operator_that_was_decomposed_gets_a_warning():
    partitioner = AutoTagPartitioner(Foreign, ops=["linear"])
    with pytest.warns(
        EtBackendWarning, match=r"aten\.linear\.default was decomposed.*preserve_ops"
    ):
        assert not delegates(edge(linear(), (X,)).to_backend(partitioner))
    config = EdgeCompileConfig(preserve_ops=[torch.ops.aten.linear.default])
    remedies = [lower_by(route, linear(), (X,), partitioner) for route in KEEPING_ROUTES]
    remedies.append(edge(linear(), (X,), compile_config=config).to_backend(partitioner))
    assert [delegated_ops(lowered) for lowered in remedies] == [[["aten.linear.default"]]] * 3


def test_excluding_a_composite_excludes_its_parts():
    model, partitioner = Model(lambda m, x: x.exp().softmax(-1)), SamplePartitioner(["softmax"])
    with pytest.warns(EtBackendWarning, match=r"aten\.softmax\.int was decomposed"):
        lowered = [lower_by("to_backend", model, (X,), partitioner)]
    lowered += [lower_by(route, model, (X,), partitioner) for route in KEEPING_ROUTES]
    assert [host_ops(each) for each in lowered] == [["aten._softmax.default"]] * 3


def attention():
    return Model(lambda m, x: F.scaled_dot_product_attention(x, x, x) @ m.w, w=weight(4, 4))


@pytest.mark.parametrize("route", KEEPING_ROUTES)
def test_exclude_wins_over_keeping_whole(route):
    x = torch.randn(1, 2, 3, 4)
    lowered = lower_by(route, model := attention(), (x,), SamplePartitioner(["_softmax"]))
    assert host_ops(lowered) == ["aten._softmax.default"]
    assert "aten.matmul.default" in delegated_ops(lowered)[-1]
    assert_runs_like(model, lowered, (x,))


@pytest.mark.parametrize("route", KEEPING_ROUTES)
def test_a_whole_operator_that_is_refused_late_falls_back_to_the_host(route):
    x, shapes = torch.randn(1, 2, 3, 4), (({2: torch.export.Dim("n", min=2, max=8)},),)
    partitioner = SamplePartitioner(min_nodes=100)
    lowered = lower_by(route, model := attention(), (x,), partitioner, dynamic_shapes=shapes)
    assert not delegates(lowered) and "aten.bmm.default" in host_ops(lowered)
    assert_runs_like(model, lowered, (x,), (torch.randn(1, 2, 7, 4),))


@pytest.mark.parametrize("route", ROUTES)
def test_a_while_loop_is_refused_with_its_source_line(route):
    class Loop(nn.Module):
        def forward(self, x):
            return torch.while_loop(lambda v: v.sum() < 9, lambda v: (v.exp(),), (x,))

    with pytest.raises(EtBackendError, match=r"while_loop, used at .*test_partitioner\.py:\d+"):
        lower_by(route, Loop(), (X,), SamplePartitioner())
