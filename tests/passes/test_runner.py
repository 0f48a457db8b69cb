"""What the runner does around every pass."""

import logging

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from executorch.exir.pass_base import ExportPass
from quantization.any_chip import npu
from support import ROUTES, Model, NegToMul, lower_by, tensors
from torch import nn

import etbackend
from etbackend import EtBackendError
from etbackend._ir import graphs, meta
from etbackend.diagnostics import dump_passes
from etbackend.passes import runner

pytestmark = pytest.mark.unit

X = torch.randn(4)
aten = torch.ops.aten


def exported():
    def forward(m, x):
        return m.inner(x.neg())

    return torch.export.export(Model(forward, inner=Model(lambda m, x: x.neg())), (X,))


def run(*functions, program=None):
    method = runner.Method(program or exported())
    runner.run(list(map(runner.each_program, functions)), [method])
    return method.program


def rewrite_neg(program):
    """A pass that looks after nothing but its own edit."""
    for node in program.graph.find_nodes(op="call_function", target=aten.neg.default):
        minus = graphs.add_attribute(node, "minus", -torch.ones(4))
        with program.graph.inserting_before(node):
            copy = program.graph.call_function(aten.clone.default, node.args)
            product = program.graph.call_function(aten.mul.Tensor, (copy, minus))
        copy.meta["val"] = product.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(product)
        program.graph.erase_node(node)


def test_the_signature_and_the_code_follow_the_graph():
    program = run(rewrite_neg)
    program.validate()
    assert tensors(program) == ["minus", "minus_"] and "neg" not in program.graph_module.code
    torch.testing.assert_close(program.module()(X), X)


def test_parts_inherit_from_the_node_that_they_replace():
    def origin(node):
        facts = graphs.source_line(node), graphs.module_path(node), node.meta["debug_handle"]
        return *facts, meta.refusals(node)

    program = exported()
    for number, node in enumerate(graphs.operators(program.graph_module)):
        node.meta["debug_handle"] = number
        meta.add_refusal(node, meta.Refusal("p", meta.Kind.AUTHOR, "no", "neg", node.name))
    first, second = map(origin, graphs.operators(program.graph_module))
    after = graphs.operators(run(rewrite_neg, program=program).graph_module)
    assert list(map(origin, after)) == [first, first, second, second] and first[0] != second[0]


def test_an_added_node_gets_its_neighbours_line_but_not_its_refusal():
    def copy_result(program):
        output, (result,) = program.graph.output_node(), graphs.results(program.graph)
        meta.add_refusal(result, meta.Refusal("p", meta.Kind.AUTHOR, "no", "neg", result.name))
        output.replace_input_with(result, graphs.add_copy(output, result, (0,)))

    *_, result, copy = graphs.operators(run(copy_result).graph_module)
    assert graphs.source_line(copy) == graphs.source_line(result) and not meta.refusals(copy)


def test_a_group_repeats_until_its_last_pass_changes_nothing():
    calls = []

    def drop_one(program):
        for node in graphs.operators(program.graph_module)[:1]:
            node.replace_all_uses_with(node.args[0])
            program.graph.erase_node(node)

    group = runner.each_program(calls.append), runner.each_program(drop_one)
    runner.run([group], [runner.Method(exported())])
    assert len(calls) == 3


def test_an_error_names_its_pass():
    def crashing(program):
        raise KeyError("slot")

    def refusing(program):
        raise EtBackendError("No. Do this.")

    with pytest.raises(EtBackendError, match=r"The pass crashing failed \(KeyError: 'slot'\)"):
        run(crashing)
    with pytest.raises(EtBackendError) as caught:
        run(refusing)
    assert str(caught.value) == "No. Do this. (In the pass refusing.)"


def without_a_val(program):
    (result,) = graphs.results(program.graph)
    del graphs.pass_through(result, aten.neg.default).meta["val"]


def replace_a_weight(program):
    program.state_dict["weight"] = nn.Parameter(torch.ones(4, 4))


@pytest.mark.parametrize(
    ("step", "breach"),
    [
        (runner.each_program(without_a_val, runner.Edits.TENSORS), "it changed a graph"),
        (runner.each_program(without_a_val), 'it added a node without a "val"'),
        (runner.each_program(replace_a_weight, runner.Edits.NOTHING), "changed the stored tensors"),
        (*runner.stage("EDGE", runner.each_program(repr)), "it was given an ATEN program"),
    ],
    ids=["graph", "val", "tensors", "dialect"],
)
def test_a_pass_is_held_to_its_contract(step, breach):
    with pytest.raises(AssertionError, match=f"The pass {step.name} broke its contract.*{breach}"):
        runner.run_on(torch.export.export(nn.Linear(4, 4), (X,)), [step])


def test_the_steps_of_fitting_to_a_target_are_dumped_too(tmp_path):
    with dump_passes(tmp_path):
        partitioner = etbackend.AutoTagPartitioner(npu(None))
        etbackend.lower(nn.Conv2d(4, 2, 1), (X.expand(1, 4, 2, 4).clone(),), partitioner)
    dumps = {file.stem[4:]: file.read_text() for file in sorted(tmp_path.glob("*fit_to_target_*"))}
    steps = ["simplify", "rewrite", "cancel", "wrap_layout", "cancel_layout"]
    assert list(dumps) == [f"fit_to_target_{step}" for step in steps]
    assert [text.count("aten.permute_copy") for text in dumps.values()] == [0, 0, 0, 6, 5]


def test_an_authors_error_names_their_pass_or_keeps_its_type():
    class Broken(ExportPass):
        def call(self, module):
            raise ValueError("oops")

    class Raising(SamplePartitioner):
        def supports(self, node):
            return 1 / 0

    with pytest.raises(EtBackendError, match=r"Broken failed \(ValueError: oops\)"):
        etbackend.lower(torch.nn.ReLU(), (X,), passes=[NegToMul(), Broken()])
    with pytest.raises(ZeroDivisionError, match="In the pass decompose_refused"):
        etbackend.lower(torch.nn.Linear(4, 4), (X,), Raising())


def test_the_graph_is_dumped_and_logged_after_each_pass(tmp_path, monkeypatch):
    records, logger = [], logging.getLogger("etbackend.passes")
    monkeypatch.setattr(logger, "handle", records.append)
    logger.setLevel(logging.DEBUG)
    try:
        with dump_passes(tmp_path / "new"):
            etbackend.lower({"../a": Model(lambda m, x: -x)}, (X,), passes=[NegToMul()])
    finally:
        logger.setLevel(logging.NOTSET)
    files = sorted((tmp_path / "new").iterdir())
    names, texts = [file.stem[4:] for file in files], [file.read_text() for file in files]
    turn = names.index("NegToMul")
    assert names[turn - 1] == "convert_to_edge" and "'../a'" in texts[turn]
    assert "aten.neg" in texts[turn - 1] and "aten.neg" not in texts[turn]
    assert [record.args for record in records] == list(zip(names, texts, strict=True))


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_ends_with_the_same_passes(route, tmp_path):
    with dump_passes(tmp_path):
        lower_by(route, torch.nn.ReLU(), (X,), SamplePartitioner())
    names = [file.stem[4:] for file in sorted(tmp_path.iterdir())]
    assert names.count("protect_cond_results") == 1 == names.count("fix_attribute_shapes")
    assert names[-1] == ("keep_old_values" if route == "lower" else "use_row_major")
