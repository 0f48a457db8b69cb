import torch
from torch.export import ExportedProgram

from etbackend._ir import graphs

aten = torch.ops.aten


def straighten_nonzero(program: ExportedProgram) -> None:
    """Make a row-major copy of what `nonzero` returns. `to_edge` cannot cast its own layout."""
    for node in graphs.operators(program.graph_module):
        is_search = node.target in (aten.nonzero.default, aten.argwhere.default)
        if is_search and node.meta["val"].shape[1] > 1:
            graphs.pass_through(node, aten.clone.default, memory_format=torch.contiguous_format)
