"""The plan alone, and that `keep`, `compile` and `explain` are all told what it says."""

import dataclasses

import pytest
import torch
from etbackend.partitioners import OwningPartitioner
from executorch.exir.backend.partitioner import DelegationSpec, PartitionResult
from support import ROUTES, Model, NegToMul, delegates, edge, lower_by, reasons, weight
from torch import nn

import etbackend
from etbackend import AutoTagPartitioner, Backend, Unsupported, op, pattern
from etbackend._ir import graphs, programs
from etbackend._ir.meta import Kind
from etbackend.compiling import Compiler, Task
from etbackend.errors import EtBackendWarning
from etbackend.partitioning.plan import make_plan

pytestmark = pytest.mark.unit

X = torch.randn(2, 4)
LINEAR = "aten.linear.default"


class Chip(Backend):
    owns_state = True

    def __init__(self, width=4):
        self.width, self.graphs, self.checked = width, [], []

    def fits(self, node):
        return node.output.shape[-1] <= self.width or Unsupported(f"wider than {self.width}")

    def is_constant(self, node):
        self.checked.append(node.op)
        return node.inputs[1].is_constant or Unsupported("not a constant")

    @op("linear", check=fits)
    @op("add.Tensor", "cos")
    def plain(self, node):
        return "plain"

    @op("mul.Tensor", check=is_constant)
    def scale(self, node):
        return node.inputs[1].data.shape

    @pattern("mul.Tensor", "relu", check=is_constant)
    def fused(self, node):
        return "fused"

    def compile(self, graph):
        self.graphs.append(graph)
        return repr([self.emit(node) for node in graph.nodes]).encode()


def shared():
    return Model(lambda m, x: (x * m.w).sin() * m.w + (x * m.v).relu(), w=weight(4), v=weight(4))


def plan_of(given, backend=None, **options):
    program = edge(given, (X,)).exported_program() if isinstance(given, nn.Module) else given
    partitioner = AutoTagPartitioner(backend or Chip(), **options)
    return make_plan(program, partitioner._policy, partitioner)


def test_a_plan_has_units_owners_and_refusals():
    plan = plan_of(shared())
    units = [[unit.emitter for unit in partition.units] for partition in plan.partitions]
    assert units == [["scale"], ["scale", "fused", "plain"]]
    owners = {e.name: plan.owners[n].tag for n, e in programs.stored(plan.program).items()}
    assert owners == {"w": plan.partitions[0].tag, "v": plan.partitions[1].tag}
    (refusal,) = plan.refusals.values()
    assert (refusal.kind, refusal.operator) == (Kind.UNDECLARED, "aten.sin.default")


def test_planning_changes_nothing_and_a_plan_cannot_be_changed():
    def snapshot():
        nodes = graphs.host_nodes(program.graph_module)
        return [(node, node.args, dict(node.meta)) for node in nodes], str(program)

    program = edge(shared(), (X,)).exported_program()
    before = snapshot()
    plan = plan_of(program, keep_shared_on_host=True)
    assert snapshot() == before
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.partitions = ()
    with pytest.raises(TypeError):
        plan.refusals[None] = None


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        ({"exclude": ["sin"]}, {Kind.EXCLUDED}),
        ({"min_nodes": 2}, {Kind.UNDECLARED, Kind.NEIGHBOURS}),
        ({"keep_shared_on_host": True}, {Kind.UNDECLARED, Kind.AUTHOR}),
    ],
)
def test_a_refusal_has_a_kind(options, kinds):
    assert {refusal.kind for refusal in plan_of(shared(), **options).refusals.values()} == kinds


@pytest.mark.parametrize("route", ROUTES)
def test_each_check_is_asked_once_and_keep_sees_what_compile_gets(route):
    def forward(m, x):
        m.total.add_((x * m.w).relu())
        return (m.total.cos() + x.cos()).sin() * m.w

    def facts(graph):
        nodes = [(n.op, n.emitter, [v.is_constant for v in n.inputs]) for n in graph.nodes]
        names = [value.name for value in (*graph.constants, *graph.state)]
        return nodes, names, len(graph.inputs), len(graph.outputs), dict(graph.compile_specs)

    class Watching(AutoTagPartitioner):
        def keep(self, partition):
            return not offered.append(facts(partition))

    offered, chip = [], Chip()
    model = Model(forward, w=weight(4), total=nn.Buffer(X * 1))
    partitioner = Watching(chip, preserve=(), compile_specs={"level": b"3"})
    lower_by(route, model, (X,), partitioner)
    assert offered == list(map(facts, chip.graphs)) and offered[0][1] == ["w", "total"]
    assert chip.checked == ["aten.mul.Tensor+aten.relu.default", "aten.mul.Tensor"]


