"""Finds idioms in a graph."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import fx

from etbackend._ir import binding, graphs, quantization
from etbackend.forms.integers import IntegerForm
from etbackend.rewrites.idioms import Either, Idiom, Pattern, linear
from etbackend.target import Target

_PLACING = {"dtype", "layout", "device", "pin_memory", "memory_format"}
_LINEAR = "aten.linear.default"


@dataclass(frozen=True)
class Match:
    idiom: Idiom
    arguments: dict[str, Any]
    nodes: list[fx.Node]


def matches(last: fx.Node, idioms: Iterable[Idiom]) -> Iterator[Match]:
    """Yield the idioms that end in the node `last`."""
    for idiom in idioms:
        for pattern in idiom.patterns:
            if _match(last, pattern, match := Match(idiom, {}, [])):
                yield match


def _match(value: Any, pattern: Pattern, match: Match) -> bool:
    if isinstance(pattern, Either):
        for each in pattern.patterns:
            if _match(value, each, trial := Match(match.idiom, dict(match.arguments), [])):
                match.arguments.update(trial.arguments)
                match.nodes.extend(trial.nodes)
                return True
        return False
    if isinstance(pattern, str):
        return pattern == "_" or match.arguments.setdefault(pattern, value) == value
    if not isinstance(pattern, tuple):
        return not isinstance(value, fx.Node) and value == pattern
    if not isinstance(value, fx.Node) or graphs.op_name(value) != f"aten.{pattern[0]}":
        return False
    arguments = list(binding.arguments(value).items())
    defaults = binding.bind(value.target, (), {})
    others = arguments[len(pattern) - 1 :]
    if any(given != defaults[name] for name, given in others if name not in _PLACING):
        return False
    match.nodes.append(value)
    pairs = zip(arguments, pattern[1:], strict=False)
    return all(_match(given, inner, match) for (_, given), inner in pairs)


def decomposed_linears(module: fx.GraphModule, target: Target) -> list[Match]:
    """Return `quantize_`'s layers that are products now, if the target takes them only whole."""
    declared = [form.declared for form in target.forms if isinstance(form, IntegerForm)]
    if not declared or _LINEAR not in target.rewriting.whole:
        return []
    if not declared[0].takes_integers(_LINEAR) or declared[0].takes_integers("aten.mm.default"):
        return []
    found = (match for node in graphs.operators(module) for match in matches(node, [linear]))
    return [match for match in found if _is_such_a_layer(**match.arguments)]


def _is_such_a_layer(x: fx.Node, weight: fx.Node, bias: fx.Node | None = None) -> bool:
    return quantization.is_intx(weight) and (bias is None or bias.meta["val"].dim() == 1)
