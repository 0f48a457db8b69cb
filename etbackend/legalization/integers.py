"""Brings each quantize and dequantize up to the operator that it belongs to, changing no number.

A quantizer sees the model before `to_edge`, and need not annotate what only moves elements. So
views and transposes come to stand between an operator and its integers.
"""

from collections.abc import Callable, Iterator

from torch import fx
from torch.export import ExportedProgram

from etbackend._compat import exir
from etbackend._ir import graphs, meta, programs, quantization
from etbackend.backend import wiring
from etbackend.backend.views import Views
from etbackend.legalization import editing, weights
from etbackend.legalization.constants import Constants
from etbackend.legalization.target import Target

_OPS = exir.edge_ops.quantized_decomposed
QUANTIZE, DEQUANTIZE = _OPS.quantize_per_tensor.default, _OPS.dequantize_per_tensor.default
_VIEWS = "view permute squeeze unsqueeze slice select expand split split_with_sizes"
_MOVEMENT = {*(f"{name}_copy" for name in _VIEWS.split()), "repeat", "flip"}
_CLAMPS = {"relu", "relu6", "hardtanh", "clamp"}


def attach(program: ExportedProgram, target: Target, constants: Constants | None) -> None:
    """With `constants`, a transposed or reshaped weight is stored in that form."""
    module, views = program.graph_module, Views(programs.stored(program))

    def can_wrap(node: fx.Node) -> bool:
        is_free = not meta.why_in_float(node) and not wiring.owner(node, views, target.layout)
        return is_free and target.takes_integers(graphs.op_name(node))

    def only_moves(node: fx.Node) -> bool:
        return keeps_its_integers(node) and can_wrap(node)

    if constants:
        weights.fold_movement(program, constants, target)
    for node in graphs.operators(module):
        if only_moves(node) and (source := node.all_input_nodes[0]).target is DEQUANTIZE:
            for result in graphs.tensor_results(node):
                if result.users and not all(map(quantization.is_quantize, result.users)):
                    round_trip(result, source, list(result.users))
    _quantize_earlier(module, only_moves)
    _separate(module)
    clamps = [n for n in graphs.operators(module) if graphs.family(n) in _CLAMPS and can_wrap(n)]
    if unfused := {node for node in clamps if not quantization.is_dequantize(node.args[0])}:  # type: ignore[arg-type]
        unfused &= target.refusals(program).keys()
        _quantize_earlier(module, lambda node: node in unfused or only_moves(node))
    cancel_round_trips(module)
    _separate(module)


def is_movement(node: fx.Node) -> bool:
    return graphs.family(node) in _MOVEMENT


def keeps_its_integers(node: fx.Node) -> bool:
    """Whether it only moves them, or pads them with 0, for which every scale has an integer."""
    is_pad = graphs.family(node) == "constant_pad_nd"
    return not graphs.arguments(node).get("value") if is_pad else is_movement(node)


def reading_integers(module: fx.GraphModule) -> set[fx.Node]:
    """Return the operators that read a dequantize, directly or through what only moves elements."""
    carriers, found = set[fx.Node](), set[fx.Node]()
    for node in graphs.host_nodes(module):
        if quantization.is_dequantize(node):
            carriers.add(node)
        elif not carriers.isdisjoint(node.all_input_nodes) and not quantization.is_conversion(node):
            found.add(node)
            if graphs.is_getitem(node) or keeps_its_integers(node):
                carriers.add(node)
    return found


def round_trip(value: fx.Node, like: fx.Node, readers: list[fx.Node]) -> None:
    """Give `readers` the value after a quantize and a dequantize with the parameters of `like`."""
    integers = convert(QUANTIZE, value, like)
    real = convert(DEQUANTIZE, integers, like)
    for reader in readers:
        reader.replace_input_with(value, real)


def convert(op: object, value: fx.Node, like: fx.Node) -> fx.Node:
    kwargs = like.kwargs if op is like.target else {}
    node = graphs.add_call(graphs.place_after(value), op, value, *like.args[1:], **kwargs)
    graphs.inherit_place(node, like)
    return node


def undoes(second: fx.Node, first: fx.Node) -> bool:
    """Whether a quantize gives back the very integers that a dequantize read."""
    is_pair = (first.target, second.target) == (DEQUANTIZE, QUANTIZE)
    return is_pair and first.args[1:] == second.args[1:]


def cancel_round_trips(module: fx.GraphModule) -> None:
    for node in graphs.operators(module):
        if node.target is QUANTIZE and undoes(node, dequantize := node.all_input_nodes[0]):
            source = dequantize.all_input_nodes[0]
            if editing.can_bypass(node, source):
                node.replace_all_uses_with(source)
    editing.sweep(module)


def _quantize_earlier(module: fx.GraphModule, commutes: Callable[[fx.Node], bool]) -> None:
    """Rounding before such an operator, at the scale of its result, gives the same integers."""
    unrounded = set(_after_dequantize(module))
    for node in reversed(graphs.operators(module)):
        reader = wiring.only_reader(node)
        if reader and reader.target is QUANTIZE and commutes(node):
            source = node.all_input_nodes[0]
            if source in unrounded and len(source.users) == 1:
                round_trip(source, reader, [node])


def _after_dequantize(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Yield what is computed from dequantized values, and has not been quantized since."""
    seen: set[fx.Node] = set()
    for node in graphs.host_nodes(module):
        if quantization.is_dequantize(node):
            seen.add(node)
        elif not quantization.is_conversion(node) and not seen.isdisjoint(node.all_input_nodes):
            seen.add(node)
            yield node


def _separate(module: fx.GraphModule) -> None:
    """Give each reader its own dequantize, and its own choice of a dynamic scale."""
    for node in filter(quantization.is_dequantize, graphs.operators(module)):
        for dequantize in graphs.copy_for_each_reader(node):
            steps = quantization.dynamic_steps(dequantize)
            if steps and len(steps[1].users) > 1:
                _copy_dynamic_steps(*steps)


def _copy_dynamic_steps(choose: fx.Node, quantize: fx.Node, dequantize: fx.Node) -> None:
    copies: dict[fx.Node, fx.Node] = {}
    with dequantize.graph.inserting_before(dequantize):
        for node in (choose, *choose.users, quantize):
            copies[node] = dequantize.graph.node_copy(node, lambda arg: copies.get(arg, arg))
    for old in copies.keys() & set(dequantize.all_input_nodes):
        dequantize.replace_input_with(old, copies[old])
