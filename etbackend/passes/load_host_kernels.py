from torch.export import ExportedProgram

from etbackend._compat import exir
from etbackend._ir import graphs, quantization


def load_host_kernels(program: ExportedProgram) -> None:
    """Load the out variants of the host's quantization operators, which `to_executorch` needs."""
    if any(map(quantization.needs_quantized_kernels, graphs.operators(program.graph_module))):
        exir.load_runtime()
