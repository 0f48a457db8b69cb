from torch.export import ExportedProgram

from etbackend._ir import decomposition, graphs, meta, workarounds


def replace_wrong_kernels(program: ExportedProgram) -> None:
    """Compute from other operators what the host's kernel would get wrong."""
    replaced = []
    for node in graphs.operators(program.graph_module):
        if meta.CORRECTED not in node.meta and (function := workarounds.for_node(node)):
            node.target, node.meta[meta.CORRECTED] = function, True
            replaced.append(node)
    decomposition.decompose(replaced)
