import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import exir, pytree
from etbackend._ir import graphs
from etbackend._ir.workarounds import LONG_SUM

_CAST = exir.edge_ops.dim_order_ops._to_dim_order_copy.default

# How many terms a sum can have before its rounding shows. Matrix kernels add in blocks.
_MOST_IN_16_BITS, _MOST_IN_A_PRODUCT = 8, 65536

_REDUCTIONS = {"mean", "sum", "var", "var_mean"}
_ALONG_ONE_DIMENSION = {"cumsum", "_softmax", "_log_softmax"}
_PRODUCTS = {"addmm", "bmm", "mm", "convolution"}
_SUMS = {*_REDUCTIONS, *_ALONG_ONE_DIMENSION, *_PRODUCTS, "avg_pool2d"}


def widen_long_sums(program: ExportedProgram) -> None:
    """Run a long sum in a wider dtype. The host adds in the result's, where small terms vanish."""
    for node in graphs.operators(program.graph_module):
        name = graphs.op_name(node).rpartition(".")[0].removeprefix("aten.")
        if name not in _SUMS:
            continue
        result = pytree.tree_leaves(node.meta["val"])[0]
        terms, wide = _terms(node, name, result), result.dtype
        if wide.itemsize == 2 and terms > _MOST_IN_16_BITS:
            wide = torch.float32
        if terms > (_MOST_IN_A_PRODUCT if name in _PRODUCTS else LONG_SUM):
            wide = torch.float64
        if result.is_floating_point() and wide != result.dtype:
            _compute_in(node, wide, result.dtype)


def _terms(node: fx.Node, name: str, result: Tensor) -> int:
    """Return the most terms that one element of the result adds up."""
    args: Any = fx.node.map_arg(node.args, lambda arg: arg.meta["val"])
    shape = exir.largest_shape(args[1] if name == "addmm" else args[0])
    if name in _REDUCTIONS:
        return math.prod(shape) // max(math.prod(exir.largest_shape(result)), 1)
    if name in _ALONG_ONE_DIMENSION:
        return shape[args[1]] if shape else 1
    if name == "avg_pool2d":
        return exir.upper_bound(args[1][0] * args[1][-1])
    if name == "convolution":
        kernel, groups = exir.largest_shape(args[1])[2:], args[-1]
        return math.prod(kernel) * shape[1] // groups
    return shape[-1]


def _compute_in(node: fx.Node, wide: torch.dtype, dtype: torch.dtype) -> None:
    for operand in node.all_input_nodes:
        if isinstance(operand.meta["val"], Tensor):
            node.replace_input_with(operand, graphs.add_call(node, _CAST, operand, dtype=wide))
    if node.kwargs.get("dtype"):
        node.update_kwarg("dtype", wide)
    graphs.retrace(node)
    for result in graphs.tensor_results(node):
        graphs.pass_through(result, _CAST, dtype=dtype)
