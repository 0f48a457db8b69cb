"""The sample's instruction set. A blob can name these operators and nothing else."""


def names(namespace: str, text: str) -> frozenset[str]:
    return frozenset(f"{namespace}.{n if '.' in n else n + '.default'}" for n in text.split())


WHOLE = names("aten", "linear matmul scaled_dot_product_attention silu")
"""Kept undecomposed: they run faster in one piece, and fewer nodes lower faster."""

_ELEMENTWISE = """
    abs acos acosh add.Scalar add.Tensor angle asin asinh atan atan2 atanh bitwise_and.Scalar
    bitwise_and.Tensor bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar bitwise_not
    bitwise_or.Scalar bitwise_or.Tensor bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar
    bitwise_xor.Scalar bitwise_xor.Tensor ceil clamp clamp.Tensor cos cosh div.Scalar
    div.Scalar_mode div.Tensor div.Tensor_mode elu eq.Scalar eq.Tensor erf exp expm1 floor
    floor_divide fmod.Scalar fmod.Tensor ge.Scalar ge.Tensor gelu gt.Scalar gt.Tensor hardtanh isinf
    isnan le.Scalar le.Tensor leaky_relu log log10 log1p log2 logical_and logical_not logical_or
    logical_xor logit lt.Scalar lt.Tensor maximum minimum mul.Scalar mul.Tensor ne.Scalar ne.Tensor
    neg pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor reciprocal relu remainder.Scalar
    remainder.Scalar_Tensor remainder.Tensor round round.decimals rsqrt sigmoid sign sin sinh sqrt
    sub.Scalar sub.Tensor tan tanh trunc where.self
"""
_REDUCTIONS = """
    _log_softmax _softmax amax amin any any.dim any.dims argmax argmin cumsum max max.dim mean
    mean.dim median median.dim min min.dim prod prod.dim_int sort sum.dim_IntList topk
    var.correction var.dim var_mean.correction
"""
_LAYERS = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d _cdist_forward _embedding_bag _fft_c2r _fft_r2c
    _native_batch_norm_legit.no_stats _native_batch_norm_legit_no_training _pdist_forward
    _upsample_bilinear2d_aa adaptive_max_pool2d adaptive_max_pool3d addmm avg_pool2d avg_pool3d bmm
    col2im convolution embedding grid_sampler_2d max_pool2d_with_indices max_pool3d_with_indices mm
    native_dropout native_group_norm native_layer_norm upsample_bilinear2d.vec
    upsample_nearest2d.vec
"""
_GRADIENTS = """
    _adaptive_avg_pool2d_backward avg_pool2d_backward convolution_backward embedding_dense_backward
    max_pool2d_with_indices_backward native_group_norm_backward native_layer_norm_backward
"""
_MOVEMENT = """
    _to_copy alias_copy as_strided_copy cat clone constant_pad_nd copy detach_copy diagonal_copy
    expand_copy flip gather index.Tensor index_put index_select lift_fresh_copy masked_scatter
    permute_copy reflection_pad1d reflection_pad2d reflection_pad3d repeat replication_pad1d
    replication_pad2d replication_pad3d scatter.src scatter.value scatter_add scatter_reduce.two
    select_copy.int select_scatter slice_copy.Tensor slice_scatter split_copy.Tensor
    split_with_sizes_copy squeeze_copy.dim squeeze_copy.dims t_copy transpose_copy.int
    unbind_copy.int unfold_copy unsqueeze_copy view_as_real_copy view_copy
"""
_FACTORIES = """
    arange.start_step empty.memory_format empty_strided fill.Scalar full full_like rand randn
    randperm scalar_tensor
"""
_QUANTIZATION = """
    choose_qparams.tensor dequantize_per_channel dequantize_per_tensor dequantize_per_tensor.tensor
    quantize_per_channel quantize_per_tensor quantize_per_tensor.tensor
"""

CORE = (
    names("aten", _ELEMENTWISE + _REDUCTIONS + _LAYERS + _GRADIENTS + _MOVEMENT + _FACTORIES)
    | names("dim_order_ops", "_clone_dim_order _empty_dim_order _to_dim_order_copy")
    | names("quantized_decomposed", _QUANTIZATION)
)
"""What `to_edge` leaves of a model: the core ATen operators, and quantization."""

_ARITHMETIC_ON_SPECTRA = """
    _fft_c2r _fft_r2c abs add.Scalar add.Tensor angle col2im cumsum div.Scalar div.Tensor eq.Scalar
    eq.Tensor isnan mean mean.dim mul.Scalar mul.Tensor ne.Scalar ne.Tensor neg sub.Scalar
    sub.Tensor sum.dim_IntList where.self
"""
_FILLING = "empty.memory_format empty_strided fill.Scalar full full_like scalar_tensor"

COMPLEX = (
    names("aten", f"{_ARITHMETIC_ON_SPECTRA} {_FILLING} {_MOVEMENT}")
    | {name for name in CORE if name.startswith("dim_order_ops.")}
) - {"aten.scatter_reduce.two"}
"""Those that the C++ runtime runs on complex tensors."""
