"""Operators whose kernels go wrong for some shapes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.export import ExportedProgram

from etbackend._compat import exir
from etbackend._ir import decomposition, graphs
from etbackend.host.correction import Case, correction

aten = exir.edge_ops.aten


def _is_refused(case: Case) -> bool:
    return not exir.PADDING_CROPS and any(map(exir.may_be_negative, case.named["pad"]))


@correction("constant_pad_nd", when=_is_refused)
def crop_and_pad(x: Tensor, pad: list[int], value: float = 0) -> Tensor:
    """A dynamic amount may have either sign, so nothing here branches on it."""
    for side, amount in enumerate(pad):
        if exir.may_be_negative(amount):
            dim, is_end, cut = -1 - side // 2, side % 2, torch.sym_max(-amount, 0)
            x = x.narrow(dim, 0 if is_end else cut, x.shape[dim] - cut)
    return torch.constant_pad_nd(x, [torch.sym_max(amount, 0) for amount in pad], value)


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
    """It broadcasts, since the host's `cat` gives empty columns the wrong shape."""
    sizes = _vector(source.shape)
    steps = _vector([math.prod(source.shape[dim + 1 :]) for dim in range(source.dim())])
    counts = positions // steps
    return counts - counts // sizes * sizes


def _vector(numbers: Sequence[int]) -> Tensor:
    return torch.cat([torch.full((1,), number, dtype=torch.int64) for number in numbers])
