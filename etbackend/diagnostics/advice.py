"""Which operators a backend should add next, from grouping the graph again as if it had them."""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from etbackend._ir import meta
from etbackend.diagnostics.flow import Flow, Step
from etbackend.diagnostics.placements import Advice
from etbackend.diagnostics.reasons import Why
from etbackend.target import Target

_MOST_GAPS = 5  # Kinds of gap between delegates to look into. Each takes a few groupings.


def advise(
    flows: Sequence[Flow], backends: Sequence[str], urgent: Collection[str], target: Target | None
) -> tuple[Advice, ...]:
    """Return the `urgent` operators, without which it will not load, and then the gains."""
    steps = [step for flow in flows for step in flow.steps]
    sizes = Counter(backends[step.delegate] for step in steps if step.delegate is not None)
    main = max(sizes, key=sizes.__getitem__, default=None)
    taken = {s for s in steps if s.delegate is not None and backends[s.delegate] == main}
    willing, wanted = set(), defaultdict[str, dict[Step, object]](dict)
    for step in steps:
        if step.why and meta.Kind.NEIGHBOURS in step.why.kinds:
            willing.add(step)
        elif not step.why or meta.Kind.HOST_ONLY in step.why.kinds or step.is_conversion:
            continue
        elif step.why.operator in urgent or _is_lacking(step.why, target):
            wanted[step.why.operator][step] = step.why.call

    @functools.cache
    def cost(ops: frozenset[str]) -> tuple[int, ...]:
        extra = taken.union(*(wanted[op] for op in ops))
        return tuple(map(sum, zip(*(flow.cost(extra, willing) for flow in flows), strict=True)))

    def gain(ops: frozenset[str]) -> Advice:
        saved = (now - then for now, then in zip(cost(frozenset()), cost(ops), strict=True))
        calls = {call for op in ops for call in wanted[op].values()}
        return Advice(" + ".join(sorted(ops)), len(calls), *saved)

    choices = [frozenset([op]) for op in wanted]
    gaps = Counter(_operators(gap, wanted) for flow in flows for gap in flow.gaps(taken | willing))
    for ops, _ in gaps.most_common(_MOST_GAPS):
        for op in sorted(ops):  # Keep only those without which there would be more delegates.
            ops = ops - {op} if cost(ops - {op})[0] <= cost(ops)[0] else ops
        if len(ops) > 1 and cost(ops)[0] < cost(frozenset())[0]:
            choices.append(ops)
    advice = [gain(ops) for ops in dict.fromkeys(choices)]
    # With nothing delegated yet, the first delegate is no loss.
    gains = [a for a in advice if min(a.delegates_saved, a.bytes_saved) >= 0 or a.op in urgent]
    gains += [a for a in advice if not taken and a.delegates_saved == -1 and a not in gains]
    gains.sort(key=lambda a: -a.nodes)
    if taken:
        gains.sort(key=lambda a: (-a.delegates_saved / len(a.ops), -a.bytes_saved / len(a.ops)))
    return tuple(sorted(gains, key=lambda a: a.op not in urgent))


def _is_lacking(why: Why, target: Target | None) -> bool:
    """To declare an operator cannot help if it is declared already, or must stay in float."""
    if meta.Kind.EXCLUDED in why.kinds:
        return True
    return meta.Kind.FORM not in why.kinds and not (target and target.declares(why.operator))


def _operators(steps: Sequence[Step], wanted: Collection[str]) -> frozenset[str]:
    return frozenset(step.why.operator for step in steps if step.why) & frozenset(wanted)
