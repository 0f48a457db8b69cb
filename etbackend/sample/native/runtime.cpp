// The sample backend's C++ runtime: which kernel runs which operator.

#include "etbackend/fallback.h"
#include "kernels.h"

namespace sample {
namespace {

enum Option {
  kWidensFloats = 1,    // It computes 16-bit floats in float32.
  kWidensIntegers = 2,  // It computes the smaller integers in int64.
  kReadsNumbers = 4,    // Its arguments may be numbers that are known only at run time.
};

struct Entry {
  std::string_view op;
  Kernel* kernel;
  int options = 0;
};

constexpr Entry kKernels[] = {
    {"aten.linear.default", linear, kWidensFloats | kWidensIntegers},
    {"aten.matmul.default", matmul, kWidensFloats | kWidensIntegers},
    {"aten.mm.default", matmul, kWidensFloats | kWidensIntegers},
    {"aten.bmm.default", matmul, kWidensFloats | kWidensIntegers},
    {"aten.addmm.default", addmm, kWidensFloats},
    {"aten.convolution.default", convolution, kWidensFloats},
    {"aten.scaled_dot_product_attention.default", attention, kWidensFloats | kReadsNumbers},

    {"aten.relu.default", activation},
    {"aten.hardtanh.default", activation},
    {"aten.gelu.default", activation, kWidensFloats},
    {"aten.silu.default", silu, kWidensFloats},
    {"aten.sigmoid.default", activation, kWidensFloats},
    {"aten.tanh.default", activation, kWidensFloats},
    {"aten.pow.Tensor_Scalar", activation},
    {"aten.round.decimals", round_decimals, kWidensFloats},
    {"aten.add.Tensor", arithmetic, kReadsNumbers},
    {"aten.add.Scalar", arithmetic, kReadsNumbers},
    {"aten.sub.Tensor", arithmetic, kReadsNumbers},
    {"aten.sub.Scalar", arithmetic, kReadsNumbers},
    {"aten.mul.Tensor", arithmetic, kReadsNumbers},
    {"aten.mul.Scalar", arithmetic, kReadsNumbers},
    {"aten.div.Tensor", arithmetic, kReadsNumbers},
    {"aten.div.Scalar", arithmetic, kReadsNumbers},

    {"aten._softmax.default", softmax, kWidensFloats},
    {"aten.native_layer_norm.default", layer_norm, kWidensFloats | kReadsNumbers},
    {"aten.mean.dim", mean, kWidensFloats},
    {"aten.sort.default", sort, kWidensFloats | kWidensIntegers},
    {"aten.median.default", sort, kWidensFloats | kWidensIntegers},
    {"aten.median.dim", sort, kWidensFloats | kWidensIntegers},
    {"aten.max_pool2d_with_indices.default", max_pool, kWidensFloats},
    {"aten.max_pool3d_with_indices.default", max_pool, kWidensFloats},
    {"aten.adaptive_max_pool2d.default", max_pool, kWidensFloats},
    {"aten.adaptive_max_pool3d.default", max_pool, kWidensFloats},
    {"aten.avg_pool2d.default", average_pool, kWidensFloats},
    {"aten.avg_pool3d.default", average_pool, kWidensFloats},
    {"aten._adaptive_avg_pool2d.default", adaptive_average_pool, kWidensFloats},
    {"aten._adaptive_avg_pool3d.default", adaptive_average_pool, kWidensFloats},

    {"aten.alias_copy.default", same},
    {"aten.clone.default", same},
    {"aten.detach_copy.default", same},
    {"aten.lift_fresh_copy.default", same},
    {"aten._to_copy.default", same},
    {"dim_order_ops._clone_dim_order.default", same},
    {"dim_order_ops._to_dim_order_copy.default", same},
    {"aten.view_copy.default", view, kReadsNumbers},
    {"aten.squeeze_copy.dims", squeeze},
    {"aten.unsqueeze_copy.default", unsqueeze},
    {"aten.permute_copy.default", permute},
    {"aten.expand_copy.default", expand, kReadsNumbers},
    {"aten.slice_copy.Tensor", slice, kReadsNumbers},
    {"aten.split_with_sizes_copy.default", split, kReadsNumbers},
    {"aten.embedding.default", embedding},
    {"aten._embedding_bag.default", embedding_bag, kWidensFloats},

    {"quantized_decomposed.quantize_per_tensor.default", quantize_per_tensor, kWidensFloats},
    {"quantized_decomposed.quantize_per_tensor.tensor", quantize_per_tensor, kWidensFloats},
    {"quantized_decomposed.quantize_per_channel.default", quantize_per_channel, kWidensFloats},
    {"quantized_decomposed.dequantize_per_tensor.default", quantize_per_tensor, kWidensFloats},
    {"quantized_decomposed.dequantize_per_tensor.tensor", quantize_per_tensor, kWidensFloats},
    {"quantized_decomposed.dequantize_per_channel.default", quantize_per_channel, kWidensFloats},
};

bool is_narrow(const Tensor* tensor, int options) {
  if (!tensor || widened(tensor->dtype) == tensor->dtype) return false;
  return options & (widened(tensor->dtype) == DType::Float32 ? kWidensFloats : kWidensIntegers);
}

// Runs the kernel on wide copies of the node's narrow tensors, and narrows the results again.
void lower_widened(Plan& plan, const Node& node, const Entry& entry) {
  Node& wide = plan.variant(node);
  for (Argument& argument : wide.arguments) {
    Tensor* narrow = argument.value;
    if (!is_narrow(narrow, entry.options)) continue;
    argument.value = plan.derived(narrow, "widened", [&] {
      Tensor* result = plan.temporary_like(narrow, widened(narrow->dtype));
      convert(plan, narrow, result);
      return result;
    });
  }
  for (Tensor*& output : wide.outputs) {
    if (is_narrow(output, entry.options))
      output = plan.temporary_like(output, widened(output->dtype));
  }
  if (!entry.kernel(plan, wide)) fall_back(plan, wide);
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (wide.outputs[i] != node.outputs[i] && node.outputs[i]->readers)
      convert(plan, wide.outputs[i], node.outputs[i]);
  }
}

void lower(Plan& plan, const Node& node) {
  const auto* entry = std::find_if(std::begin(kKernels), std::end(kKernels),
                                   [&](const Entry& known) { return known.op == node.op; });
  if (entry == std::end(kKernels)) return fall_back(plan, node);
  bool has_narrow = is_narrow(node.output(), entry->options);
  for (const Tensor* input : node.inputs()) {
    if (input->is_scalar && !(entry->options & kReadsNumbers)) return fall_back(plan, node);
    has_narrow |= is_narrow(input, entry->options);
  }
  if (has_narrow) return lower_widened(plan, node, *entry);
  if (!entry->kernel(plan, node)) fall_back(plan, node);
}

}  // namespace

std::unique_ptr<Delegate> load(std::string_view blob, const Weights& weights) {
  return std::make_unique<Plan>(blob, weights, lower);
}

}  // namespace sample

ETBACKEND_RUNTIME("SampleBackend", sample::load)
