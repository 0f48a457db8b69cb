"""Joins a partitioner to legalization, on each of the routes."""

from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import fx
from torch.export import ExportedProgram

from etbackend._compat import exir
from etbackend._ir import graphs, meta, quantization
from etbackend.backend.base import Backend, rules
from etbackend.backend.graph import Node
from etbackend.backend.units import Assume
from etbackend.backend.views import Views
from etbackend.errors import warn
from etbackend.legalization.target import Partitions, Refusals, Target, is_open
from etbackend.partitioning.plan import Plan, make_plan
from etbackend.partitioning.support import Policy, SupportChecker, Verdicts
from etbackend.passes import stages
from etbackend.passes.convert_to_edge import is_converting
from etbackend.passes.runner import Method, run

if TYPE_CHECKING:
    from etbackend.partitioning.partitioner import AutoTagPartitioner


def target(policy: Policy, partitioner: "AutoTagPartitioner") -> Target:
    def check(graph: fx.Graph, views: Views, assume: Assume) -> Verdicts:
        checker = SupportChecker(replace(policy, assume=assume), partitioner.supports, views)
        return checker.check(graph)

    def plan(program: ExportedProgram) -> tuple[Partitions, Refusals]:
        made = make_plan(program, replace(policy, legalize=True, assume=Assume.EITHER), partitioner)
        # It goes by the cuts that the host's operators make, so pieces count as their whole.
        unsplit: dict[str, list[fx.Node]] = defaultdict(list)
        for partition in made.partitions:
            unsplit[partition.whole or partition.tag] += partition.nodes
        return list(unsplit.values()), made.refusals

    def units(program: ExportedProgram, assume: Assume) -> tuple[list[Node], Refusals]:
        made = make_plan(program, replace(policy, assume=assume), partitioner)
        return [unit for partition in made.partitions for unit in partition.units], made.refusals

    declared = rules(policy.backend or Backend())
    return Target(
        name=policy.name,
        is_on=policy.legalize,
        declares=policy.names,
        check=check,
        plan=plan,
        whole=frozenset(map(str, policy.preserved_ops)),
        rules=policy.rewrites,
        lossy=policy.lossy,
        keeps_transposes=policy.backend is None,
        units=units,
        takes_integers=declared.takes_integers,
        schemes=declared.schemes,
        has_floats=declared.has_floats or not policy.has_integers,
        layout=policy.layout,
        fused=frozenset(op for rule in declared.patterns for op in rule.steps[1]),
    )


def on_aten(program: ExportedProgram, partitioner: "AutoTagPartitioner") -> ExportedProgram:
    """Edit the graph for `to_edge_transform_and_lower`, whose only hook gets an ATen program.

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


def warn_if_unprepared(policy: Policy, target: Target, plan: Plan) -> None:
    if text := _missing_step(policy, target, plan):
        warn(f"{policy.name} {text}")


def _missing_step(policy: Policy, target: Target, plan: Plan) -> str | None:
    kinds = {refusal.kind for refusal in plan.refusals.values()}
    remedy = "Call etbackend.prepare(edge, partitioner) first, or use etbackend.lower()."
    products = map(quantization.is_decomposed_linear, graphs.operators(plan.program.graph_module))
    if target.wants_whole_linear and not _is_prepared(plan) and any(products):
        return (
            "takes linear layers in integers, but to_edge() has decomposed them, so the host "
            f"dequantizes their weights on every call. {remedy}"
        )
    misfits = {n: no for n, no in plan.refusals.items() if no.kind == meta.Kind.FORM}
    misfits = {node: refusal for node, refusal in misfits.items() if not meta.why_in_float(node)}
    if misfits and policy.has_integers and not plan.partitions:
        return (
            f"takes nothing of this model. It refuses the first of its operators since "
            f"{next(iter(misfits.values())).reason}. Lower what etbackend.quantize() returns for "
            "this backend, or give the command line --calibration."
        )
    if meta.Kind.UNPREPARED in kinds:
        return (
            "needs the graph edited for its layout or its integers, but plain to_backend() lets no "
            f"partitioner do that, so operators stay on the host. {remedy}"
        )
    if any(map(is_open, plan.refusals.values())) and is_to_come(policy, plan.program):
        return (
            "has legalize on, but plain to_backend() lets no partitioner change the graph, so "
            f"nothing was rewritten. {remedy}"
        )
    return None


def _is_prepared(plan: Plan) -> bool:
    """Only `lower` and `prepare` mark what a dequantize stays with."""
    return any(meta.FOLLOWS in node.meta for node in plan.refusals)
