"""Copies of values that ExecuTorch's runtime would otherwise overwrite while they are in use."""

from itertools import pairwise

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend import _graphs, _programs
from etbackend._compat import exir
from etbackend.backend.views import describe

_CLONE = exir.edge_ops.dim_order_ops._clone_dim_order.default
_COND = torch.ops.higher_order.cond


def dim_order(node: fx.Node) -> list[int]:
    return list(describe("", node.meta["val"]).dim_order)


def insert(source: fx.Node, order: list[int], before: fx.Node) -> fx.Node:
    """Add a node that copies `source` into the layout `order`."""
    graph = source.graph
    with graph.inserting_before(before), exir.faking(graph):
        copy = graph.call_function(_CLONE, (source,), {"dim_order": order})
        copy.meta["val"] = _CLONE(source.meta["val"], dim_order=order)
    return copy


def protect_cond_results(program: ExportedProgram) -> None:
    """Copy the results of each `cond` that more control flow follows, in a lowered program.

    They stay in the memory of the branch, which ExecuTorch gives to every other body as well.
    """
    for body in _graphs.bodies(program.graph_module):
        for first, second in pairwise(filter(_graphs.called_bodies, body.graph.nodes)):
            for result in list(first.users) if first.target is _COND else ():
                safe = all(user.target is _CLONE and user < second for user in result.users)
                if not safe and isinstance(result.meta["val"], Tensor):
                    first.append(result)
                    readers = list(result.users)
                    copy = insert(result, dim_order(result), before=result.next)
                    for reader in readers:
                        reader.replace_input_with(result, copy)
                    body.recompile()
    _programs.name_results(program)
