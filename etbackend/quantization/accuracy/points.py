"""The tensors at which a quantized model is held against the float one.

Those are where its integers return to float, and its outputs. A choice such as a top-k's is turned
by the least noise, and all that follows then looks like noise though the answer is as good. So the
rounded model is given the float model's choices, and is judged on what it would have chosen by.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx

from etbackend._ir import graphs, traits
from etbackend._ir.traits import Trait
from etbackend.quantization.accuracy.running import Net
from etbackend.quantization.places import Plan, results_of

_STEPPING = ("round", "floor", "ceil", "trunc", "sign", "floor_divide")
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
        for index, node in enumerate(graphs.results(net.output.graph)):
            if node in rounded and node not in stepped and graphs.is_float(node):
                self.names.setdefault(node, f"output {index}")
        exits = [each for node in tail if node in plan for each in _floats_from(node)]
        reasons = [x for node in sorted(self.choices) for x in _floats_before(node) if x in rounded]
        for node in (*exits, *reasons):
            self.names.setdefault(node, f"the result of {label(node)}")
        self.names = {n: name for n, name in self.names.items() if n in rounded}
        self.joined = {each for node in self.names for each in _joins_before(node)}
        """The joins whose parts are judged apart, and the moves from those to a point."""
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
        if node not in self.joined:
            return 1
        operands: list[fx.Node] = []
        fx.map_arg((node.args, node.kwargs), operands.append)
        return sum(map(self.count, filter(graphs.is_float, operands)))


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


def _before(net: Net, ends: Plan) -> set[fx.Node]:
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
        return any(
            u.meta.get("unbacked_bindings") or not graphs.family(u)
            for u in node.users
            if u.op != "output"
        )
    return isinstance(val, Tensor) and not val.is_floating_point() and not val.is_complex()


def _is_random(node: fx.Node) -> bool:
    return graphs.family(node).startswith(("rand", "bernoulli", "normal", "uniform", "multinomial"))


def _floats_from(node: fx.Node) -> list[fx.Node]:
    return results_of(node) or _floats_before(node)


def _floats_before(node: fx.Node) -> list[fx.Node]:
    """Return the nearest tensors of floats that a node is computed from."""
    seen = [node]
    for each in seen:
        if each is node or not graphs.is_float(each):
            seen += [x for x in each.all_input_nodes if x not in seen]
    return list(filter(graphs.is_float, seen[1:]))


def _joins_before(node: fx.Node) -> set[fx.Node]:
    is_join = graphs.family(node) in _JOINING
    if not is_join and not traits.has(node, Trait.MOVEMENT | Trait.COPY):
        return set()
    operands = filter(graphs.is_float, node.all_input_nodes)
    earlier = {each for operand in operands for each in _joins_before(operand)}
    return {node, *earlier} if is_join or earlier else set()
