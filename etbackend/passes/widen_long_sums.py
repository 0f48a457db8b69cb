import math

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import exir, pytree
from etbackend._ir import graphs

_CAST = exir.edge_ops.dim_order_ops._to_dim_order_copy.default

# How many terms a sum can have before its rounding shows. Matrix kernels add in blocks.
_MOST_IN_16_BITS, _MOST_IN_32_BITS, _MOST_IN_A_PRODUCT = 8, 4096, 65536

_REDUCTIONS = {"mean", "sum", "var", "var_mean", "_adaptive_avg_pool2d"}
_ALONG_ONE_DIMENSION = {"cumsum", "_softmax", "_log_softmax"}
_PRODUCTS = {"addmm", "bmm", "mm", "convolution"}


def widen_long_sums(program: ExportedProgram) -> None:
    """Run a long sum in a wider dtype. The host adds in the result's, where small terms vanish."""
    for node in graphs.operators(program.graph_module):
        namespace, _, name = graphs.op_name(node).rpartition(".")[0].partition(".")
        if namespace == "aten" and (terms := _terms(node, name)):
            dtype = wide = pytree.tree_leaves(node.meta["val"])[0].dtype
            if dtype.itemsize == 2 and terms > _MOST_IN_16_BITS:
                wide = torch.float32
            if terms > (_MOST_IN_A_PRODUCT if name in _PRODUCTS else _MOST_IN_32_BITS):
                wide = torch.float64
            if dtype.is_floating_point and wide != dtype:
                _compute_in(node, wide, dtype)


def _terms(node: fx.Node, name: str) -> int:
    """Return the most terms that one element of the result adds up, or 0 if it is no sum."""
    if name not in {*_REDUCTIONS, *_ALONG_ONE_DIMENSION, *_PRODUCTS, "avg_pool2d"}:
        return 0
    args = fx.node.map_arg(node.args, lambda arg: arg.meta["val"])
    first, second, *_ = [_shape(arg) if isinstance(arg, Tensor) else arg for arg in args] + [None]  # type: ignore[union-attr]
    if name in _REDUCTIONS:
        result = pytree.tree_leaves(node.meta["val"])[0]
        return math.prod(first) // max(math.prod(_shape(result)), 1)
    if name in _ALONG_ONE_DIMENSION:
        return first[second] if first else 1
    if name == "avg_pool2d":
        return exir.upper_bound(second[0] * second[-1])
    if name == "convolution":
        return math.prod(second[2:]) * max(first[1] // args[-1], 1)
    return (second if name == "addmm" else first)[-1]


def _shape(val: Tensor) -> list[int]:
    return [exir.upper_bound(size) for size in val.shape]


def _compute_in(node: fx.Node, wide: torch.dtype, dtype: torch.dtype) -> None:
    for operand in node.all_input_nodes:
        if isinstance(operand.meta["val"], Tensor):
            node.replace_input_with(operand, graphs.add_call(node, _CAST, operand, dtype=wide))
    if node.kwargs.get("dtype"):
        node.update_kwarg("dtype", wide)
    graphs.retrace(node)
    for result in graphs.tensor_results(node):
        graphs.pass_through(result, _CAST, dtype=dtype)
