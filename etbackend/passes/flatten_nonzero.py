import torch
from torch import Tensor
from torch.export import ExportedProgram

from etbackend._compat import exir
from etbackend._ir import decomposition, graphs

aten = exir.edge_ops.aten


def flatten_nonzero(program: ExportedProgram) -> None:
    """Have `nonzero` search one dimension, and work out the indices of the others.

    Its result is traced as column-major and written as row-major, which agree for one column.
    """
    for node in graphs.operators(program.graph_module):
        if node.target is aten.nonzero.default and node.meta["val"].shape[1] > 1:
            (source,), indices = node.all_input_nodes, node.meta["val"]
            node.args = (graphs.add_call(node, aten.view_copy.default, source, [-1]),)
            with exir.faking(node.graph):
                node.meta["val"] = indices[:, :1]
            decomposition.decompose([graphs.pass_through(node, _unravel, source)])


def _unravel(positions: Tensor, source: Tensor) -> Tensor:
    columns = []
    for size in reversed(source.shape[1:]):
        outer = positions // size
        columns.append(positions - outer * size)
        positions = outer
    return torch.cat([positions, *reversed(columns)], dim=1)
