from collections.abc import Callable, Mapping
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import decomposition, graphs, programs, quantization
from etbackend.host import intx


def expand_intx(program: ExportedProgram) -> None:
    """Compute the conversions of torchao's `quantize_` from operators that the host has.

    The weights stay integers, two to a byte if they fit. A lookup dequantizes only its own rows.
    """
    constants = {n: entry for n, entry in programs.stored(program).items() if not entry.is_state}
    replaced = []

    def replace(node: fx.Node, function: Callable[..., Any], given: dict[str, Any]) -> None:
        node.target, node.args, node.kwargs = function, (), given
        replaced.append(node)

    for node in filter(quantization.is_intx_lookup, graphs.operators(program.graph_module)):
        table = node.all_input_nodes[0]
        if quantization.arguments(table)["block_size"][0] == 1:
            replace(node, intx.look_up, {"indices": node.args[1], **_arguments(table, constants)})
            if not table.users:
                node.graph.erase_node(table)
    for node in filter(quantization.is_intx, graphs.operators(program.graph_module)):
        replace(node, _function(node, node.args[0] in constants), _arguments(node, constants))
    decomposition.decompose(replaced)


def _function(node: fx.Node, reads_constant: bool) -> Callable[..., Any]:
    if quantization.is_dequantize(node):
        return intx.dequantize_weight if reads_constant else intx.dequantize
    return intx.quantize if quantization.is_quantize(node) else intx.choose_qparams


def _arguments(node: fx.Node, constants: Mapping[Any, programs.Stored]) -> dict[str, Any]:
    given = quantization.arguments(node)
    given["quant_min"], given["quant_max"] = quantization.limits(node)
    if (zero_point := constants.get(given.get("zero_point"))) and not zero_point.tensor.any():
        given["zero_point"] = None
    weight = constants.get(given["input"])
    if weight and (packed := intx.pack_halves(weight.tensor)) is not None:
        given["input"] = graphs.add_attribute(node, f"{weight.name}_packed", packed)
        given["is_packed"] = True
    return given
