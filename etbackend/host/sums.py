"""Sums and norms whose kernels lose precision, or leave their result unwritten."""

import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import fakes, pytree
from etbackend._ir import graphs
from etbackend.host.correction import Case, correction
from etbackend.rewrites import norms
from etbackend.rewrites.tools import MOST_TERMS_IN_FLOAT32

MOST_TERMS_IN_16_BITS = 8
_ADDING_IN_16_BITS = {"avg_pool2d", "convolution", "cumsum", "var", "var_mean"}
_ADDING_ONE_BY_ONE = {"avg_pool2d", "cumsum", "mean", "sum", "var", "var_mean"}
_WITH_A_DTYPE_ARGUMENT = {"cumsum", "sum"}  # So has `mean`, whose kernel then logs every call.


def _adds_many(case: Case) -> bool:
    most = MOST_TERMS_IN_16_BITS if case.result.dtype.itemsize == 2 else MOST_TERMS_IN_FLOAT32
    return case.in_floats and fakes.largest_shape(case.named["mat1"])[-1] > most


def _has_large_windows(case: Case) -> bool:
    given, made = (math.prod(fakes.largest_shape(x)) for x in (case.args[0], case.result))
    return case.in_floats and given > made * MOST_TERMS_IN_FLOAT32


def _is_wider_than_float32(case: Case) -> bool:
    x, dims = case.args[:2]
    is_wider = x.dtype not in (torch.float32, torch.float16, torch.bfloat16) and not x.is_complex()
    return is_wider and x.dtype == case.result.dtype and x.dim() > 0 and len(dims or ()) == 1


# These kernels subtract two sums of squares in float32, which cancel far from zero.
group_norm = correction("native_group_norm.default")(norms.group_norm_by_definition.function)
batch_norm = correction("_native_batch_norm_legit.no_stats")(norms.with_batch_statistics)


@correction("native_layer_norm.default")
def layer_norm(
    x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """It has the same fault, but is common enough to keep its kernel, on centred values."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    weight, bias = (each if each is None else each.to(wide.dtype) for each in (weight, bias))
    mean = wide.mean(list(range(-len(shape), 0)), keepdim=True)
    result, _, scale = torch.native_layer_norm(wide - mean, shape, weight, bias, eps)
    return result.to(x.dtype), mean.to(x.dtype), scale.to(x.dtype)


@correction("_adaptive_avg_pool2d", when=_has_large_windows)
def pool_each_way(x: Tensor, size: list[int]) -> Tensor:
    """The kernel adds a whole window in float32, whatever the dtype."""
    pool = torch.ops.aten._adaptive_avg_pool2d
    return pool(pool(x, [x.shape[-2], size[1]]), size)


@correction("addmm.default", when=_adds_many)
def addmm(bias: Tensor, x: Tensor, other: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """Its kernel adds one by one in the result's dtype, and that of `mm` does not."""
    product = x @ other if alpha == 1 else x @ other * alpha
    return product if beta == 0 else product.add(bias, alpha=beta)


def sum_exactly(x: Tensor, dims: list[int], keepdim: bool = False, **_: object) -> Tensor:
    """Over one dimension the kernel adds even integers and doubles in float32, so give it two."""
    total = x.unsqueeze(0).sum([0, dims[0] % x.dim() + 1], keepdim=keepdim, dtype=x.dtype)
    return total[0] if keepdim else total


exact_sum = correction("sum.dim_IntList", when=_is_wider_than_float32)(sum_exactly)


@correction(
    "mm.default", "bmm.default", when=lambda case: 0 in fakes.largest_shape(case.args[0])[-1:]
)
def empty_product(x: Tensor, other: Tensor) -> Tensor:
    """With nothing to add up, the kernel writes nothing."""
    return x.new_zeros([*x.shape[:-1], other.shape[-1]])


@correction("max_pool2d_with_indices_backward.default")
def max_pool_gradient(gradient: Tensor, x: Tensor, *others: Any) -> Tensor:
    """In 1.5 the kernel adds to whatever its result's memory held before."""
    zeros, indices = x.new_zeros(x.shape).flatten(-2), others[-1].flatten(-2)
    return zeros.scatter_add(-1, indices, gradient.flatten(-2)).reshape(x.shape)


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
    shape = fakes.largest_shape(args[0])
    if name == "cumsum":
        return shape[args[1]] if shape else 1
    if name == "avg_pool2d":
        return fakes.upper_bound(args[1][0] * args[1][-1])
    if name == "convolution":
        kernel, groups = fakes.largest_shape(args[1])[2:], args[-1]
        return math.prod(kernel) * shape[1] // groups
    return math.prod(shape) // max(math.prod(fakes.largest_shape(result)), 1)


def _compute_in(node: fx.Node, name: str, wide: torch.dtype, dtype: torch.dtype) -> None:
    if name in _WITH_A_DTYPE_ARGUMENT or node.kwargs.get("dtype"):
        node.update_kwarg("dtype", wide)
    else:
        for operand in node.all_input_nodes:
            if isinstance(operand.meta["val"], Tensor):
                cast = graphs.add_call(node, graphs.CAST, operand, dtype=wide)
                node.replace_input_with(operand, cast)
    graphs.retrace(node)
    for result in graphs.tensor_results(node):
        graphs.pass_through(result, graphs.CAST, dtype=dtype)
