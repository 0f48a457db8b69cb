import torch
from torch.export import ExportedProgram

from etbackend._ir import graphs, mutation

aten = torch.ops.aten
_EAGER = {
    aten.conj.default: aten.conj_physical.default,
    aten._conj.default: aten.conj_physical.default,
    aten._neg_view.default: aten.neg.default,
}


def resolve_lazy_views(program: ExportedProgram) -> None:
    """Compute each conjugate and negation that PyTorch would only note on a view."""
    for body in graphs.bodies(program.graph_module):
        bases, written = mutation.bases(body.graph), mutation.written(body.graph)
        for node in body.graph.nodes:
            if node.op == "call_function" and node.target in _EAGER and bases[node] not in written:
                node.target = _EAGER[node.target]
