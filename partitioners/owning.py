"""etbackend's ownership rules and validation, around somebody else's partitioner."""

import copy
from typing import Any

from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram

from etbackend import AutoTagPartitioner, EtBackendError, partitioning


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
        program = partitioning.before_decomposition(exported_program)
        return self.inner.transform_for_pre_decomposition(program)

    def as_target(self) -> Any:
        """Return what etbackend asks when it edits a graph for `inner`, if it can."""
        return self.inner.as_target() if hasattr(self.inner, "as_target") else None

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        return self.inner.ops_to_not_decompose(ep)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        inner, keep_shared = self.inner, self.keep_shared_on_host
        if isinstance(inner, AutoTagPartitioner):  # Its checks must see the owners that hold.
            inner = copy.copy(inner)
            inner.keep_shared_on_host = keep_shared
            return inner(exported_program)
        with partitioning.logged_reasons() as reasons:
            tagged = inner(partitioning.before_planning(exported_program))
        plan = partitioning.plan_from_tags(
            tagged, type(inner).__name__, keep_shared_on_host=keep_shared, reasons=reasons
        )
        return partitioning.write_plan(plan, self)
