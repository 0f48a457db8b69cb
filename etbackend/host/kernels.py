"""What the host's kernels can run."""

from collections import defaultdict

from torch import fx
from torch.export import ExportedProgram

from etbackend._compat import OpOverload, exir
from etbackend._ir import graphs, mutation, quantization
from etbackend.host.replace_wrong_kernels import correction_for


def without_kernel(program: ExportedProgram) -> dict[OpOverload, list[fx.Node]]:
    """Return the host's operators that the installed runtime lacks, each with its nodes.

    Those that saving computes from others do not count, such as torchao's conversions.
    """
    needed = defaultdict(list)
    for node in graphs.operators(program.graph_module):
        op = exir.unwrap(node.args[0] if mutation.overwritten(node) else node.target)
        if isinstance(op, OpOverload) and exir.needs_kernel(op) and not quantization.is_intx(node):
            needed[op].append(node)
    kernels = exir.host_kernels() if needed else set()
    missing = {op: nodes for op, nodes in needed.items() if exir.kernel_name(op) not in kernels}
    return {op: nodes for op, nodes in missing.items() if any(map(_needs_kernel, nodes))}


def _needs_kernel(node: fx.Node) -> bool:
    correction = correction_for(node)
    return correction is None or correction.needs_kernel
