from torch.export import ExportedProgram

from etbackend._ir import decomposition, graphs, meta, workarounds
from etbackend.errors import warn


def replace_wrong_kernels(program: ExportedProgram) -> None:
    """Compute from other operators what the host's kernel would get wrong, or else warn."""
    replaced = []
    for node in graphs.operators(program.graph_module):
        if meta.CORRECTED not in node.meta and (function := workarounds.for_node(node)):
            node.target, node.meta[meta.CORRECTED] = function, True
            replaced.append(node)
        elif problem := workarounds.why_wrong(node):
            warn(
                f"{graphs.op_name(node)} at {graphs.source_line(node) or node.name} runs on the "
                f"host, whose kernel {problem}."
            )
    decomposition.decompose(replaced)
