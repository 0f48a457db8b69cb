"""Joins a partitioner to legalization, on each of the routes."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import fx
from torch.export import ExportedProgram

from etbackend._compat import exir
from etbackend._ir import graphs, meta
from etbackend.backend.views import Views
from etbackend.errors import EtBackendWarning
from etbackend.legalization.target import Partitions, Target, is_open
from etbackend.partitioning.plan import Plan, make_plan
from etbackend.partitioning.support import Policy, SupportChecker, Verdicts
from etbackend.passes import stages
from etbackend.passes.convert_to_edge import is_converting
from etbackend.passes.runner import Method, run

if TYPE_CHECKING:
    from etbackend.partitioning.partitioner import AutoTagPartitioner


def target(policy: Policy, partitioner: "AutoTagPartitioner") -> Target:
    def check(graph: fx.Graph, views: Views) -> Verdicts:
        return SupportChecker(policy, partitioner.supports, views).check(graph)

    def plan(program: ExportedProgram) -> tuple[Partitions, Mapping[fx.Node, meta.Refusal]]:
        made = make_plan(program, replace(policy, legalize=True), partitioner)
        return [partition.nodes for partition in made.partitions], made.refusals

    whole, is_foreign = frozenset(map(str, policy.preserved_ops)), policy.backend is None
    return Target(
        policy.name, policy.legalize, policy.names, check, plan, whole, policy.rewrites, is_foreign
    )


def on_aten(program: ExportedProgram, partitioner: "AutoTagPartitioner") -> ExportedProgram:
    """Legalize for `to_edge_transform_and_lower`, whose only hook gets an ATen program.

    The program goes to the edge dialect and back. `lower` has a later pass for it instead.
    """
    if is_converting():
        return program
    method = Method(program, partitioners=[partitioner])
    run(stages.THERE_AND_BACK, [method])
    exir.to_aten(method.program, like=program)
    return method.program


def is_to_come(policy: Policy, program: ExportedProgram) -> bool:
    """Whether the partitioner legalizes, and has yet to do so for this program."""
    operators = graphs.operators(program.graph_module) if policy.legalize else []
    return policy.legalize and policy.name not in meta.rewrites(operators)


def warn_if_unprepared(policy: Policy, plan: Plan) -> None:
    if any(map(is_open, plan.refusals.values())) and is_to_come(policy, plan.program):
        warnings.warn(
            f"{policy.name} has legalize on, but plain to_backend() lets no partitioner change the "
            "graph, so nothing was rewritten. Call etbackend.prepare(edge, partitioner) first, or "
            "use etbackend.lower().",
            EtBackendWarning,
            stacklevel=2,
        )
