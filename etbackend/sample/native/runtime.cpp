// The sample backend's C++ runtime: which kernel runs which operator.

#include <sstream>

#include "etbackend/events.h"
#include "etbackend/fallback.h"
#include "kernels.h"

namespace sample {
namespace {

enum Option {
  kWidensFloats = 1,    // It computes 16-bit floats in float32.
  kWidensIntegers = 2,  // It computes bools and the smaller integers in int64.
  kWidens = kWidensFloats | kWidensIntegers,
  kInFloat64 = 4,           // It computes every float in float64.
  kByParts = 8,             // It can take the real and the imaginary parts one after the other.
  kNeedsFixedNumbers = 16,  // Its kernel cannot take a number that is known only at run time.
};

// The operators are named without "aten." and without ".default".
struct Entry {
  Kernel* kernel;  // Null for ExecuTorch's own.
  int options;
  const char* operators;
};

// An operator that is not here, or that its kernel leaves, goes to `pointwise` and then to
// ExecuTorch.
constexpr Entry kKernels[] = {
    {linear, kWidens, "linear"},
    {matmul, kWidens, "matmul mm bmm"},
    {addmm, kWidens | kNeedsFixedNumbers, "addmm"},
    {packed_linear, kWidensFloats, "etbackend.packed_linear"},
    {packed_embedding, kWidensFloats, "etbackend.packed_embedding"},
    {convolution, kWidens, "convolution"},
    {attention, kWidensFloats, "scaled_dot_product_attention"},

    {activation, 0, "relu hardtanh pow.Tensor_Scalar"},
    {activation, kWidensFloats, "gelu silu sigmoid tanh"},
    {round_decimals, kWidensFloats | kNeedsFixedNumbers, "round.decimals"},
    {arithmetic, 0,
     "add.Tensor add.Scalar sub.Tensor sub.Scalar mul.Tensor mul.Scalar div.Tensor div.Scalar"},
    {nullptr, kWidensFloats,
     "acos acosh asin asinh atan atanh cos cosh elu erf exp expm1 log log10 log1p log2 sin sinh "
     "tan"},

    {sum, 0, "sum.dim_IntList mean mean.dim"},
    {prod, 0, "prod prod.dim_int"},
    {variance, 0, "var.correction var.dim var_mean.correction"},
    {any, 0, "any any.dim any.dims"},
    {extreme, 0, "amax amin argmax argmin max max.dim min min.dim"},
    {cumsum, kByParts, "cumsum"},
    {sort, kWidens, "sort median median.dim"},
    {softmax, kWidensFloats, "_softmax _log_softmax"},

    {layer_norm, kWidensFloats, "native_layer_norm"},
    {normalization, kWidensFloats, "native_group_norm _native_batch_norm_legit.no_stats"},
    {batch_norm, kWidensFloats, "_native_batch_norm_legit_no_training"},
    {max_pool, kWidens,
     "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d"},
    {average_pool, kWidens, "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d"},
    {resize_bilinear, 0, "_upsample_bilinear2d_aa"},
    {resize_bilinear, kWidensFloats, "upsample_bilinear2d.vec"},
    {nullptr, kWidensFloats, "grid_sampler_2d"},
    {two_sided_spectrum, 0, "_fft_r2c"},
    {cdist, kWidensFloats, "_cdist_forward"},
    {pdist, kWidensFloats, "_pdist_forward"},
    {embedding, 0, "embedding"},
    {embedding_bag, kWidensFloats, "_embedding_bag"},

    {convolution_gradient, kInFloat64, "convolution_backward"},
    {normalization_gradient, kInFloat64, "native_group_norm_backward native_layer_norm_backward"},
    {max_pool_gradient, kWidensFloats, "max_pool2d_with_indices_backward"},
    {average_pool, kWidensFloats, "avg_pool2d_backward _adaptive_avg_pool2d_backward"},
    {embedding_gradient, kWidensFloats, "embedding_dense_backward"},

    {same, 0,
     "alias_copy clone detach_copy lift_fresh_copy _to_copy dim_order_ops._clone_dim_order "
     "dim_order_ops._to_dim_order_copy"},
    {copy_into, 0, "copy"},
    {view_as_real, 0, "view_as_real_copy"},
    {view, 0, "view_copy"},
    {squeeze, 0, "squeeze_copy.dims"},
    {unsqueeze, kNeedsFixedNumbers, "unsqueeze_copy"},
    {permute, kNeedsFixedNumbers, "permute_copy"},
    {expand, 0, "expand_copy"},
    {slice, 0, "slice_copy.Tensor"},
    {split, 0, "split_with_sizes_copy"},
    {select_one, 0, "select_copy.int"},
    {unfold, 0, "unfold_copy"},
    {flip, 0, "flip"},
    {pad, 0, "constant_pad_nd"},
    {gather, 0, "gather"},
    {scatter, 0, "scatter.src scatter.value"},
    {scatter_reduce, kWidens | kByParts, "scatter_add"},
    {scatter_reduce, kWidens, "scatter_reduce.two"},
    {col2im, kWidens | kByParts, "col2im"},
    {update_cache, kByParts, "index_put"},
    {nullptr, kByParts,
     "as_strided_copy diagonal_copy index.Tensor index_select masked_scatter "
     "reflection_pad1d reflection_pad2d reflection_pad3d repeat replication_pad1d "
     "replication_pad2d replication_pad3d select_scatter slice_scatter split_copy.Tensor "
     "unbind_copy.int"},
    {arange, 0, "arange.start_step"},
    {full, 0, "full full_like fill.Scalar scalar_tensor"},
    {randperm, 0, "randperm"},
    {dropout, kWidensFloats, "native_dropout"},

    {quantize_per_tensor, kWidensFloats,
     "quantized_decomposed.quantize_per_tensor quantized_decomposed.quantize_per_tensor.tensor "
     "quantized_decomposed.dequantize_per_tensor "
     "quantized_decomposed.dequantize_per_tensor.tensor"},
    {quantize_per_channel, kWidensFloats,
     "quantized_decomposed.quantize_per_channel quantized_decomposed.dequantize_per_channel"},
    {choose_qparams, 0, "quantized_decomposed.choose_qparams.tensor"},
};

Entry find_entry(std::string_view op) {
  static const auto table = [] {
    std::map<std::string, Entry, std::less<>> entries;
    for (const Entry& entry : kKernels) {
      std::istringstream names(entry.operators);
      for (std::string name; names >> name;) entries[full_operator_name(name)] = entry;
    }
    return entries;
  }();
  const auto found = table.find(op);
  return found == table.end() ? Entry{} : found->second;
}

// The dtype in which a kernel with these options gets a tensor.
DType working_dtype(const Tensor* tensor, int options) {
  const DType dtype = tensor->dtype;
  if (tensor->is_scalar) return dtype;
  if (options & kInFloat64 && is_float(dtype)) return DType::Float64;
  if (options & kWidensFloats && is_float(dtype)) return widened(dtype);
  if (options & kWidensIntegers && is_integral(dtype)) return DType::Int64;
  return dtype;
}

void add_kernel(Plan& plan, const Node& node, const Entry& entry) {
  const Plan::Tensors inputs = node.inputs();
  const bool reads_number =
      std::any_of(inputs.begin(), inputs.end(), [](Tensor* input) { return input->is_scalar; });
  const bool can_try = entry.kernel && !(reads_number && entry.options & kNeedsFixedNumbers);
  if (can_try && entry.kernel(plan, node)) return;
  if (!pointwise(plan, node)) fall_back(plan, node);
}

// Runs the kernel on its working dtypes, and gives the results their own dtypes again.
void add_in_working_dtypes(Plan& plan, const Node& node, const Entry& entry) {
  Node& working = plan.variant(node);
  for (Argument& argument : working.arguments) {
    Tensor* given = argument.value;
    if (given) argument.value = as_dtype(plan, given, working_dtype(given, entry.options));
  }
  for (Tensor*& output : working.outputs) {
    const DType dtype = working_dtype(output, entry.options);
    if (dtype == output->dtype) continue;
    const int64_t readers = output->readers;
    output = plan.temporary_like(output, dtype);
    output->readers = readers;  // A kernel may leave out a result that has none.
  }
  add_kernel(plan, working, entry);
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (working.outputs[i] == node.outputs[i] || !node.outputs[i]->readers) continue;
    convert(plan, working.outputs[i], node.outputs[i]);
  }
}

void lower(Plan& plan, const Node& node) {
  auto is_empty = [](const Tensor* tensor) { return !tensor->dynamic && !tensor->numel(); };
  if (std::all_of(node.outputs.begin(), node.outputs.end(), is_empty)) {
    return plan.step({}, node.outputs, [] {});
  }
  const Entry entry = find_entry(node.op);
  if (entry.options & kByParts && is_complex(node.output()->dtype) &&
      is_complex(node[0].tensor()->dtype)) {
    return lower_by_parts(plan, node, lower);
  }
  bool changes_dtypes = false;
  for (const Plan::Tensors& tensors : {node.inputs(), node.outputs}) {
    for (const Tensor* tensor : tensors) {
      changes_dtypes |= working_dtype(tensor, entry.options) != tensor->dtype;
    }
  }
  (changes_dtypes ? add_in_working_dtypes : add_kernel)(plan, node, entry);
}

}  // namespace

std::unique_ptr<Delegate> load(std::string_view blob, const Weights& weights) {
  return std::make_unique<Plan>(blob, weights, lower);
}

// While values are logged it does not fuse, so that each operator has one.
static std::unique_ptr<Delegate> load_for(std::string_view blob, const Weights& weights,
                                          const runtime_core::LoadContext& context) {
  const bool fuses = !logs_values(context.init_context().event_tracer());
  return std::make_unique<Plan>(blob, weights, lower, fuses, &context);
}

}  // namespace sample

ETBACKEND_RUNTIME("SampleBackend", sample::load_for)
