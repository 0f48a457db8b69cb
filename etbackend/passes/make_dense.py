import torch
from torch.export import ExportedProgram

from etbackend._compat import exir
from etbackend._ir import graphs, programs, tensors
from etbackend._ir.sources import source_of, standing_for


def make_dense(program: ExportedProgram) -> None:
    """Lay out the stored tensors as the runtime can hold them.

    ExecuTorch skips parameters, and in 1.5 it does this too late for some tensors and operators.
    """
    lifted = [entry for node, entry in programs.stored(program).items() if node.op == "placeholder"]
    strided = [entry for entry in lifted if not tensors.is_dense(entry.tensor)]
    for entry in strided:
        dense = standing_for(source_of(entry.tensor), tensors.row_major(entry.tensor.detach()))
        programs.replace_tensor(program, entry, dense)
        entry.node.meta["val"] = exir.fake(dense, program.graph)
    for node in graphs.operators(program.graph_module):
        if strided and node.target is torch.ops.aten.view.default:
            node.target = torch.ops.aten.reshape.default  # It may have relied on the old strides.
