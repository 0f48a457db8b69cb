"""Plain PyTorch for the calls that ExecuTorch's own kernels get wrong.

`etbackend check host --suite opinfo` finds them. Each function takes its operator's arguments.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from etbackend._compat import exir, pytree
from etbackend._ir import graphs
from etbackend._ir.workarounds import (
    complex_numbers,
    padding,
    resizing,
    rounding,
    special_values,
    sums,
)
from etbackend._ir.workarounds.sums import MOST_TERMS_IN_16_BITS, MOST_TERMS_IN_FLOAT32

Workaround = Callable[..., Any]
_FLOAT32_OR_LESS = (torch.float32, torch.float16, torch.bfloat16)


def for_node(node: fx.Node) -> Workaround | None:
    """Return what the host should compute in place of `node`, if its kernel would be wrong."""
    name, result = graphs.op_name(node), pytree.tree_leaves([node.meta.get("val"), None])[0]
    if name in _ALWAYS or not isinstance(result, Tensor) or not name.startswith("aten."):
        return _ALWAYS.get(name)
    family = graphs.family(node)
    if family == "div" and node.kwargs.get("rounding_mode"):
        family = f"{node.kwargs['rounding_mode']}_divide"
    args: Any = fx.node.map_arg(node.args, lambda arg: arg.meta.get("val"))
    if family == "constant_pad_nd" and not exir.PADDING_CROPS:
        return padding.crop_and_pad if any(map(exir.may_be_negative, args[1])) else None
    if any(isinstance(x, Tensor) and x.is_complex() for x in (result, *args)):
        return _ON_COMPLEX_NUMBERS.get(family)
    if family in ("upsample_bilinear2d", "_upsample_bilinear2d_aa"):
        return _for_resizing(family.endswith("_aa"), args, result)
    if family in ("mm", "bmm"):
        return sums.empty_product if exir.largest_shape(args[0])[-1] == 0 else None
    if family == "sum" and args[0].dtype == result.dtype and result.dtype not in _FLOAT32_OR_LESS:
        return sums.sum_exactly if args[0].dim() and args[1:] and len(args[1] or ()) == 1 else None
    if result.is_floating_point():
        return _for_floats(family, args, result) or _for_special_values(family, args)
    return _for_integers(family, args, result)


def needs_no_kernel(node: fx.Node) -> bool:
    """Whether its workaround does without the operator's own kernel. Most others still call it."""
    return for_node(node) in _ON_COMPLEX_NUMBERS.values()


def _for_floats(family: str, args: Any, result: Tensor) -> Workaround | None:
    if family == "trunc_divide" and result.dtype.itemsize == 2 and isinstance(args[1], Tensor):
        return rounding.trunc_divide_halves if math.prod(exir.largest_shape(args[1])) > 1 else None
    if (
        family == "div"
        and _are_wide_and_alike(args)
        and math.prod(exir.largest_shape(args[1])) == 1
    ):
        return special_values.divide
    if family == "addmm":
        most = MOST_TERMS_IN_16_BITS if result.dtype.itemsize == 2 else MOST_TERMS_IN_FLOAT32
        return sums.addmm if exir.largest_shape(args[1])[-1] > most else None
    if family == "_adaptive_avg_pool2d":
        given, made = (math.prod(exir.largest_shape(x)) for x in (args[0], result))
        return sums.pool_each_way if given > made * MOST_TERMS_IN_FLOAT32 else None
    return None


def _are_wide_and_alike(args: Any) -> bool:
    dtypes = {getattr(arg, "dtype", None) for arg in args}
    return dtypes in ({torch.float32}, {torch.float64})


def _for_special_values(family: str, args: Any) -> Workaround | None:
    if family == "floor_divide" and isinstance(args[1], Tensor):
        return special_values.floor_divide
    if family == "_pdist_forward" and args[1:] and args[1] in (0, math.inf):
        return special_values.pdist
    if family == "_cdist_forward" and args[2] == 0:
        return special_values.cdist
    if family == "native_dropout" and args[1] and args[2] is not False:
        return special_values.dropout
    if family == "_log_softmax" and not args[0].dim():
        return special_values.log_softmax_of_one
    if family == "max_pool2d_with_indices":
        return special_values.max_pool
    return special_values.sign if family == "sign" else None


def _for_integers(family: str, args: Any, result: Tensor) -> Workaround | None:
    if result.dtype == torch.int64 and family in _IN_DOUBLES:
        return _IN_DOUBLES[family]
    if "shift" in family and isinstance(args[1], int) and 0 <= args[1] < rounding.bits(result):
        return None
    if family == "arange" and args[1:] and any(isinstance(each, float) for each in args):
        return rounding.whole_range
    if family == "bucketize" and isinstance(args[0], Tensor) and args[0].is_floating_point():
        return special_values.bucketize
    return _ON_INTEGERS.get(family)


def _for_resizing(antialias: bool, args: Any, result: Tensor) -> Workaround | None:
    def factors_in(given: Any) -> list[Any]:
        """One overload takes a list of factors, and the other takes them one by one."""
        return [*pytree.tree_leaves(given), None, None][:2]

    x, factors = args[0], factors_in(args[3:])
    sizes = zip(x.shape[2:], result.shape[2:], strict=True)
    resizes_both = all(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    is_plain = resizes_both and x.dtype == torch.float32 and factors.count(None) != 1
    if x.is_floating_point() and (is_plain or not antialias):
        return None
    taps = resizing.most_taps(x, result, factors, antialias)
    resize = functools.partial(resizing.resize, antialias=antialias, most_taps=taps)

    def workaround(x: Tensor, sizes: Any, align_corners: bool, *factors: Any) -> Tensor:
        return resize(x, sizes, align_corners, factors_in(factors))

    return workaround


_ALWAYS: dict[str, Workaround] = {
    "aten.native_group_norm.default": sums.group_norm,
    "aten.native_layer_norm.default": sums.layer_norm,
    "aten._native_batch_norm_legit.no_stats": sums.batch_norm,
    "aten.max_pool2d_with_indices_backward.default": sums.max_pool_gradient,
    "quantized_decomposed.choose_qparams.tensor": rounding.choose_qparams,
    "quantized_decomposed.choose_qparams_per_token_asymmetric.default": exir.per_token_qparams,
}
_ON_INTEGERS: dict[str, Workaround] = {
    "pow": rounding.power,
    "remainder": rounding.remainder,
    "bitwise_left_shift": rounding.shift_left,
    "bitwise_right_shift": rounding.shift_right,
    "ceil": rounding.already_whole,
    "floor": rounding.already_whole,
    "round": rounding.already_whole,
    "trunc": rounding.already_whole,
}
# These kernels compute in float64, which holds 53 bits.
_IN_DOUBLES: dict[str, Workaround] = {"fmod": rounding.fmod, "trunc_divide": rounding.trunc_divide}
_ON_COMPLEX_NUMBERS: dict[str, Workaround] = {
    "abs": complex_numbers.magnitude,
    "add": complex_numbers.add,
    "complex": complex_numbers.from_parts,
    "div": complex_numbers.div,
    "exp": complex_numbers.exp,
    "mul": complex_numbers.mul,
    "polar": complex_numbers.polar,
    "sub": complex_numbers.sub,
    "view_as_complex_copy": complex_numbers.from_pairs,
}
