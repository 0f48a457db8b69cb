"""Operators whose kernels go wrong for some shapes, or in some memory layouts."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import OpOverload, exir, fakes
from etbackend._ir import decomposition, graphs, traits
from etbackend.host.correction import Case, correction

aten = exir.edge_ops.aten
_CHANNELS_LAST = ((0, 2, 3, 1), (0, 2, 3, 4, 1))


def _is_refused(case: Case) -> bool:
    return not exir.PADDING_CROPS and any(map(fakes.may_be_negative, case.named["pad"]))


@correction("constant_pad_nd", when=_is_refused)
def crop_and_pad(x: Tensor, pad: list[int], value: float = 0) -> Tensor:
    """A dynamic amount may have either sign, so nothing here branches on it."""
    for side, amount in enumerate(pad):
        if fakes.may_be_negative(amount):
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
            with fakes.faking(node.graph):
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


def use_row_major(program: ExportedProgram) -> None:
    """Give the host's kernels row-major operands. Many misread any other layout, or refuse it.

    A result that was channels-last is copied back for the delegates and the outputs that read it.
    """
    row_major: dict[fx.Node, fx.Node] = {}
    copied_back = []
    for node in graphs.operators(program.graph_module):
        strided = [operand for operand in _operands(node) if not _is_row_major(operand)]
        if not strided or _takes_any_layout(node):
            continue
        for operand in strided:
            if operand not in row_major:
                row_major[operand] = graphs.add_copy(node, operand, tuple(sorted(_order(operand))))
            node.replace_input_with(operand, row_major[operand])
        orders = {result: _order(result) for result in graphs.tensor_results(node)}
        if node.kwargs.get("memory_format"):
            node.update_kwarg("memory_format", torch.contiguous_format)
        if "unbacked_bindings" not in node.meta:  # Tracing it again would rename its size.
            graphs.retrace(node)
        for result, order in orders.items():
            if order in _CHANNELS_LAST and _is_row_major(result):
                copied_back.append(graphs.pass_through(result, graphs.CLONE, dim_order=list(order)))
                row_major[copied_back[-1]] = result
    for copy in copied_back:
        if not copy.users:
            copy.graph.erase_node(copy)


def _takes_any_layout(node: fx.Node) -> bool:
    """Any operator but ExecuTorch's own is given what its author would expect."""
    op = exir.unwrap(node.target)
    if not isinstance(op, OpOverload) or op.namespace not in ("aten", "quantized_decomposed"):
        return True
    if not exir.needs_kernel(op) and op is not torch.ops.aten.view_copy.default:
        return True
    tensors = [*_operands(node), *graphs.tensor_results(node)]
    if op is torch.ops.aten.convolution.default:
        return {_order(each) for each in tensors if len(_order(each)) > 1} == {_CHANNELS_LAST[0]}
    if traits.has(node, traits.Trait.POINTWISE):
        return len({(str(each.meta["val"].shape), _order(each)) for each in tensors}) == 1
    return False


def _operands(node: fx.Node) -> list[fx.Node]:
    return [each for each in node.all_input_nodes if isinstance(each.meta.get("val"), Tensor)]


def _order(node: fx.Node) -> tuple[int, ...]:
    return fakes.dim_order(node.meta["val"])


def _is_row_major(node: fx.Node) -> bool:
    return list(order := _order(node)) == sorted(order)
