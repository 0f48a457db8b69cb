import torch
from torch import fx
from torch.export import ExportedProgram

from etbackend._compat import exir
from etbackend._ir import graphs, programs, quantization

_CLAMP = exir.edge_ops.aten.clamp.default
_BEYOND_ANY_RANGE = 2.0**34  # In steps.


def saturate_quantizes(program: ExportedProgram) -> None:
    """Clamp what the host quantizes. Its kernel overflows, and makes a huge value the least.

    On ExecuTorch's routes a later partitioner, or its `QuantizeInputs`, has yet to find each
    quantize beside its source. So this waits until the program is serialized.
    """
    constants = {n: e.tensor for n, e in programs.stored(program).items() if not e.is_state}
    for node in filter(_may_overflow, graphs.operators(program.graph_module)):
        if known := quantization.read(node, constants.get):
            source = node.all_input_nodes[0]
            bound = float(known.scale.max()) * _BEYOND_ANY_RANGE
            bound = min(bound, torch.finfo(source.meta["val"].dtype).max)
            node.replace_input_with(source, graphs.add_call(node, _CLAMP, source, -bound, bound))


def _may_overflow(node: fx.Node) -> bool:
    if not quantization.is_quantize(node) or not quantization.needs_quantized_kernels(node):
        return False
    return not quantization.is_dequantize(node.all_input_nodes[0])
