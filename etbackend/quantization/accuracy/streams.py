"""Finds the residual streams: the sums that layers add to, and read through their norms."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import fx

from etbackend._ir import binding, graphs, traits
from etbackend._ir.traits import Trait
from etbackend.quantization.accuracy.layers import Layer, layer_at
from etbackend.quantization.accuracy.running import Net

_MOST_PRODUCTS = 2  # To add to a stream, where no weight can take the rotation.


@dataclass
class Norm:
    """The end of a norm, where each channel has its gain and perhaps its shift."""

    last: fx.Node
    gain: fx.Node | None
    shift: fx.Node | None
    readers: list[Layer]
    """The layers that can take those two into their own constants. Empty if any reader cannot."""


@dataclass
class Stream:
    width: int
    nodes: set[fx.Node] = field(default_factory=set)
    """The sums, and all that is computed from them up to the layers that read them."""
    writers: list[Layer] = field(default_factory=list)
    rows: list[fx.Node] = field(default_factory=list)
    """The tables and the constants that are added to it."""
    entries: list[fx.Node] = field(default_factory=list)
    """Its other terms, such as an input, or the rows of a table that is tied."""
    norms: list[Norm] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    """Those that read it with no gain."""

    @property
    def exits(self) -> list[Norm]:
        return [norm for norm in self.norms if not norm.readers]


def streams(net: Net) -> Iterator[Stream]:
    """Yield those that may be rotated. Whether what lies inside is a norm is left to a test."""
    seen: set[fx.Node] = set()
    for node in net.steps:
        if node not in seen and graphs.family(node) == "add" and _terms(node):
            stream = Stream(graphs.val(node).shape[-1])
            sums = _gather_terms(stream, node, net)
            seen |= sums
            is_long = len(stream.writers) > 1 and _follow_to_layers(stream, sums, net)
            if is_long and len(stream.entries) + len(stream.exits) <= _MOST_PRODUCTS:
                yield stream


def _gather_terms(stream: Stream, start: fx.Node, net: Net) -> set[fx.Node]:
    waiting, found = [start], {start}
    for node in waiting:
        linked = [user for user in node.users if node in _terms(user)]
        if net.is_own(node):
            stream.rows.append(node)
            linked = []  # Its other readers are in other methods.
        elif terms := _terms(node):
            linked += terms
        elif (layer := _own_layer(node, net)) is not None:
            stream.writers.append(layer)
        elif traits.has(node, Trait.LOOKUP) and net.is_own(table := node.all_input_nodes[0]):
            stream.rows.append(table)
        else:
            stream.entries.append(node)
        waiting += (new := [each for each in dict.fromkeys(linked) if each not in found])
        found.update(new)
    return found


def _follow_to_layers(stream: Stream, sums: set[fx.Node], net: Net) -> bool:
    """Return whether every way out of the stream is through a gain or into a layer."""
    stream.nodes = {node for node in sums if node.op == "call_function"}
    inside = sums.difference(stream.rows)
    for node in net.nodes:
        operands = list(filter(graphs.is_float, node.all_input_nodes))
        read = inside.intersection(node.all_input_nodes)
        if node in inside or not read or graphs.family(node) == "sym_size":
            continue
        if layer := _own_layer(node, net):
            stream.readers.append(layer)
        elif norm := _norm_ending_at(node, stream.width, net):
            stream.norms.append(norm)
            stream.nodes |= {node, norm.last}
        elif node.op == "call_function" and all(x in read or _is_a_number(x) for x in operands):
            inside.add(node)
            stream.nodes.add(node)
        else:
            return False
    are_varying = all(entry.op != "get_attr" for entry in stream.entries)
    widths = {graphs.val(layer.operand).shape[-1] for layer in stream.readers}
    return are_varying and widths <= {stream.width}


def _norm_ending_at(node: fx.Node, width: int, net: Net) -> Norm | None:
    def is_a_vector(x: fx.Node | None) -> bool:
        return x is not None and net.is_own(x) and graphs.val(x).shape[-1:] == (width,)

    def vector_of(step: fx.Node | None, family: str) -> fx.Node | None:
        operands = step.all_input_nodes if step and graphs.family(step) == family else []
        fitting = (x for x in operands if is_a_vector(x) and graphs.val(x).numel() == width)
        return next(fitting, None)

    if traits.has(node, Trait.NORM):
        args, (last, *others) = binding.arguments(node), graphs.tensor_results(node)
        gain, shift = args["weight"], args.get("bias")
        if others or not is_a_vector(gain) or (shift and not is_a_vector(shift)):
            return None
    elif gain := vector_of(node, "mul"):
        shift = vector_of(graphs.only_reader(node), "add")
        last = next(iter(node.users)) if shift else node
    else:
        return None
    readers = [_own_layer(each, net) for each in _past_moves(last)]
    can_fold = all(layer and (layer.bias or not shift) for layer in readers)
    return Norm(last, gain, shift, list(filter(None, readers)) if can_fold else [])


def _past_moves(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _past_moves(user) if _moves_rows(user) else [user]


def _own_layer(node: fx.Node, net: Net) -> Layer | None:
    layer = layer_at(node) if traits.has(node, Trait.PRODUCT) else None
    is_own = layer and all(map(net.is_own, filter(None, (layer.weight, layer.bias))))
    return layer if is_own else None


def _terms(node: fx.Node) -> list[fx.Node]:
    """Return the operands whose rows it only adds, scales or moves."""
    if not graphs.is_float(node) or not graphs.val(node).dim():
        return []
    operands = list(filter(graphs.is_float, node.all_input_nodes))
    rows = [x for x in operands if str(_width(x)) == str(_width(node))]
    if not isinstance(_width(node), int) or _width(node) == 1:
        return []
    if graphs.family(node) in ("add", "sub", "cat"):
        return rows if len(rows) == len(operands) > 1 else []
    if graphs.family(node) in ("mul", "div"):
        is_scaled = len(operands) - sum(map(_is_a_number, operands)) == 1
        return rows if is_scaled and not traits.is_square(node) else []
    return rows if _moves_rows(node) else []


def _moves_rows(node: fx.Node) -> bool:
    if not traits.has(node, Trait.MOVEMENT | Trait.COPY) or not graphs.is_float(node):
        return False
    return str(_width(node)) == str(_width(node.all_input_nodes[0]))


def _width(node: fx.Node) -> object:
    return (1, *graphs.val(node).shape)[-1]


def _is_a_number(node: fx.Node) -> bool:
    return node.op == "get_attr" and graphs.val(node).numel() == 1
