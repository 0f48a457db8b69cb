// What ExecuTorch's kernels take. The registry has their names but not their types.
//
// There is one letter for each argument of the operator's schema. Lower case also admits None.
//
//   T tensor     L list of tensors     O list of tensors or None    G float32 tensor
//   I integer    A list of integers    N positive integer    P list of those
//   D dimension of the first tensor    X list of such dimensions
//   F float      R list of floats      B bool     M list of bools
//   S number     W string              Y dtype
//   1 to 4: a tensor of at least that rank, where the kernel would abort on less
//   - the kernel does not take it      0 the kernel gets None

#include <sstream>

#include "etbackend/fallback.h"

namespace etbackend {
namespace {

struct Group {
  const char* arguments;
  int results;
  // The kernel of "abs" is "abs.out", and that of "eq.Scalar" is "eq.Scalar_out", unless "="
  // follows.
  const char* operators;
};

constexpr Group kGroups[] = {
    {"T", 1,
     "abs acos acosh alias_copy any=any.all_out asin asinh atan atanh bitwise_not ceil cos cosh "
     "detach_copy erf exp expm1 floor isinf isnan lift_fresh_copy log log10 log1p log2 logical_not "
     "max=max.unary_out min=min.unary_out neg reciprocal relu round rsqrt sigmoid sign sin sinh "
     "sqrt t_copy tan tanh trunc view_as_real_copy"},
    {"TT", 1,
     "atan2 bitwise_and.Tensor bitwise_left_shift.Tensor bitwise_or.Tensor "
     "bitwise_right_shift.Tensor bitwise_xor.Tensor bmm div.Tensor=div.out eq.Tensor floor_divide "
     "fmod.Tensor ge.Tensor gt.Tensor le.Tensor logical_and logical_or logical_xor lt.Tensor "
     "maximum minimum mm mul.Tensor=mul.out ne.Tensor pow.Tensor_Tensor remainder.Tensor"},
    {"TS", 1,
     "bitwise_and.Scalar bitwise_left_shift.Tensor_Scalar bitwise_or.Scalar "
     "bitwise_right_shift.Tensor_Scalar bitwise_xor.Scalar div.Scalar eq.Scalar fill.Scalar "
     "fmod.Scalar ge.Scalar gt.Scalar le.Scalar leaky_relu lt.Scalar mul.Scalar ne.Scalar "
     "pow.Tensor_Scalar remainder.Scalar"},
    {"ST", 1, "pow.Scalar"},
    {"TSS", 1, "add.Scalar hardtanh sub.Scalar"},
    {"TTS", 1, "add.Tensor=add.out sub.Tensor=sub.out"},
    {"TTT", 1, "masked_scatter where.self"},
    {"Tss", 1, "clamp"},
    {"Ttt", 1, "clamp.Tensor"},
    {"TSw", 1, "div.Scalar_mode"},
    {"TTw", 1, "div.Tensor_mode=div.out_mode"},
    {"TSSS", 1, "elu"},
    {"TW", 1, "gelu"},
    {"Tf", 1, "logit"},

    // Reductions.
    {"TDB", 1, "_log_softmax _softmax any.dim=any.out"},
    {"TXB", 1, "amax amin"},
    {"TxB", 1, "any.dims"},
    {"TdB", 1, "argmax argmin"},
    {"TDy", 1, "cumsum"},
    {"TDB", 2, "max.dim=max.dim_max min.dim=min.dim_min"},
    {"Ty", 1, "mean=mean.dtype_out prod"},
    {"TxBy", 1, "mean.dim=mean.out sum.dim_IntList=sum.IntList_out"},
    {"TDBy", 1, "prod.dim_int=prod.int_out"},
    {"TIDBB", 2, "topk=topk.values"},
    {"TxsB", 1, "var.correction"},
    {"TxBB", 1, "var.dim=var.out"},

    // Layers.
    {"3P", 1, "_adaptive_avg_pool2d"},
    {"22Fi", 1, "_cdist_forward"},
    {"1XII", 1, "_fft_c2r"},
    {"1XIB", 1, "_fft_r2c"},
    {"2ttBFF", 3, "_native_batch_norm_legit.no_stats"},
    {"2tt11FF", 3, "_native_batch_norm_legit_no_training"},
    {"2F", 1, "_pdist_forward"},
    {"4PBff", 1, "_upsample_bilinear2d_aa"},
    {"T22SS", 1, "addmm"},
    {"3PPABBi", 1, "avg_pool2d"},
    {"33tPAPBAN", 1, "convolution"},
    {"333aPAPBANM", 3, "convolution_backward"},
    {"2TIBB", 1, "embedding"},
    {"44IIB", 1, "grid_sampler_2d"},
    {"3PPAPB", 2, "max_pool2d_with_indices"},
    {"33PPAPB3", 1, "max_pool2d_with_indices_backward=max_pool2d_with_indices_backward.grad_input"},
    {"TFb", 2, "native_dropout"},
    {"2ttIIINF", 3, "native_group_norm"},
    {"1AttF", 3, "native_layer_norm"},
    {"4pBr", 1, "upsample_bilinear2d.vec"},
    {"4pr", 1, "upsample_nearest2d.vec"},

    // Movement. The plan chooses layouts, so a memory format is not passed on.
    {"T----B0", 1, "_to_copy dim_order_ops._to_dim_order_copy=_to_copy.out"},
    {"T0", 1, "clone"},
    {"T-0", 1, "dim_order_ops._clone_dim_order=clone.out"},
    {"TAAi", 1, "as_strided_copy"},
    {"LI", 1, "cat"},
    {"TAS", 1, "constant_pad_nd"},
    {"TTB", 1, "copy"},
    {"2IDD", 1, "diagonal_copy"},
    {"TAB", 1, "expand_copy"},
    {"TX", 1, "flip permute_copy squeeze_copy.dims"},
    {"TDTB", 1, "gather"},
    {"TO", 1, "index.Tensor"},
    {"TOTB", 1, "index_put"},
    {"TDT", 1, "index_select"},
    {"TA", 1,
     "reflection_pad1d reflection_pad2d reflection_pad3d repeat replication_pad1d "
     "replication_pad2d replication_pad3d view_copy"},
    {"TDTT", 1, "scatter.src scatter_add"},
    {"TDTS", 1, "scatter.value"},
    {"1DI", 1, "select_copy.int"},
    {"1TDI", 1, "select_scatter"},
    {"1DiiN", 1, "slice_copy.Tensor"},
    {"11DiiN", 1, "slice_scatter"},
    {"TID", 0, "split_copy.Tensor"},
    {"TAD", 0, "split_with_sizes_copy"},
    {"TD", 1, "squeeze_copy.dim"},
    {"TDD", 1, "transpose_copy.int"},
    {"TD", 0, "unbind_copy.int"},
    {"TDIN", 1, "unfold_copy"},
    {"TI", 1, "unsqueeze_copy"},

    // Factories, which take their dtype from the result.
    {"SSS----", 1, "arange.start_step=arange.start_out"},
    {"A----0", 1, "empty.memory_format=empty.out dim_order_ops._empty_dim_order=empty.out"},
    {"A0----", 1, "empty_strided=empty.out"},
    {"AS----", 1, "full"},
    {"TS----0", 1, "full_like"},
    {"A----", 1, "rand randn"},
    {"S----", 1, "scalar_tensor"},

    {"GIIFY", 2,
     "quantized_decomposed.choose_qparams.tensor=quantized_decomposed::choose_qparams.Tensor_out"},
};

std::map<std::string, Signature, std::less<>> expand_groups() {
  std::map<std::string, Signature, std::less<>> table;
  for (const Group& group : kGroups) {
    std::istringstream words(group.operators);
    for (std::string word; words >> word;) {
      const size_t equals = word.find('=');
      std::string op = word.substr(0, equals);
      std::string kernel = op + (op.find('.') == op.npos ? ".out" : "_out");
      if (equals != word.npos) kernel = word.substr(equals + 1);
      if (kernel.find("::") == kernel.npos) kernel = "aten::" + kernel;
      table[full_operator_name(op)] = {kernel, group.arguments, group.results};
    }
  }
  return table;
}

}  // namespace

std::string full_operator_name(std::string name) {
  const std::string space = name.substr(0, name.find('.'));
  if (space != "dim_order_ops" && space != "quantized_decomposed" && space != "etbackend") {
    name = "aten." + name;
  }
  if (std::count(name.begin(), name.end(), '.') == 1) name += ".default";
  return name;
}

const Signature* find_signature(std::string_view op) {
  static const auto table = expand_groups();
  const auto found = table.find(op);
  return found == table.end() ? nullptr : &found->second;
}

}  // namespace etbackend
