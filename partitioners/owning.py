"""etbackend's ownership rules and validation, around somebody else's partitioner."""

from typing import Any

from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram

from etbackend import EtBackendError, _graphs
from etbackend.backend.operators import can_stay_whole
from etbackend.partitioning import finishing, ownership


class OwningPartitioner(Partitioner):
    """Lets `inner` choose the operators, and then decides who owns each tensor.

    Args:
        keep_shared_on_host: As for `AutoTagPartitioner`.
    """

    def __init__(self, inner: Partitioner, *, keep_shared_on_host: bool = False) -> None:
        if not isinstance(inner, Partitioner):
            raise EtBackendError(
                f"{inner!r} is not a partitioner. Pass an instance, such as XnnpackPartitioner()."
            )
        super().__init__(getattr(inner, "spec", {}))
        self.inner = inner
        self.keep_shared_on_host = keep_shared_on_host

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        program = finishing.before_decomposition(exported_program)
        return self.inner.transform_for_pre_decomposition(program)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        return self.inner.ops_to_not_decompose(ep)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        name = type(self.inner).__name__
        result = self.inner(finishing.prepare(exported_program))
        program = result.tagged_exported_program
        tags, claimed = {}, set()
        for node in _graphs.host_nodes(program.graph_module):
            tag = node.meta.get(_graphs.TAG, "")
            if tag not in result.partition_tags:
                if _graphs.is_operator(node) and _graphs.REFUSALS not in node.meta:
                    finishing.refuse(node, name, f"{name} did not take it")
            elif node.op == "call_function":
                tags[node] = tag
            else:
                claimed.add(node)  # Only where it tags state do we know that its backend keeps it.
        owners = ownership.plan(
            program, tags, keep_shared_on_host=self.keep_shared_on_host, may_own=claimed
        )
        ownership.write(program, owners, name)
        whole = list(filter(can_stay_whole, self.inner.ops_to_not_decompose(program)[0]))
        return finishing.seal(result, name, None, whole)
