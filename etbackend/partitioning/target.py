"""An `AutoTagPartitioner` as a target."""

from collections import defaultdict
from dataclasses import replace
from typing import Any, Self

from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import meta
from etbackend.backend.views import Views
from etbackend.forms.form import Form
from etbackend.forms.units import Units
from etbackend.partitioning.plan import Options, make_plan
from etbackend.partitioning.support import Policy, SupportChecker, Verdicts
from etbackend.target import KeptTarget, Outline


class PolicyTarget(KeptTarget):
    def __init__(self, policy: Policy, options: Options) -> None:
        self._policy, self._options = policy, options
        self.name, self.rewriting, self.forms = policy.name, policy.rewriting, policy.forms

    def judge(self, graph: fx.Graph, views: Views, preferred: Form | None = None) -> Verdicts:
        units = Units(views, self.forms, is_final=False, first=preferred)
        return SupportChecker(self._policy, self._options.supports, units).check(graph)

    def plan(self, program: ExportedProgram, is_final: bool = False) -> Outline:
        plan = make_plan(program, self._policy, self._options, is_final)
        unsplit: dict[str, list[fx.Node]] = defaultdict(list)
        for partition in plan.partitions:
            unsplit[partition.whole or partition.tag] += partition.nodes
        units = [unit for partition in plan.partitions for unit in partition.units]
        return Outline(list(unsplit.values()), plan.refusals, units)

    def declares(self, op: str) -> bool:
        return self._policy.names(op)

    def with_rewriting(self) -> Self:
        rewriting = replace(self.rewriting, is_enabled=True)
        return type(self)(replace(self._policy, rewriting=rewriting), self._options)

    def has_made(self, delegate: Any) -> bool:
        nodes = delegate.original_module.graph.nodes
        return any(
            node.meta.get(meta.UNIT, meta.Unit("")).partitioner == self.name for node in nodes
        )
