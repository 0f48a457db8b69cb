"""The ways from a model to a `.pte` that the lowering benchmarks compare."""

import operator
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from etbackend.partitioners import SamplePartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data
from torch.export import ExportedProgram
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

import etbackend

CUTS = ("aten._softmax.default", "aten.rsqrt.default")


class Inline(BackendDetails):
    """The least that a backend can do: its blob is its weights."""

    @staticmethod
    def preprocess(program: ExportedProgram, specs: object) -> PreprocessResult:
        tensors = {**program.state_dict, **program.constants}.values()
        return PreprocessResult(b"".join(t.detach().numpy().tobytes() for t in tensors))


class Recipe(Partitioner):
    """A partitioner as ExecuTorch's documentation builds one."""

    def __init__(self, cuts: tuple[str, ...]) -> None:
        super().__init__()
        self.cuts = cuts

    def takes(self, modules: object, node: torch.fx.Node) -> bool:
        if node.target is operator.getitem:
            node = node.all_input_nodes[0]
        return node.op == "call_function" and getattr(node.target, "__name__", "") not in self.cuts

    def partition(self, program: ExportedProgram) -> PartitionResult:
        support = create_op_support(self.takes)
        proposer = CapabilityBasedPartitioner(program.graph_module, support, True)
        tags = {}
        for partition in proposer.propose_partitions():
            tags[tag := f"tag{partition.id}"] = DelegationSpec(Inline.__name__, [])
            for node in partition.nodes:
                node.meta["delegation_tag"] = tag
        tag_constant_data(program)
        return PartitionResult(program, tags)


class Run:
    """One lowering, with the CPU seconds that each of its stages took."""

    def __init__(
        self,
        route: str,
        model: torch.nn.Module,
        args: tuple[Any, ...],
        path: Path,
        kwargs: Mapping[str, Any] | None = None,
        cuts: tuple[str, ...] = CUTS,
    ) -> None:
        self.seconds: dict[str, float] = {}
        if route == "lower":
            partitioner = SamplePartitioner(cuts)
            lowered = self.time("lower", etbackend.lower, model, args, partitioner, kwargs=kwargs)
        else:
            program = self.time("export", torch.export.export, model, args, dict(kwargs or {}))
            if route == "xnnpack":
                chain = [XnnpackPartitioner()]
                lowered = self.time(
                    "lowering", to_edge_transform_and_lower, program, partitioner=chain
                )
            else:
                edge = self.time("to_edge", to_edge, program)
                self.nodes = len(edge.exported_program().graph.nodes)
                ours = etbackend.AutoTagPartitioner(Inline, exclude=cuts)
                partitioner = Recipe(cuts) if route == "recipe" else ours
                lowered = self.time("to_backend", edge.to_backend, partitioner)
        calls = lowered.exported_program().graph.nodes
        self.delegates = sum("call_delegate" in str(node.target) for node in calls)
        if route == "lower":
            self.time("save", etbackend.save, lowered, path)
        else:
            self.time("save", self.time("to_executorch", lowered.to_executorch).save, str(path))

    def time(self, name: str, stage: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = time.process_time()
        result = stage(*args, **kwargs)
        self.seconds[name] = time.process_time() - start
        return result

    @property
    def total(self) -> float:
        return sum(self.seconds.values())
