from collections.abc import Callable, Mapping
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import decomposition, graphs, intx, programs, quantization


def expand_intx(program: ExportedProgram) -> None:
    """Compute the conversions of torchao's `quantize_` from operators that the host has.

    The stored integers stay as they are, and a lookup dequantizes only the rows that it reads.
    """
    nodes = graphs.operators(program.graph_module)
    stored, replaced = programs.stored(program), []
    for node in filter(quantization.is_intx_lookup, nodes):
        given = _arguments(dequantize := node.all_input_nodes[0], stored)
        if given["block_size"][0] == 1:
            replaced.append(_retarget(node, intx.look_up, {"indices": node.args[1], **given}))
            if not dequantize.users:
                node.graph.erase_node(dequantize)
    for node in filter(quantization.is_intx, graphs.operators(program.graph_module)):
        replaced.append(_retarget(node, _function(node, stored), _arguments(node, stored)))
    decomposition.decompose(replaced)


def _function(node: fx.Node, stored: Mapping[fx.Node, programs.Stored]) -> Callable[..., Any]:
    if quantization.is_dequantize(node):
        return intx.dequantize_weight if node.args[0] in stored else intx.dequantize
    return intx.quantize if quantization.is_quantize(node) else intx.choose_qparams


def _arguments(node: fx.Node, stored: Mapping[fx.Node, programs.Stored]) -> dict[str, Any]:
    given = quantization.arguments(node)
    given["quant_min"], given["quant_max"] = quantization.limits(node)
    zero_point = stored.get(given.get("zero_point"))  # type: ignore[arg-type]
    if zero_point and not zero_point.is_state and not zero_point.tensor.any():
        given["zero_point"] = None
    return given


def _retarget(node: fx.Node, function: Callable[..., Any], given: dict[str, Any]) -> fx.Node:
    node.target, node.args, node.kwargs = function, (), given
    return node
