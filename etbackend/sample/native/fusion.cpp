// Finds what can be done as part of the matrix product before it.
//
// Fusing at load, rather than with @pattern, keeps the blob and the Python runtime simple.

#include "kernels.h"

namespace sample {
namespace {

bool is_like(const Tensor* one, const Tensor* other) {
  return one->dtype == other->dtype && one->bound == other->bound && one->dynamic == other->dynamic;
}

// What `node` adds to `out`, if that has the same shape and has been computed already.
Tensor* residual_of(const Node& node, const Tensor* out) {
  if (node.op != "aten.add.Tensor" || !node[2].is_fixed() || node[2].real() != 1) return nullptr;
  if (!node[0].is_tensor() || !node[1].is_tensor()) return nullptr;
  Tensor* other = node[0].tensor() == out ? node[1].tensor() : node[0].tensor();
  return other->storage && is_like(other, out) && is_like(node.output(), out) ? other : nullptr;
}

}  // namespace

std::optional<Activation> activation_of(const Node& node) {
  const Plan::Tensors inputs = node.inputs();
  if (inputs.size() != 1 || !node[0].is_tensor()) return {};
  if (!all_are(DType::Float32, {inputs[0], node.output()})) return {};
  if (node.op == "aten.relu.default") return Activation{Activation::kClamp, 0};
  if (node.op == "aten.hardtanh.default") {
    return Activation{Activation::kClamp, float(node[1].real()), float(node[2].real())};
  }
  if (node.op == "aten.gelu.default") {
    return Activation{node[1].text() == "tanh" ? Activation::kGeluTanh : Activation::kGelu};
  }
  if (node.op == "aten.silu.default") return Activation{Activation::kSilu};
  if (node.op == "aten.sigmoid.default") return Activation{Activation::kSigmoid};
  if (node.op == "aten.tanh.default") return Activation{Activation::kTanh};
  if (node.op == "aten.pow.Tensor_Scalar") {
    if (node[1].real() == 2) return Activation{Activation::kSquare};
    if (node[1].real() == 3) return Activation{Activation::kCube};
  }
  return {};
}

Epilogue fuse_epilogue(Plan& plan, Tensor* out, const Dims& order) {
  Epilogue epilogue = {out};
  const Node* next = out->dtype == DType::Float32 ? plan.sole_reader(out) : nullptr;
  if (Tensor* residual = next ? residual_of(*next, out) : nullptr) {
    plan.absorb(*next);
    epilogue = {next->output(), plan.in_order(residual, order)};
    next = plan.sole_reader(epilogue.out);
  }
  if (const auto activation = next ? activation_of(*next) : std::nullopt) {
    plan.absorb(*next);
    epilogue.out = next->output();
    epilogue.activation = *activation;
  }
  require(epilogue.out->rank() == order.size(), "its result must have rank ", order.size());
  epilogue.out->order = order;
  return epilogue;
}

const Node* fuse_batch_norm(Plan& plan, Tensor* out) {
  const Node* next = plan.sole_reader(out);
  if (!next || next->op != "aten._native_batch_norm_legit_no_training.default") return nullptr;
  const Node& norm = *next;
  if (norm[0].tensor() != out || !is_like(norm.output(), out)) return nullptr;
  if (norm.output(1)->readers || norm.output(2)->readers) return nullptr;
  for (const Tensor* input : norm.inputs()) {
    const bool is_per_channel =
        input->dtype == DType::Float32 && input->bound == Dims{out->bound[1]};
    if (input != out && !(input->is_constant && is_per_channel)) return nullptr;
  }
  plan.absorb(norm);
  return next;
}

}  // namespace sample
