from itertools import pairwise

import torch
from torch import Tensor
from torch.export import ExportedProgram

from etbackend._ir import graphs
from etbackend.backend.views import dim_order


def protect_cond_results(program: ExportedProgram) -> None:
    """Copy the results of each `cond` that more control flow follows.

    They stay in the memory of the branch, which ExecuTorch gives to every other body as well.
    """
    for body in graphs.bodies(program.graph_module):
        for first, second in pairwise(filter(graphs.called_bodies, body.graph.nodes)):
            if first.target is not torch.ops.higher_order.cond:
                continue
            for result in list(first.users):
                readers, val = result.users, result.meta["val"]
                is_safe = all(user.target is graphs.CLONE and user < second for user in readers)
                if not is_safe and isinstance(val, Tensor):
                    first.append(result)
                    graphs.pass_through(result, graphs.CLONE, dim_order=list(dim_order(val)))
