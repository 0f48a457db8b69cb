"""The tensors at which a quantized model is held against the float one.

Those are where its integers return to float, and its outputs. A choice such as a top-k's is turned
by the least noise, and all that follows then looks like noise though the answer is as good. So the
rounded model is given the float model's choices, and is judged on what it would have chosen by.
"""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from etbackend._compat import pytree
from etbackend._ir import costs, graphs, meta, traits
from etbackend._ir.traits import Trait
from etbackend.quantization.accuracy import tokens
from etbackend.quantization.accuracy.running import Net
from etbackend.quantization.places import Plan, results_of

_STEPPING = ("round", "floor", "ceil", "trunc", "sign", "floor_divide")
_ORDERING = ("argmax", "argmin", "max", "min", "topk", "sort")
_JOINING = ("cat", "slice_scatter", "select_scatter")


class Points:
    def __init__(self, net: Net, plan: Plan) -> None:
        rounded, before_the_chip = _after(net, plan), _before(net, plan)
        steps = [node for node in net.steps if node in rounded]
        self.choices = {node for node in steps if _is_a_choice(node)}
        """The nodes that keep the values which they have in float."""
        tail = [node for node in steps if node not in before_the_chip]
        stepped = _after(net, filter(_is_stepped, tail))
        self.names: dict[fx.Node, str] = {}

        def name(node: fx.Node, what: str) -> None:
            method = f" in {node.meta[meta.METHOD]!r}" if len(net.ends) > 1 else ""
            self.names.setdefault(node, what + method)

        for index, node in (each for ends in net.ends.values() for each in enumerate(ends.results)):
            if node in rounded and node not in stepped and graphs.is_float(node):
                name(node, f"output {index}")
        self.logits = tokens.logits_among(self.names, net)
        """The outputs whose probabilities are judged too, as parts that follow all the others."""
        before_a_layer = _before(
            net, {n for n in tail if n not in plan and costs.multiplications(n)}
        )
        exits = (node for node in tail if node in plan and node not in before_a_layer)
        turning = [node for node in tail if _is_stepped(node) or node in self.choices]
        reasons = [x for node in turning for x in _floats_before(node) if x not in stepped]
        reasons += (
            x for node in sorted(self.choices & before_the_chip) for x in _floats_before(node)
        )
        for node in (*(x for each in exits for x in results_of(each)), *reasons):
            if node in rounded:
                name(node, f"the result of {label(node)}")
        ordering = (
            node for node in self.choices if graphs.family(graphs.producer(node)) in _ORDERING
        )
        self.ranked = {x for node in ordering for x in _floats_before(node)}
        """The points whose order counts. What their elements have in common is no signal."""
        self.has_choices = bool(self.choices or turning)
        self.joined = _joined(net, self.names)
        """The tensors whose parts are judged apart, with how many they have."""
        self.choices |= {node for node in net.steps if _is_random(node)}

    def parts(
        self, node: fx.Node, read: dict[fx.Node, Tensor], known: dict[fx.Node, Tensor]
    ) -> Tensor:
        """Return for each element of one of `joined` the number of the part that it came from.

        Args:
            read: The node's operands.
            known: The same numbers, for the nodes before it.
        """
        first = 0

        def numbered(operand: fx.Node) -> Any:
            nonlocal first
            if not graphs.is_float(operand):
                return read[operand]
            numbers = known.get(operand, torch.zeros_like(read[operand], dtype=torch.int32)) + first
            first += self.count(operand)
            return numbers

        args, kwargs = fx.map_arg((node.args, node.kwargs), numbered)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def count(self, node: fx.Node) -> int:
        """Return how many parts a tensor has."""
        return self.joined.get(node, 1)


def label(node: fx.Node) -> str:
    """Return a layer's name as its user knows it."""
    node = graphs.producer(node)
    op, module = graphs.users_call(node)[0], graphs.module_path(node)
    op = op.split(".")[1] if "." in op else op
    return f"{module} ({op})" if module else op


def _after(net: Net, starts: Iterable[fx.Node]) -> set[fx.Node]:
    """Return these nodes, and all that depends on their values."""
    found = set(starts)
    for node in net.steps:
        if graphs.family(node) != "sym_size" and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _before(net: Net, ends: Collection[fx.Node]) -> set[fx.Node]:
    found: set[fx.Node] = set()
    for node in reversed(net.steps):
        if node in ends or node in found:
            found.update(node.all_input_nodes)
    return found


def _is_stepped(node: fx.Node) -> bool:
    is_discrete = isinstance(node.meta.get("val"), Tensor) and not graphs.is_float(node)
    return is_discrete or graphs.family(node) in _STEPPING


def _is_a_choice(node: fx.Node) -> bool:
    """Whether it holds indices or numbers, or booleans that decide a shape or a branch."""
    val = node.meta.get("val")
    if isinstance(val, Tensor) and val.dtype == torch.bool:
        readers = (user for user in node.users if user.op != "output")
        return any(
            each.meta.get("unbacked_bindings") or not graphs.family(each) for each in readers
        )
    return isinstance(val, Tensor) and not val.is_floating_point() and not val.is_complex()


def _is_random(node: fx.Node) -> bool:
    return graphs.family(node).startswith(("rand", "bernoulli", "normal", "uniform", "multinomial"))


def _floats_before(node: fx.Node) -> list[fx.Node]:
    """Return the nearest tensors of floats that a node is computed from."""
    seen = [node]
    for each in seen:
        if each is node or not graphs.is_float(each):
            seen += [x for x in each.all_input_nodes if x not in seen]
    return list(filter(graphs.is_float, seen[1:]))


def _joined(net: Net, points: Iterable[fx.Node]) -> dict[fx.Node, int]:
    """Return the joins that are only moved on their way to a point, and those moves."""
    on_the_way = set(points)
    for node in filter(on_the_way.__contains__, reversed(net.steps)):
        if graphs.family(node) in _JOINING or traits.has(node, Trait.MOVEMENT | Trait.COPY):
            on_the_way.update(_float_operands(node))
        else:
            on_the_way.remove(node)
    counts: dict[fx.Node, int] = {}
    for node in filter(on_the_way.__contains__, net.steps):
        operands = _float_operands(node)
        if graphs.is_float(node) and (operands[1:] or any(x in counts for x in operands)):
            counts[node] = sum(counts.get(x, 1) for x in operands)
    return counts


def _float_operands(node: fx.Node) -> list[fx.Node]:
    """One that is read twice is there twice."""
    return list(filter(graphs.is_float, pytree.tree_leaves((node.args, node.kwargs))))
