"""Computes tensors ahead of time, from stored ones. Its callers decide when that pays."""

import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.fx.node import map_aggregate

from etbackend import _compat
from etbackend._compat import OpOverload, exir
from etbackend._ir import graphs, meta, programs, quantization, tensors, traits


@dataclass(frozen=True, eq=False, repr=False)
class Constant:
    """A value that is known before any call. It is computed only if a graph comes to hold it."""

    recipe: str
    """Equal for constants that are computed alike, in any method."""
    function: Callable[..., Any]
    arguments: tuple[Any, Any] = ((), {})
    """By position and by name, with constants for tensors."""
    sources: Mapping[Hashable, programs.Stored] = field(default_factory=dict)
    """The stored tensors that it is made from, by their identity."""
    node: fx.Node | None = None
    """Where a graph holds it already."""

    @classmethod
    def stored(cls, entry: programs.Stored) -> "Constant":
        key = tensors.identity(entry.tensor)
        return cls(repr(key), entry.tensor.detach, sources={key: entry}, node=entry.node)

    @classmethod
    def literal(cls, tensor: Tensor) -> "Constant":
        key = tensors.digest(tensor.contiguous()), tensor.dtype, tensor.shape
        return cls(repr(key), tensor.clone)

    @classmethod
    def call(cls, target: Any, *args: Any, **kwargs: Any) -> "Constant":
        op = exir.unwrap(target)
        recipe = hashlib.sha256(repr((str(op), args, kwargs)).encode()).hexdigest()
        sources = {k: v for each in _among((args, kwargs)) for k, v in each.sources.items()}
        is_view = op is torch.ops.aten.view_copy.default  # It need not copy a weight.
        return cls(recipe, torch.reshape if is_view else op, (args, kwargs), sources)

    def name(self, suffix: str) -> str:
        """Return a name after its largest source."""
        largest = max(self.sources.values(), key=lambda entry: entry.tensor.nbytes, default=None)
        return largest.name.removesuffix(suffix) + suffix if largest else "constant"

    def evaluate(self, known: dict[str, Any]) -> Any:
        """Return its value. `known` has values by recipe, and gains those on the way."""
        waiting = [self]  # A chain of constants can be too long for recursion.
        while waiting:
            last = waiting[-1]
            if last.recipe in known:
                waiting.pop()
            elif missing := [each for each in _among(last.arguments) if each.recipe not in known]:
                waiting += missing
            else:
                args, kwargs = map_aggregate(
                    last.arguments, lambda x: known[x.recipe] if isinstance(x, Constant) else x
                )
                with torch.no_grad():
                    known[last.recipe] = last.function(*args, **kwargs)
        return known[self.recipe]

    def __repr__(self) -> str:
        return f"<{self.recipe}>"


def _among(arguments: Any) -> list[Constant]:
    leaves: list[Any] = []
    map_aggregate(arguments, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Constant)]


def stored_in(program: ExportedProgram) -> dict[fx.Node, Constant]:
    return {n: Constant.stored(e) for n, e in programs.stored(program).items() if not e.is_state}


def is_deterministic(op: OpOverload) -> bool:
    """Whether it gives the same on every call. Of another namespace's, that is not known."""
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return op.namespace in ("aten", "dim_order_ops") and not is_random


def of_node(
    node: fx.Node, known: Mapping[fx.Node, Constant], any_layout: bool = False
) -> Constant | None:
    """Return what a node computes from `known` ones, if a stored tensor could take its place.

    Args:
        any_layout: Whether it may be a step on the way to one, and so need not be contiguous.
    """
    family = graphs.family(node)
    is_known = all(arg in known for arg in node.all_input_nodes)
    is_filled = family == "full_like" and len(node.all_input_nodes) == 1  # It reads only a shape.
    if node.op != "call_function" or not (is_known or is_filled) or not _can_be_stored(node):
        return None
    if not (any_layout or is_contiguous(node)):
        return None
    if "as_strided" in family and not is_contiguous(node.all_input_nodes[0]):
        return None
    val = node.meta["val"]
    if "empty" in family:  # So that the file's bytes do not vary.
        return Constant.call(torch.zeros, list(val.shape), dtype=val.dtype)
    if not is_known:
        return Constant.call(torch.full, list(val.shape), node.args[1], dtype=val.dtype)
    args, kwargs = given_as_constants((node.args, node.kwargs), known)
    return Constant.call(node.target, *args, **kwargs)


def given_as_constants(arguments: Any, known: Mapping[fx.Node, Any]) -> Any:
    return map_aggregate(arguments, lambda x: known[x] if isinstance(x, fx.Node) else x)


def _can_be_stored(node: fx.Node) -> bool:
    if graphs.is_getitem(node):
        return True
    if not graphs.is_operator(node) or traits.obstacle(node):
        return False
    if not is_deterministic(exir.unwrap(node.target)):
        return quantization.is_quantize(node)  # A dequantize would undo the quantization.
    return all(isinstance(x.numel(), int) for x in graphs.result_vals(node))


def is_contiguous(node: fx.Node) -> bool:
    """Stored tensors are, so a change of memory format has to stay in the graph."""
    return quantization.is_quantize(node) or all(
        x.is_contiguous() for x in graphs.result_vals(node)
    )


class Store:
    """Adds constants to the methods of one file. Each is computed once, and has its own name."""

    def __init__(self, methods: Iterable[ExportedProgram]) -> None:
        self._names = {entry.name for entry in programs.with_delegated(*methods)}
        self._made: dict[str, tuple[str, Tensor]] = {}
        self._held: dict[tuple[fx.Graph, str], fx.Node] = {}

    def hold(
        self, constant: Constant, before: fx.Node, name: str, known: dict[str, Any] | None = None
    ) -> fx.Node:
        """Return a node that has the constant ahead of `before`.

        Args:
            known: Given to several calls, it keeps them from computing anything twice.
        """
        if constant.recipe not in self._made:
            tensor = constant.evaluate({} if known is None else known).contiguous()
            self._made[constant.recipe] = self._unique(name), tensor
        held = self._held.get(key := (before.graph, constant.recipe))
        if held is None or _compat.is_erased(held):
            held = self._held[key] = graphs.add_attribute(before, *self._made[constant.recipe])
            origins = (entry.origins for entry in constant.sources.values())
            held.meta[meta.ORIGINS] = frozenset().union(*origins)
        elif before < held:
            before.prepend(held)
        return held

    def _unique(self, name: str) -> str:
        numbered = (f"{name}_{number}" for number in itertools.count(1))
        name = next(each for each in itertools.chain([name], numbered) if each not in self._names)
        self._names.add(name)
        return name
