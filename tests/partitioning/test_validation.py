"""Each kind of fault, made by a careless partitioner."""

import pickle

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from executorch.exir import to_edge
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from support import ROUTES, Model, NegToMul, edge, lower_by, weight
from torch import nn

import etbackend
from etbackend import EtBackendError, OwnershipError
from etbackend._ir import graphs, programs

X = torch.randn(4)


class Careless(Partitioner):
    """Tags every operator but `sin`, and then lets `meddle` do as it likes."""

    def __init__(self, meddle=lambda program: None):
        self.meddle = meddle

    def partition(self, program):
        tags = ["0"]
        for node in filter(graphs.is_operator, program.graph.nodes):
            if "sin" in node.name:
                tags.append(str(len(tags)))
            else:
                node.meta["delegation_tag"] = tags[-1]
        self.meddle(program)
        return PartitionResult(program, {tag: DelegationSpec("Foreign", []) for tag in tags})


def tag_tensors(program):
    for node in programs.stored(program):
        node.meta["delegation_tag"] = "0"


def faults(lowered, strict=False):
    with pytest.raises(OwnershipError) as caught:
        etbackend.validate(lowered, strict=strict)
    return [(fault.kind, fault.tensor) for fault in caught.value.faults]


def with_attribute(function):
    return edge(Model(function), (X,)).transform([NegToMul()])


@pytest.mark.parametrize("route", ROUTES)
def test_a_subclass_that_removes_tags_is_caught_with_every_fault(route):
    class Mine(SamplePartitioner):
        def partition(self, program):
            result = super().partition(program)
            for node in result.tagged_exported_program.graph.find_nodes(op="placeholder"):
                node.meta.pop("delegation_tag", None)
            return PartitionResult(result.tagged_exported_program, dict(result.partition_tags))

    model = Model(lambda m, x: m.inner(x) * m.y, inner=nn.Linear(4, 4), y=torch.randn(4))
    with pytest.raises(OwnershipError) as caught:
        lower_by(route, model, (X,), Mine(["matmul"], preserve=["linear"]))
    assert len(caught.value.faults) == 3 and "'inner.bias'" in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))).endswith(
        "'y' (float32[4], 16 B) is read only by delegate 0, but the host still holds it. "
        "Mine.partition() removed its tag; keep the tags that super() sets."
    )


def test_a_constant_passed_to_another_partitioners_delegate_is_a_fault_when_strict():
    lowered = edge(Model(lambda m, x: x * m.w, w=weight(4)), (X,)).to_backend(Careless())
    etbackend.validate(lowered)
    assert faults(lowered, strict=True) == [("unowned-constant", "w")]


def test_an_unowned_attribute():
    lowered = with_attribute(lambda m, x: -x).to_backend(Careless())
    assert faults(lowered) == [("unowned-attribute", "_tensor_constant0")]


def test_an_unregistered_and_a_missing_attribute():
    lowered = with_attribute(lambda m, x: (-x).sin()).to_backend(SamplePartitioner(["mul"]))
    module = lowered.exported_program().graph_module
    vars(module)["_tensor_constant0"] = module._buffers.pop("_tensor_constant0")
    assert faults(lowered) == [("unregistered", "_tensor_constant0")]
    del module._tensor_constant0
    assert faults(lowered) == [("missing", "_tensor_constant0")]


def counter(start=0.0):
    def forward(m, x):
        m.total.add_(x)
        return m.total * x

    return Model(forward, total=nn.Buffer(torch.full((4,), start)))


def test_a_lost_initial_value():
    lowered = edge(counter(5.0), (X,)).to_backend(Careless())
    assert faults(lowered, strict=True) == [("initial-value-lost", "total")]
    etbackend.validate(edge(counter(), (X,)).to_backend(Careless()), strict=True)


def test_state_given_to_a_backend_that_does_not_keep_it():
    class Greedy(SamplePartitioner):
        def partition(self, program):
            result = super().partition(program)
            for node in programs.stored(result.tagged_exported_program):
                node.meta["delegation_tag"] = next(iter(result.partition_tags))
            return result

    with pytest.raises(EtBackendError, match="'total' is state, and was tagged"):
        edge(counter(), (X,)).to_backend(Greedy())


def test_state_copied_into_two_places():
    def forward(m, x):
        seen = (x + m.copy).sin()
        m.total.add_(seen)
        return seen * 2

    def alias_and_tag(program):  # What ExecuTorch 1.5 does to state that two partitions read.
        for node, spec in programs.inputs(program).items():
            if spec.target == "copy":
                spec.target, node.meta["delegation_tag"] = "total", "0"

    model = Model(forward, total=nn.Buffer(torch.zeros(4)), copy=nn.Buffer(torch.zeros(4)))
    lowered = edge(model, (X,)).to_backend(Careless(alias_and_tag))
    assert faults(lowered) == [("state-copied", "total")]


def test_state_split_between_methods():
    writer = counter()
    reader = Model(lambda m, x: x * m.total, total=writer.total)
    programs = {"write": writer, "read": reader}
    programs = {name: torch.export.export(model, (X,)) for name, model in programs.items()}
    lowered = to_edge(programs).to_backend({"read": Careless(tag_tensors)})
    assert faults(lowered) == [("state-split", "total")]
    with pytest.raises(EtBackendError, match=r"'write' changes 'total'.*etbackend\.lower"):
        to_edge(programs).to_backend(SamplePartitioner())


def test_a_lost_update():
    def forward(m, x):
        result = x + m.older
        m.older.copy_(m.recent)
        m.recent.copy_(x * 2)
        return result

    model = Model(forward, older=nn.Buffer(torch.zeros(4)), recent=nn.Buffer(torch.ones(4)))
    assert faults(edge(model, (X,)).to_backend(Careless())) == [("update-lost", "older")]
    for route in ROUTES[1:]:
        with pytest.raises(OwnershipError, match=r"'older' takes the value of 'recent'.*lower\(\)"):
            lower_by(route, model, (X,), SamplePartitioner())


def test_state_that_shares_memory():
    def forward(m, x):
        m.one.add_(x)
        return m.one * m.other

    def lowered(one, other):
        program = edge(Model(forward, one=nn.Buffer(X * 1), other=nn.Buffer(X * 1)), (X,))
        program.exported_program().state_dict.update(one=one, other=other)
        return program.to_backend(Careless())

    memory = torch.zeros(8)
    assert faults(lowered(memory[:4], memory[2:6])) == [("state-aliased", "one")]
    etbackend.validate(lowered(memory[::2], memory[1::2]))
    with pytest.raises(OwnershipError, match="shares memory"):
        etbackend.lower(Model(forward, one=nn.Buffer(memory[:4]), other=memory[2:6]), (X,))
