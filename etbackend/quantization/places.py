"""Where a model is rounded, given what the backend will make of each operator."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import fx

from etbackend._compat import pytree
from etbackend._ir import binding, graphs, meta, traits
from etbackend._ir.integers import Quantization
from etbackend.backend.schemes import Integers, Scheme
from etbackend.backend.views import describe
from etbackend.forms import fitting, qdq
from etbackend.forms.form import Encoding
from etbackend.quantization import twins
from etbackend.quantization.groups import Group, Groups, Operand, Place


@dataclass(frozen=True)
class Chosen:
    """What the backend will make of one operator."""

    scheme: Scheme
    is_last: bool
    """Whether it ends its unit. Inside a pattern nothing is rounded."""
    encodings: Mapping[str, Encoding]
    """Of its operands, by argument."""


Plan = Mapping[fx.Node, Chosen]
"""The operators that are to be quantized."""


class Weight(NamedTuple):
    """A stored tensor in one form of integers, which all who read it in that form share."""

    node: fx.Node
    encoding: qdq.Weight

    @property
    def form(self) -> Quantization:
        """Its quantization, with scales of 1."""
        value = describe("", graphs.attribute(self.node))
        return fitting.stand_in(value, self.encoding.integers, self.encoding.axis)


class Places:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.groups = plan, Groups()
        self.weights: dict[Operand, Weight] = {}
        self.dynamic: dict[Operand, Integers] = {}
        self.biases: dict[Weight, list[tuple[fx.Node, Group]]] = defaultdict(list)
        """For a weight, the bias of each of its layers, with the group of that layer's operand."""
        entering: dict[fx.Node, list[Operand]] = {}  # A unit, up to each of its operators.
        for node in sorted(plan):
            chosen, entering[node] = plan[node], []
            for name, operand in _operands(node):
                inner, encoding = graphs.producer(operand), chosen.encodings.get(name)
                if inner in plan and not plan[inner].is_last:
                    entering[node] += entering[inner]
                elif isinstance(encoding, qdq.Weight):
                    self.weights[operand, node] = Weight(operand, encoding)
                elif isinstance(encoding, qdq.Dynamic):
                    self.dynamic[operand, node] = encoding.integers
                elif isinstance(encoding, qdq.Activation):
                    entering[node].append((operand, node))
            if chosen.is_last and chosen.scheme.is_static:
                operands = list(dict.fromkeys(entering[node]))
                self.groups.add_unit(node, chosen.scheme, operands, results_of(node))
        for places in same_scale(plan):
            self.groups.tie(places)
        for (_, node), weight in self.weights.items():
            args = binding.arguments(node)
            for name, bias in plan[node].encodings.items():
                if (
                    isinstance(bias, qdq.Bias)
                    and (args[bias.operand], node) in self.groups.of_place
                ):
                    group = self.groups.of_place[args[bias.operand], node]
                    self.biases[weight].append((args[name], group))


def same_scale(plan: Plan) -> Iterator[list[Place]]:
    """Yield the like places of twins, and those at which each buffer is read and written."""
    for nodes in twins.sets_of(sorted(plan)).values():
        if nodes[1:]:
            each = ([*results_of(n), *((x, n) for _, x in _operands(n))] for n in nodes)
            yield from map(list, zip(*each, strict=False))
    read = {x for node in plan for x in node.all_input_nodes if x.op == "get_attr"}
    for state in sorted(read):
        writes = [user for user in state.users if graphs.family(user) == "copy_"]
        if written := [_before_copies(x.all_input_nodes[-1]) for x in writes if x.args[0] is state]:
            yield [*written, *((state, reader) for reader in state.users)]


def _before_copies(node: fx.Node) -> fx.Node:
    while traits.has(node, traits.Trait.COPY) or graphs.family(node) == "copy":
        node = node.all_input_nodes[-1]
    return node


def plan_in(module: fx.GraphModule) -> Plan:
    return {n: n.meta[meta.CHOSEN] for n in module.graph.nodes if meta.CHOSEN in n.meta}


def mark(node: fx.Node, chosen: Chosen) -> None:
    node.meta[meta.CHOSEN] = chosen
    meta.SCHEME.put(node, repr(chosen.scheme))


def results_of(node: fx.Node) -> list[fx.Node]:
    return [each for each in graphs.tensor_results(node) if each.users and graphs.is_float(each)]


def _operands(node: fx.Node) -> Iterator[tuple[str, fx.Node]]:
    for name, given in binding.arguments(node).items():
        yield from ((name, leaf) for leaf in pytree.tree_leaves(given) if graphs.is_float(leaf))
