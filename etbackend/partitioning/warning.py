"""Warns when a plan suffers from what did or did not happen to its graph before."""

from collections import defaultdict
from collections.abc import Mapping

from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, meta
from etbackend.backend.base import rules
from etbackend.backend.operators import can_stay_whole, is_decomposed, overload
from etbackend.errors import warn
from etbackend.legalization.idiom_matching import decomposed_linears
from etbackend.partitioning.plan import Plan
from etbackend.partitioning.support import Policy
from etbackend.target import Target, integer_rules


def has_yet_to_rewrite(target: Target, program: ExportedProgram) -> bool:
    return target.rewriting.is_enabled and target.name not in meta.rewrites(program.graph_module)


def warn_if_unprepared(target: Target, plan: Plan) -> None:
    if text := _missing_step(target, plan):
        warn(f"{target.name} {text}")


def _missing_step(target: Target, plan: Plan) -> str | None:
    kinds = {refusal.kind for refusal in plan.refusals.values()}
    remedy = "Call etbackend.prepare(edge, partitioner) first, or use etbackend.lower()."
    if not _is_prepared(plan) and decomposed_linears(plan.program.graph_module, target):
        return (
            "takes linear layers in integers, but to_edge() has decomposed them, so the host "
            f"dequantizes their weights on every call. {remedy}"
        )
    misfits = {n: no for n, no in plan.refusals.items() if no.kind == meta.Kind.FORM}
    misfits = {node: refusal for node, refusal in misfits.items() if not meta.why_in_float(node)}
    if misfits and integer_rules(target) and not plan.partitions:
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
    could_gain = any(map(meta.is_rewritable, plan.refusals.values()))
    if could_gain and has_yet_to_rewrite(target, plan.program):
        return (
            "has legalize on, but plain to_backend() lets no partitioner change the graph, so "
            f"nothing was rewritten. {remedy}"
        )
    return None


def _is_prepared(plan: Plan) -> bool:
    """Only `lower` and `prepare` mark what a dequantize stays with."""
    return any(meta.FOLLOWS in node.meta for node in plan.refusals)


def warn_of_decomposed(policy: Policy, refusals: Mapping[fx.Node, meta.Refusal]) -> None:
    """An operator that was refused while it was whole is no surprise, and its parts say so."""
    named = policy.ops
    if named is None:
        named = rules(policy.backend).operators if policy.backend else frozenset()
    lost = defaultdict(set)
    for node, refusal in refusals.items():
        if refusal.kind == meta.Kind.UNDECLARED:
            suspects = named
        elif refusal.kind == meta.Kind.EXCLUDED and refusal.operator not in policy.exclude:
            suspects = policy.exclude
        else:
            continue
        seen_whole = {earlier.operator for earlier in meta.refusals(node)}
        for origin in suspects.intersection(graphs.origins(node)) - seen_whole:
            if is_decomposed(overload(origin)):
                lost[origin].add(refusal.operator)
    for origin, pieces in lost.items():
        remedy = "Name those operators instead"
        if can_stay_whole(overload(origin)) and origin not in policy.exclude:
            remedy += f", or pass EdgeCompileConfig(preserve_ops=[torch.ops.{origin}]) to to_edge"
        warn(
            f"{origin} was decomposed before the partitioner saw it, and its parts stay on the "
            f"host: {', '.join(sorted(pieces))}. {remedy}, or lower with etbackend.lower()."
        )
