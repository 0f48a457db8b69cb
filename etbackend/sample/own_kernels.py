"""The calls that the C++ runtime is sure to compute itself, and not pass on to ExecuTorch.

A call that is not here only makes a selective build a little larger than it has to be.
tests/native/test_selective_build.py loads each of these with its kernel left out.
"""

import torch

from etbackend.backend import Node
from etbackend.sample.operators import names

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

_IN_ANY_DTYPE = """
    abs add.Tensor amax amin any any.dim arange.start_step argmax argmin ceil clamp clamp.Tensor
    constant_pad_nd copy cumsum div.Scalar div.Tensor div.Tensor_mode embedding eq.Scalar eq.Tensor
    expand_copy flip floor full full_like ge.Scalar ge.Tensor gelu gt.Scalar gt.Tensor hardtanh
    isinf isnan le.Scalar le.Tensor logical_and logical_not logical_or logical_xor lt.Scalar
    lt.Tensor max max.dim maximum mean mean.dim min min.dim minimum mul.Scalar mul.Tensor ne.Scalar
    ne.Tensor neg permute_copy pow.Tensor_Scalar pow.Tensor_Tensor prod prod.dim_int reciprocal relu
    round rsqrt scalar_tensor select_copy.int sigmoid sign slice_copy.Tensor split_with_sizes_copy
    sqrt squeeze_copy.dims sub.Tensor sum.dim_IntList trunc unfold_copy unsqueeze_copy view_copy
    where.self
"""
IN_ANY_DTYPE = names("aten", _IN_ANY_DTYPE) | names(
    "dim_order_ops", "_clone_dim_order _to_dim_order_copy"
)
IN_FLOAT32 = names(
    "aten",
    """
    _adaptive_avg_pool2d _log_softmax _native_batch_norm_legit_no_training _softmax addmm avg_pool2d
    bmm convolution leaky_relu max_pool2d_with_indices native_group_norm native_layer_norm
    var.correction
    """,
)


def has_own_kernel(node: Node) -> bool:
    values = (*node.inputs, *node.outputs)
    if any(value.is_scalar or value.dtype not in (*_FLOATS, *_INTEGERS) for value in values):
        return False
    if "batch_norm" in node.op and any(value.nbytes for value in node.outputs[1:]):
        return False
    is_float32 = all(value.dtype == torch.float32 for value in (*node.inputs, node.outputs[0]))
    return node.op in IN_ANY_DTYPE or (is_float32 and node.op in IN_FLOAT32)
