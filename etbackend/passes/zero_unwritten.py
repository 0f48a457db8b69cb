from torch.export import ExportedProgram

from etbackend._compat import exir
from etbackend._ir import graphs


def zero_unwritten(program: ExportedProgram) -> None:
    """Make zeros of an `empty`, as in a circular padding, or its leftovers would set the scales."""
    for node in graphs.operators(program.graph_module):
        if graphs.family(node) in ("empty", "empty_permuted", "empty_strided", "_empty_dim_order"):
            node.target = exir.edge_ops.aten.full.default
            node.args, node.kwargs = (node.args[0], 0), {"dtype": node.meta["val"].dtype}
            graphs.retrace(node)
