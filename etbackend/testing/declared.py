"""A backend's declarations under names such as `linear+relu/INT8`, and which a program reaches."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import fx
from torch.export import ExportedProgram

from etbackend import _compat
from etbackend._ir import graphs, meta
from etbackend.backend import schemes
from etbackend.backend.operators import can_stay_whole, is_decomposed, overload, spellings
from etbackend.backend.rules import Rules
from etbackend.backend.schemes import RESCALE, TABLE, Integers, Scheme
from etbackend.testing import ownership

_NAMED = {each: name for name, each in vars(schemes).items() if isinstance(each, Scheme)}


class Declared(NamedTuple):
    """One operator, or one chain that a pattern allows, in one scheme or in float."""

    ops: tuple[str, ...]
    scheme: Scheme | None

    def __str__(self) -> str:
        ops = (
            {RESCALE: "RESCALE", TABLE: "TABLE"}.get(op, short(op)) if self.scheme else short(op)
            for op in self.ops
        )
        return f"{'+'.join(ops)}/{scheme_name(self.scheme) if self.scheme else 'float'}"


def short(op: str) -> str:
    return op.removeprefix("aten.").removesuffix(".default")


def scheme_name(scheme: Scheme) -> str:
    """Return such a name as `INT8-shared` or `INT8-from-INT16`, or `a12w6sc` for an own scheme."""
    bare = Scheme(scheme.activations, scheme.weights, scheme.dynamic, as_given=scheme.as_given)
    own = "dynamic_" * bare.dynamic + _letters("a", bare.activations) + _letters("w", bare.weights)
    words = [_NAMED.get(bare) or own + "_as_given" * bare.as_given]
    if scheme.shares_scale:
        words.append("shared")
    if scheme.fixed_output:
        words.append("fixed")
    if scheme.operand:
        named = (name for each, name in _NAMED.items() if each.activations == scheme.operand)
        words += ["from", next(named, _letters("a", scheme.operand))]
    return "-".join(words)


def _letters(role: str, integers: Integers | None) -> str:
    if integers is None:
        return ""
    flags = {"u": not integers.signed, "s": integers.symmetric, "n": integers.narrow}
    flags |= {"c": integers.per == "channel", "t": integers.per == "token"}
    flags[f"b{integers.block_size}"] = bool(integers.block_size)
    return f"{role}{integers.bits}{''.join(filter(flags.get, flags))}"


def every(rules: Rules | None) -> list[Declared]:
    """Return all that a backend declares, and that a graph can have."""
    if rules is None:
        return []
    singles = (
        Declared((op,), rule.scheme)
        for op in _occurring(rules.singles)
        for rule in rules.singles[op]
    )
    patterns = (
        Declared(ops, rule.scheme)
        for rule in rules.patterns
        for ops in itertools.product(*map(_occurring, rule.steps))
    )
    return list(dict.fromkeys([*singles, *patterns]))


def _occurring(names: Iterable[str]) -> list[str]:
    """A name such as "view" also stands for overloads that `to_edge` renames or takes apart."""

    def occurs(name: str) -> bool:
        op = overload(name)
        is_kept = spellings(op)[-1] == name and (can_stay_whole(op) or not is_decomposed(op))
        return is_kept and _compat.runs_on_cpu(op)

    return sorted(filter(occurs, names))


def units(lowered: ExportedProgram) -> Iterator[tuple[Declared, list[fx.Node]]]:
    """Yield each chain of operators that a program delegates, with the declaration that took it."""
    for delegate in ownership.delegates(lowered):
        chains = defaultdict(list)
        for node in graphs.operators(delegate.graph_module):
            if meta.UNIT in node.meta and not node.meta.get(meta.ABSORBED):
                chains[node.meta[meta.UNIT]].append(node)
        for unit, nodes in chains.items():
            yield Declared(tuple(map(graphs.op_name, nodes)), unit.scheme), nodes


def reached(lowered: ExportedProgram) -> tuple[str, ...]:
    """Return the names of the declarations that took something in a program."""
    return tuple(sorted({str(each) for each, _ in units(lowered)}))