def test_a_pattern_that_supports_vetoed_is_not_fused_for_compile():
    class Both(Chip):
        @op("relu")
        def relu(self, node):
            return "relu"

    class Once(AutoTagPartitioner):
        def supports(self, node):
            return bool(node.emitter)  # The parts of a pattern have none.

    model = Model(lambda m, x: (x * m.w).relu(), w=weight(4))
    etbackend.lower(model, (X,), Once(chip := Both()))
    assert [node.emitter for node in chip.graphs[0].nodes] == ["scale", "relu"]


def test_patterns_are_matched_where_a_subclass_does_its_own_tagging():
    class ByHand(AutoTagPartitioner):
        def partition(self, program):
            for node in [*graphs.operators(program.graph_module), *programs.stored(program)]:
                node.meta["delegation_tag"] = "all"
            return PartitionResult(program, {"all": DelegationSpec("Chip", [])})

    model = Model(lambda m, x: (x * m.w).relu().cos(), w=weight(4))
    (delegate,) = delegates(etbackend.lower(model, (X,), ByHand(Chip())))
    assert delegate.processed_bytes == b"['fused', 'plain']"


@pytest.mark.parametrize("route", ROUTES)
def test_a_check_never_sees_a_constant_that_the_host_keeps(route):
    lowered = lower_by(route, shared(), (X,), AutoTagPartitioner(Chip(), keep_shared_on_host=True))
    assert reasons(lowered)["not a constant"] == {"aten.mul.Tensor": 2}
    assert [delegate.processed_bytes for delegate in delegates(lowered)] == [b"['fused', 'plain']"]


def test_nor_one_that_executorch_cannot_copy_or_that_a_wrapper_keeps():
    model = shared()
    model.function, model.w_copy_0 = lambda m, x: (x * m.w).sin() * m.w + m.w_copy_0, weight(4)
    wrapper = OwningPartitioner(AutoTagPartitioner(Chip()), keep_shared_on_host=True)
    for lowered in (
        lower_by("to_backend", model, (X,), AutoTagPartitioner(Chip())),
        lower_by("lower", model, (X,), wrapper),
    ):
        assert reasons(lowered)["not a constant"] == {"aten.mul.Tensor": 2}


def refuse(*arguments):
    return Unsupported("never")


@pytest.mark.parametrize(
    "override", [lambda self, node: refuse(), staticmethod(refuse), classmethod(refuse)]
)
def test_a_subclass_overrides_a_check(override):
    never = type("Never", (Chip,), {"is_constant": override})()
    found = {refusal.reason for refusal in plan_of(shared(), never).refusals.values()}
    assert {"never", "its pattern was refused: never"} < found


def layers():
    return nn.Sequential(nn.Linear(4, 9), nn.Linear(9, 9), nn.Linear(9, 4))


@pytest.mark.parametrize("route", ["lower", "to_edge_transform_and_lower"])
def test_the_authors_reason_and_the_users_operator_survive_decomposition(route):
    lowered = lower_by(route, layers(), (X,), AutoTagPartitioner(Chip()))
    assert reasons(lowered) == {"wider than 4": {LINEAR: 2}}
    assert not etbackend.explain(lowered).methods[0].advice  # The chip declares it already.


def test_and_with_several_partitioners():
    class Other(Chip):
        @op("addmm", check=lambda node: Unsupported("no bias"))
        def addmm(self, node): ...

    chain = AutoTagPartitioner(Chip()), AutoTagPartitioner(Other(8))
    assert reasons(lower_by("lower", layers(), (X,), *chain)) == {
        "AutoTagPartitioner(Chip): wider than 4; AutoTagPartitioner(Other): wider than 8; "
        "AutoTagPartitioner(Other): as aten.addmm.default, no bias": {LINEAR: 2}
    }
    dropped = AutoTagPartitioner(Chip(9), min_nodes=4), AutoTagPartitioner(Chip(2))
    lowered = lower_by("lower", layers(), (X,), *dropped)
    ((reason, ops),) = reasons(lowered).items()
    assert "min_nodes=4" in reason and "wider than 2" in reason and ops == {LINEAR: 3}


def test_an_operator_that_an_earlier_partitioner_let_go_gets_a_warning():
    chain = AutoTagPartitioner(Chip(), ops=["cos"]), AutoTagPartitioner(Chip())
    with pytest.warns(EtBackendWarning, match=r"linear\.default was decomposed before"):
        lower_by("to_edge_transform_and_lower", layers(), (X,), *chain)


def test_compiling_is_a_function_of_the_partition():
    class Passing(Chip):
        passes = (NegToMul(),)

    model = Model(lambda m, x: (-x).relu())
    lowered = etbackend.lower(model, (X,), AutoTagPartitioner(Passing(), ops=["neg", "cos"]))
    program = delegates(lowered)[0].original_module
    before = str(program)
    (_, first), (_, second) = Compiler().compile([Task(Passing(), program, {}, "it")] * 2)
    assert first == second and first.blob == b"[torch.Size([4])]" and str(program) == before
