import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import exir, pytree
from etbackend._ir import graphs
from etbackend.host.sums import MOST_TERMS_IN_16_BITS, MOST_TERMS_IN_FLOAT32

_ADDING_IN_16_BITS = {"avg_pool2d", "convolution", "cumsum", "var", "var_mean"}
_ADDING_ONE_BY_ONE = {"avg_pool2d", "cumsum", "mean", "sum", "var", "var_mean"}
_WITH_A_DTYPE_ARGUMENT = {"cumsum", "sum"}  # So has `mean`, whose kernel then logs every call.


def widen_long_sums(program: ExportedProgram) -> None:
    """Run a long sum in a wider dtype. The host adds in the result's, where small terms vanish."""
    for node in graphs.operators(program.graph_module):
        name = graphs.op_name(node).rpartition(".")[0].removeprefix("aten.")
        if name not in _ADDING_IN_16_BITS | _ADDING_ONE_BY_ONE:
            continue
        result = pytree.tree_leaves(node.meta["val"])[0]
        if not result.is_floating_point() or result.dtype == torch.float64:
            continue
        terms, has_16_bits = _terms(node, name, result), result.dtype.itemsize == 2
        if name in _ADDING_ONE_BY_ONE and terms > MOST_TERMS_IN_FLOAT32:
            _compute_in(node, name, torch.float64, result.dtype)
        elif name in _ADDING_IN_16_BITS and has_16_bits and terms > MOST_TERMS_IN_16_BITS:
            _compute_in(node, name, torch.float32, result.dtype)


def _terms(node: fx.Node, name: str, result: Tensor) -> int:
    """Return the most terms that one element of the result adds up."""
    args: Any = fx.node.map_arg(node.args, lambda arg: arg.meta["val"])
    shape = exir.largest_shape(args[0])
    if name == "cumsum":
        return shape[args[1]] if shape else 1
    if name == "avg_pool2d":
        return exir.upper_bound(args[1][0] * args[1][-1])
    if name == "convolution":
        kernel, groups = exir.largest_shape(args[1])[2:], args[-1]
        return math.prod(kernel) * shape[1] // groups
    return math.prod(shape) // max(math.prod(exir.largest_shape(result)), 1)


def _compute_in(node: fx.Node, name: str, wide: torch.dtype, dtype: torch.dtype) -> None:
    if name in _WITH_A_DTYPE_ARGUMENT or node.kwargs.get("dtype"):
        node.update_kwarg("dtype", wide)
    else:
        for operand in node.all_input_nodes:
            if isinstance(operand.meta["val"], Tensor):
                node.replace_input_with(
                    operand, graphs.add_call(node, graphs.CAST, operand, dtype=wide)
                )
    graphs.retrace(node)
    for result in graphs.tensor_results(node):
        graphs.pass_through(result, graphs.CAST, dtype=dtype)
