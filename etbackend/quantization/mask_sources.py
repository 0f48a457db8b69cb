"""Where each value of a program comes from, which is what tells a mask from scores."""

from enum import IntEnum, auto
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from etbackend._compat import exir
from etbackend._ir import constants, graphs, programs, quantization, traits
from etbackend._ir.traits import Trait
from etbackend.quantization import unfit

LAYERS = Trait.PRODUCT | Trait.CONVOLUTION
_KEEPING_A_MASK = Trait.POINTWISE | Trait.MOVEMENT | Trait.JOIN | Trait.PAD | Trait.LOOKUP


class Source(IntEnum):
    """The latest thing that a value is computed from."""

    CONSTANTS = auto()
    INTEGERS = auto()  # Or booleans, or sizes.
    INPUT = auto()  # Of floats, or state.
    LAYER = auto()


class Sources(dict[fx.Node, Source]):
    """The source of each node that a program has now."""

    def __init__(self, program: ExportedProgram) -> None:
        self._known = constants.stored_in(program)
        self._firsts, self._by_call = dict[fx.Node, fx.Node](), dict[str, fx.Node]()
        stored, specs = programs.stored(program), programs.inputs(program)
        for node in program.graph.nodes:
            if (entry := stored.get(node)) is None:
                self[node] = self._of_computed(node)
            elif entry.is_state:
                self[node] = Source.INPUT
            else:
                is_parameter = node in specs and specs[node].kind == InputKind.PARAMETER
                is_learnt = is_parameter and not unfit.is_unfit(entry.tensor.detach())
                self[node] = Source.LAYER if is_learnt else Source.CONSTANTS
            if not graphs.is_float(node) and not any(map(graphs.is_getitem, node.users)):
                self[node] = min(self[node], Source.INTEGERS)

    def value(self, node: fx.Node) -> Tensor | None:
        """Return what a constant holds, and None for any other node."""
        return self._known[node].evaluate({}) if self[node] is Source.CONSTANTS else None

    def number(self, given: Any) -> float | None:
        """Return an argument that is one constant number."""
        if not isinstance(given, fx.Node):
            return given
        is_one = self[given] is Source.CONSTANTS and given.meta["val"].numel() == 1
        return float(self._known[given].evaluate({})) if is_one else None

    def is_positive(self, given: Any) -> bool:
        """Whether an argument is above 0 on every call. It may be a learnt temperature."""
        if not isinstance(given, fx.Node):
            return bool(given > 0)
        return given in self._known and bool(self._known[given].evaluate({}).gt(0).all())

    def first(self, mask: fx.Node) -> fx.Node:
        """Return the first node that computes the same. Each layer may make its mask anew."""
        if mask not in self._firsts and self[mask] < Source.LAYER and _is_repeatable(mask):
            given = fx.node.map_arg((mask.args, mask.kwargs), self.first)
            first = self._by_call.setdefault(repr((str(mask.target), given)), mask)
            self._firsts[mask] = min(first, mask)
        return self._firsts.get(mask, mask)

    def varies(self, node: fx.Node) -> bool:
        """Whether it depends on the call, but on no layer."""
        return self.get(node) in (Source.INTEGERS, Source.INPUT)

    def since_the_last_layer(self, nodes: set[fx.Node]) -> set[fx.Node]:
        """Return these, and all that they are computed from after any layer."""
        found, waiting = set(nodes), list(nodes)
        for node in waiting:
            read = set() if _reads_only_a_shape(node) else set(node.all_input_nodes) - found
            new = [each for each in read if self.get(each) is not Source.LAYER]
            found.update(new)
            waiting += new
        return found

    def _of_computed(self, node: fx.Node) -> Source:
        if node.op == "placeholder":
            return Source.INPUT
        read = {self[each] for each in node.all_input_nodes}
        has_weights = traits.has(node, LAYERS) and read != {Source.INTEGERS}
        if has_weights or graphs.family(node) == "embedding" or quantization.is_dequantize(node):
            return Source.LAYER
        latest = Source.CONSTANTS if _reads_only_a_shape(node) or not read else max(read)
        if found := constants.of_node(node, self._known):
            self._known[node] = found
        elif latest is Source.CONSTANTS:
            return Source.INTEGERS
        may_be_a_mask = traits.has(node, _KEEPING_A_MASK) or graphs.is_getitem(node)
        return Source.LAYER if latest is Source.INPUT and not may_be_a_mask else latest


def _reads_only_a_shape(node: fx.Node) -> bool:
    return graphs.family(node) in ("full_like", "empty_like")


def _is_repeatable(node: fx.Node) -> bool:
    is_operator = graphs.is_operator(node) and not traits.obstacle(node)
    return is_operator and constants.is_deterministic(exir.unwrap(node.target))
