"""Why the host gets a conversion of integers that no unit has absorbed, and what stays with it."""

from collections.abc import Mapping

from torch import fx

from etbackend._ir import graphs, meta, quantization
from etbackend._ir.meta import Kind, Reason
from etbackend.backend.base import Backend, rules
from etbackend.backend.graph import Node
from etbackend.backend.schemes import RESCALE
from etbackend.matching import Matcher


def why_left(node: fx.Node, backend: Backend, is_named: bool, matcher: Matcher) -> Reason | None:
    """Return None for any other operator, and for a conversion that may be a unit itself."""
    if quantization.is_intx(node) and not is_named:
        return Reason(_outside_its_layer(node, backend, matcher), Kind.BOUNDARY)
    if not rules(backend).schemes or not quantization.is_conversion(node):
        return None
    declared = rules(backend).singles.get(graphs.op_name(node), [])
    if any(not rule.scheme for rule in declared):
        return None
    if graphs.op_name(node) == RESCALE and quantization.is_dequantize(node.all_input_nodes[0]):
        reason = "it takes integers to another scale, and the backend does not declare RESCALE"
        return None if declared else Reason(reason, Kind.UNDECLARED)
    return Reason("only integers enter and leave the backend's integer operators", Kind.BOUNDARY)


def _outside_its_layer(node: fx.Node, backend: Backend, matcher: Matcher) -> str:
    """Speak for a conversion from torchao's `quantize_`."""
    layer, reason = node, "it is no part of a layer that is taken in integers"
    if not rules(backend).has_integer_nodes:
        return f"{reason}: declare it with quantized=WEIGHT_INTX or DYNAMIC_INTX"
    while layer.users and (quantization.is_intx(layer) or graphs.is_getitem(layer)):
        layer = next(iter(layer.users))
    if not rules(backend).takes_integers(graphs.op_name(layer)):
        return reason
    answer = matcher.single(layer, in_integers=True)
    return reason if isinstance(answer, Node) else f"{reason}: {answer}"


def stranded(taken: Mapping[fx.Node, Node]) -> dict[fx.Node, str]:
    """Return the nodes around integers that go to the host because their neighbour is there."""
    left: dict[fx.Node, str] = {}

    def on_host(node: fx.Node) -> bool:
        node = graphs.producer(node)
        return node.op == "call_function" and (node not in taken or node in left)

    alone = [node for node, unit in taken.items() if not unit.parts and not unit.absorbed]
    for node in filter(quantization.is_intx_lookup, alone):
        if on_host(node.all_input_nodes[0]):
            left[node] = "its table is in integers, and the host dequantizes only the rows it needs"
    followers = [node for node in alone if meta.FOLLOWS in node.meta]
    for node in followers:
        if node.meta[meta.FOLLOWS] == "producer" and on_host(node.all_input_nodes[0]):
            left[node] = "a quantize stays with its producer, which is not delegated here"
    for node in reversed(followers):
        if node.meta[meta.FOLLOWS] == "reader" and all(map(on_host, node.users)):
            left[node] = "a dequantize stays with its reader, which is not delegated here"
    return left
