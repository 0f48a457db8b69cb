"""Stores a weight in another order. The scales of an integer one move along."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, programs, quantization, tensors
from etbackend._ir.programs import Stored
from etbackend.backend import wiring
from etbackend.backend.views import Views
from etbackend.legalization import conversions, editing
from etbackend.legalization.constants import Constant, Constants
from etbackend.legalization.target import Target

_RESHAPES = ("view_copy", "squeeze_copy", "unsqueeze_copy")


class Weights:
    """The constants of one program: stored tensors, and the dequantizes of those."""

    def __init__(self, program: ExportedProgram, constants: Constants, suffix: str) -> None:
        self._stored = {n: e for n, e in programs.stored(program).items() if not e.is_state}
        self._constants, self._suffix = constants, suffix
        self._held: dict[object, fx.Node] = {}

    def holds(self, node: fx.Node) -> bool:
        read = node.all_input_nodes if quantization.is_dequantize(node) else [node]
        return all(each in self._stored for each in read)

    def permuted(self, node: fx.Node, order: Sequence[int], before: fx.Node) -> fx.Node | None:
        def permute(tensor: Tensor) -> Tensor:
            return tensor.permute(*order)

        if not quantization.is_dequantize(node):
            return self._changed(node, ("permute", *order), permute, before)
        given, changes = quantization.arguments(node), dict[str, Any]()
        if "axis" in given:
            changes["axis"] = list(order).index(given["axis"] % len(order))
        elif block := given.get("block_size"):
            changes["block_size"] = [block[dim] for dim in order]
            counts = [
                size // part for size, part in zip(node.meta["val"].shape, block, strict=True)
            ]
            for name in ("scale", "zero_point"):
                if given[name] is not None:
                    key = ("blocks", *counts, *order)
                    changes[name] = self._changed(
                        given[name], key, lambda each: permute(each.reshape(counts)), before
                    )
        elif not quantization.is_per_tensor(node):
            return None
        return self._dequantized(node, ("permute", *order), permute, changes, before)

    def reshaped(self, node: fx.Node, shape: Sequence[int], before: fx.Node) -> fx.Node | None:
        """Return None if an integer weight's channels would be merged or split."""

        def reshape(tensor: Tensor) -> Tensor:
            return tensor.reshape(shape)

        if not quantization.is_dequantize(node):
            return self._changed(node, ("view", *shape), reshape, before)
        given, changes = quantization.arguments(node), {}
        if "axis" in given:
            old = node.meta["val"].shape
            place = math.prod(old[: given["axis"]]), old[given["axis"]]
            places = [(math.prod(shape[:dim]), size) for dim, size in enumerate(shape)]
            if place not in places:
                return None
            changes["axis"] = places.index(place)
        elif not quantization.is_per_tensor(node):
            return None
        return self._dequantized(node, ("view", *shape), reshape, changes, before)

    def with_columns(
        self, node: fx.Node, axis: int, index: Tensor, before: fx.Node
    ) -> fx.Node | None:
        """Return a matrix whose elements along `axis` are in the order of `index`."""
        key = ("columns", axis, tensors.digest(index))

        def select(tensor: Tensor) -> Tensor:
            return tensor.index_select(axis, index)

        if not quantization.is_dequantize(node):
            return self._changed(node, key, select, before)
        given = quantization.arguments(node)
        if quantization.is_per_tensor(node) or given.get("axis", axis) % 2 != axis:
            return self._dequantized(node, key, select, {}, before)
        return None

    def _dequantized(
        self, node: fx.Node, key: Any, change: Any, arguments: dict[str, Any], before: fx.Node
    ) -> fx.Node:
        integers = self._changed(node.all_input_nodes[0], key, change, before)
        with before.graph.inserting_before(before):
            copy = before.graph.node_copy(node)
        for name, value in {"input": integers, **arguments}.items():
            graphs.set_argument(copy, name, value)
        graphs.retrace(copy)
        return copy

    def _changed(
        self, node: fx.Node, key: Any, change: Callable[[Tensor], Tensor], before: fx.Node
    ) -> fx.Node:
        entry = self._stored[node]
        recipe = key, tensors.identity(entry.tensor)
        held = self._held.get((before.graph, recipe))
        if held is None or before < held:
            name = entry.name.removesuffix(self._suffix) + self._suffix
            constant = Constant(recipe, lambda: change(entry.tensor.detach()), name)
            name, tensor = self._constants.make(constant)
            held = self._held[before.graph, recipe] = graphs.add_attribute(before, name, tensor)
            self._stored[held] = Stored(held, name, tensor)
        return held


def fold_movement(program: ExportedProgram, constants: Constants, target: Target) -> None:
    """Fold the transposes and views between a dequantized weight and an integer operator."""
    weights, views = Weights(program, constants, "_folded"), Views(programs.stored(program))
    wanted: set[fx.Node] = set()
    for node in reversed(graphs.operators(program.graph_module)):
        if graphs.family(node) in ("permute_copy", *_RESHAPES):
            readers = [u for u in node.users if u in wanted or _computes(u, target)]
            if readers and not wiring.owner(node, views, target.layout):
                wanted.add(node)
    for node in graphs.operators(program.graph_module):
        source = node.all_input_nodes[0] if node in wanted else node
        if node in wanted and quantization.is_dequantize(source) and weights.holds(source):
            shape = node.meta["val"].shape
            if graphs.family(node) in _RESHAPES:
                moved = weights.reshaped(source, list(shape), node)
            else:
                moved = weights.permuted(source, conversions.order_of(node), node)
            if moved:
                node.replace_all_uses_with(moved)
    editing.sweep(program.graph_module)


def _computes(node: fx.Node, target: Target) -> bool:
    is_movement = graphs.family(node) in ("permute_copy", *_RESHAPES)
    return not is_movement and target.declares(graphs.op_name(node))
