"""Partitioners as vendors write them, which know nothing of etbackend."""

import operator
import threading

import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data
from support import Foreign
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from etbackend._ir import graphs
from etbackend._ir.reference import Reference


class Vendor(Partitioner):
    takes = frozenset({"add", "mul", "sigmoid", "relu", "view_copy", "permute_copy", "addmm"})
    backend_id, least = Foreign.__name__, 1

    def supports(self, node):
        return graphs.family(node) in self.takes and not graphs.op_name(node).endswith("Scalar")

    def partition(self, program):
        def is_supported(modules, node):
            return self.supports(node.args[0] if node.target is operator.getitem else node)

        support = create_op_support(is_supported)
        found = CapabilityBasedPartitioner(program.graph_module, support, True).propose_partitions()
        tags = {}
        for partition in (each for each in found if len(each.nodes) >= self.least):
            tags[tag := self.new_tag(partition)] = DelegationSpec(self.backend_id, [])
            for node in partition.nodes:
                node.meta["delegation_tag"] = tag
        tag_constant_data(program)
        return PartitionResult(program, tags)

    def new_tag(self, partition):
        return f"tag{partition.id}"


class Choosy(Vendor):
    """It finds a small partition not worth its while."""

    least = 4


class Brittle(Vendor):
    """Its check raises at an operator that it has never met."""

    def supports(self, node):
        if graphs.family(node) in ("sub", "pow") and "operand" in str(node.args):
            raise KeyError(node.target)
        return super().supports(node)


class Stateful(Vendor):
    """It keeps its tags, remembers the first graph that it sees, and cannot be deep-copied."""

    def __init__(self):
        super().__init__()
        self.seen, self.lock = {"tags": [], "graphs": []}, threading.Lock()

    def supports(self, node):
        self.seen["graphs"] = self.seen["graphs"] or [node.graph]
        return node.graph in self.seen["graphs"] and super().supports(node)

    def new_tag(self, partition):
        self.seen["tags"].append(f"tag{len(self.seen['tags'])}")
        return self.seen["tags"][-1]


class Overpromising(BackendDetails):
    """It has no `sub`, whatever its partitioner says."""

    @staticmethod
    def preprocess(program, specs):
        if any(graphs.family(node) == "sub" for node in program.graph.nodes):
            raise NotImplementedError("sub")
        return PreprocessResult(b"compiled")


class KeepsLinear(Vendor):
    """Like Arm's, its test knows an operator only in ATen's dialect."""

    takes = Vendor.takes | {"linear"}

    def ops_to_not_decompose(self, ep):
        linear = torch.ops.aten.linear.default
        return [linear], lambda node: node.target is linear


def assert_computes_like(model, lowered, *calls):
    """These backends have no runtime, so this checks the graphs that they were given."""
    reference = Reference(lowered.exported_program())
    for call in calls:
        with torch.no_grad():
            torch.testing.assert_close(reference(call)[0], model(*call), equal_nan=True)
