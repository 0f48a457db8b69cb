"""The outside judge finds what it is there to find."""

import pytest
import torch
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from support import Foreign, Model, edge, weight

from etbackend.named_backend import NamedBackend
from etbackend.testing import ownership, stages
from etbackend.testing.answers import Answers


class OperatorsOnly(Partitioner):
    """Tags every operator and no tensor."""

    def partition(self, program):
        for node in program.graph.nodes:
            if node.op == "call_function":
                node.meta["delegation_tag"] = "all"
        return PartitionResult(program, {"all": DelegationSpec(Foreign.__name__, [])})


def lowered(model):
    return edge(model, (torch.randn(4),)).to_backend(OperatorsOnly()).exported_program()


def test_a_weight_that_is_passed_in():
    model = Model(lambda m, x: x * m.w, w=weight(4))
    source = torch.export.export(model, (torch.randn(4),))
    assert list(ownership.passed_in(lowered(model), source, into_branches=True)) == [
        "w is passed to a delegate instead of being owned by it"
    ]


def test_an_attribute_that_only_a_delegate_reads():
    program = lowered(Model(lambda m, x: x.sin()))
    assert not list(ownership.unowned(program))
    (x,) = program.graph.find_nodes(op="placeholder")
    program.graph_module.register_buffer("stray", torch.randn(4))
    with program.graph.inserting_after(x):
        x.replace_all_uses_with(program.graph.get_attr("stray"))
    assert list(ownership.unowned(program)) == ["get_attr stray is left unowned"]


def test_a_delegate_that_only_copies():
    program = lowered(Model(lambda m, x: x.clone()))
    assert list(ownership.needless(program, set())) == ["a delegate changes nothing"]


def test_the_host_may_have_one_more_copy():
    model = Model(lambda m, x: x * m.w, w=weight(4))
    source = torch.export.export(model, (torch.randn(4),))
    data = model.w.detach().numpy().tobytes()
    assert not list(ownership.repeats(data, source, set()))
    assert not list(ownership.repeats(data * 2, source, {data}))
    assert len(list(ownership.repeats(data * 2, source, set()))) == 1
    assert len(list(ownership.repeats(data * 3, source, {data}))) == 1


@pytest.mark.parametrize(
    ("got", "want", "is_right"),
    [(0.0, 5e-5, False), (5e-5, 5.0001e-5, True), (1 + 2j, 1 + 2.000001j, True), (1j, 2j, False)],
)
def test_numbers_are_judged_by_their_own_size(got, want, is_right):
    x = torch.full((4,), got)
    pte = edge(Model(lambda m, x: x.clone()), (x,)).to_executorch().buffer
    tensors = {("call", "output 0"): torch.full((4,), want), ("call", "input 0"): x}
    payload = Answers({"call": (x,)}, tensors).packed_with(pte)
    runner = stages.Runner(NamedBackend("sample"), native=False, tolerance=None)
    assert (runner.run(payload) is None) == is_right
