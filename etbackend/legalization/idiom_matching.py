"""Finds idioms in a graph."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import fx

from etbackend._ir import binding, graphs
from etbackend.rewrites.idioms import Idiom, Pattern

_PLACING = {"dtype", "layout", "device", "pin_memory", "memory_format"}


@dataclass(frozen=True)
class Match:
    idiom: Idiom
    arguments: dict[str, Any]
    nodes: list[fx.Node]


def matches(last: fx.Node, idioms: Iterable[Idiom]) -> Iterator[Match]:
    """Yield the idioms that end in the node `last`."""
    name = graphs.op_name(last).removeprefix("aten.")
    for idiom in idioms:
        for pattern in idiom.patterns:
            if pattern[0] == name and _match(last, pattern, match := Match(idiom, {}, [])):
                yield match


def _match(value: Any, pattern: Pattern, match: Match) -> bool:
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
