"""A partitioner that is not ours gets rewrites by meeting the `Target` protocol."""

import torch
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data
from support import Foreign, Model, delegated_ops, delegates, host_ops

import etbackend
from etbackend._ir import graphs, meta
from etbackend.target import Outline, Target

TAKEN = {"aten.add.Tensor", "aten.mul.Tensor", "aten.sigmoid.default"}
FOR_PRODUCTS = {"aten.mm.default", "aten.permute_copy.default", "aten.view_copy.default"}


class AsTarget(Target):
    name = "Vendor"

    def judge(self, graph, views, preferred=None):
        names = {node: graphs.op_name(node) for node in graph.nodes if graphs.is_operator(node)}
        return {
            node: meta.Refusal(self.name, meta.Kind.UNDECLARED, "no", name, node.name)
            for node, name in names.items()
            if name not in TAKEN | FOR_PRODUCTS
        }

    def plan(self, program, is_final=False):
        refusals = self.refusals(program)
        taken = [node for node in graphs.operators(program.graph_module) if node not in refusals]
        return Outline([taken] if taken else [], refusals)


class Vendor(Partitioner):
    """It tags for itself, and has one partition at most."""

    def partition(self, program):
        for node in program.graph.nodes:
            if graphs.op_name(node) in TAKEN | FOR_PRODUCTS:
                node.meta["delegation_tag"] = "all"
        tag_constant_data(program)
        return PartitionResult(program, {"all": DelegationSpec(Foreign.__name__, [])})


class Legalized(Vendor):
    def as_target(self):
        return AsTarget()


def test_its_graph_is_rewritten_for_it():
    model, x = Model(lambda m, x: -(x + x).sigmoid().square()), torch.randn(8)
    assert len(host_ops(etbackend.lower(model, (x,), Vendor()))) == 2
    lowered = etbackend.lower(model, (x,), Legalized())
    (inside,) = delegated_ops(lowered)
    assert not host_ops(lowered) and set(inside) == TAKEN
    torch.testing.assert_close(lowered.exported_program().module()(x), model(x))
    assert {each.op for each in etbackend.explain(lowered).methods[0].rewrites} == {
        "aten.neg.default",
        "aten.square.default",
    }


def test_it_finds_a_weights_transpose_in_front_of_a_product():
    model, x = torch.nn.Conv2d(4, 6, 1).eval(), torch.randn(1, 4, 3, 3)
    lowered = etbackend.lower(model, (x,), Legalized())
    (delegate,) = delegates(lowered)
    (product,) = (n for n in delegate.original_module.graph.nodes if graphs.family(n) == "mm")
    transpose = product.args[1]
    assert (transpose.target, transpose.args[0].op) == (graphs.PERMUTE, "placeholder")
    torch.testing.assert_close(lowered.exported_program().module()(x), model(x))
