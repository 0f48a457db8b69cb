"""What `in_float` and `prefer` name: submodules, patterns of names, classes and operators."""

import fnmatch
from collections.abc import Iterable, Sequence
from typing import Any

from torch import fx, nn

from etbackend._compat import OpOverload, OpOverloadPacket, exir
from etbackend._ir import graphs
from etbackend.errors import EtBackendError, nearest

Selector = Any
"""A submodule's dotted name, a pattern of those, a class of modules, or an operator or its name."""


def checked(option: str, selectors: Iterable[object]) -> tuple[Selector, ...]:
    for each in (selectors := tuple(selectors)):
        if not is_selector(each):
            raise EtBackendError(
                f"{option} takes the dotted names of submodules, patterns such as 'blocks.*.mlp', "
                f"classes of modules and operators, not a {type(each).__name__}. "
                "model.named_modules() lists the names."
            )
    return selectors


def is_selector(given: object) -> bool:
    is_a_class = isinstance(given, type) and issubclass(given, nn.Module)
    return is_a_class or isinstance(exir.unwrap(given), str | OpOverload | OpOverloadPacket)


def name_of(selector: Selector) -> str:
    return selector.__name__ if isinstance(selector, type) else str(exir.unwrap(selector))


def select(
    option: str, selectors: Sequence[Selector], nodes: Sequence[fx.Node]
) -> dict[fx.Node, Selector]:
    """Return for each node the closest of the selectors that take it in.

    That is an operator, or else the innermost submodule. For one submodule it is the name, or else
    the last that was given.
    """
    known = set().union(*map(modules_of, nodes)) - {""}
    ranked: dict[fx.Node, tuple[tuple[int, bool], Selector]] = {}
    for selector in selectors:
        is_exact = isinstance(selector, str) and (selector in known or not selector)
        depths = {node: _depth(selector, is_exact, node) for node in nodes}
        found = {node: depth for node, depth in depths.items() if depth is not None}
        if not found and not is_exact:
            name = name_of(selector)
            raise EtBackendError(
                f"{option} names {name!r}, and the model runs no operator in a submodule of that "
                f"name or class, nor an operator of that name.{nearest(name, known)} "
                "model.named_modules() lists them."
            )
        for node, depth in found.items():
            if node not in ranked or (depth, is_exact) >= ranked[node][0]:
                ranked[node] = (depth, is_exact), selector
    return {node: selector for node, (_, selector) in ranked.items()}


def modules_of(node: fx.Node) -> set[str]:
    """Return the submodules that a node is in, at every depth."""
    paths = [path.split(".") for path, _ in _stack(node)]
    return {".".join(path[:depth]) for path in paths for depth in range(1, len(path) + 1)}


def _depth(selector: Selector, is_exact: bool, node: fx.Node) -> int | None:
    """Return the length of the longest name of a submodule by which a selector takes a node."""
    if is_exact:
        return len(selector) if not selector or selector in modules_of(node) else None
    if isinstance(selector, type):
        names = {f"{each.__module__}.{each.__qualname__}" for each in _with_subclasses(selector)}
        return max((len(path) for path, kind in _stack(node) if kind in names), default=None)
    name = name_of(selector).replace("::", ".")
    for op in (graphs.op_name(node), *graphs.origins(node)):
        if (
            op.count(".") == 2
            and f".{name}." in f".{op}."
            and name not in ("aten", op.split(".")[2])
        ):
            return 1 << 16
    paths = [path for path in modules_of(node) if path and fnmatch.fnmatchcase(path, name)]
    paths += [path for path, kind in _stack(node) if str(kind).rpartition(".")[2] == name]
    return max(map(len, paths), default=None)


def _stack(node: fx.Node) -> Iterable[tuple[str, str]]:
    return (node.meta.get("nn_module_stack") or {}).values()


def _with_subclasses(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [kind, *(each for child in children for each in _with_subclasses(child))]
