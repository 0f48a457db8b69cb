"""Warns of the operators that an author named, and that reached the partitioner in pieces."""

from collections import defaultdict
from collections.abc import Mapping

from torch import fx

from etbackend._ir import graphs, meta
from etbackend.backend.base import rules
from etbackend.backend.operators import can_stay_whole, is_decomposed, overload
from etbackend.errors import warn
from etbackend.partitioning.support import Policy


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
