// Activations and arithmetic in float32, on the vector loops. pointwise.cpp has the other dtypes.
// Both keep their input's layout, so an image stays channels-last.

#include <cmath>

#include "kernels.h"

namespace sample {
namespace {

// A float32 operand, or a constant number of another dtype as one. Null for anything else.
Tensor* operand(Plan& plan, const Argument& argument) {
  Tensor* tensor = plan.as_tensor(argument, DType::Float32);
  if (tensor->dtype == DType::Float32) return tensor;
  if (!tensor->is_constant || tensor->rank() || tensor->dtype != DType::Int64) return nullptr;
  Argument number;
  number.kind = Argument::kInt;
  number.as_int = *tensor->data<int64_t>();
  return plan.as_tensor(number, DType::Float32);
}

}  // namespace

bool activation(Plan& plan, const Node& node) {
  const std::optional<Activation> function = activation_of(node);
  if (!function) return false;
  Tensor *in = node[0].tensor(), *out = node.output();
  keep_layout(in, out);
  plan.step({in}, {out}, [=, &simd = choose_simd(), threads = Threads()] {
    out->resize(in->sizes);
    each_chunk(threads, in->numel(), [&](int64_t first, int64_t count) {
      simd.activate(*function, in->data<float>() + first, out->data<float>() + first, count);
    });
  });
  return true;
}

bool round_decimals(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *out = node.output();
  const int64_t decimals = node[1].integer();
  return with_type<float, double>({in, out}, [&](auto zero) {
    using T = decltype(zero);
    keep_layout(in, out);
    plan.step({in}, {out}, [=, scale = T(std::pow(10.0, std::abs(decimals)))] {
      out->resize(in->sizes);
      std::transform(in->data<T>(), in->data<T>() + in->numel(), out->data<T>(), [=](T x) {
        return decimals < 0 ? std::nearbyint(x / scale) * scale : std::nearbyint(x * scale) / scale;
      });
    });
  });
}

bool arithmetic(Plan& plan, const Node& node) {
  const std::string_view name = node.op.substr(5, 3);
  const Arithmetic kind = name == "add"   ? Arithmetic::kAdd
                          : name == "sub" ? Arithmetic::kSubtract
                          : name == "mul" ? Arithmetic::kMultiply
                                          : Arithmetic::kDivide;
  const bool has_alpha = kind == Arithmetic::kAdd || kind == Arithmetic::kSubtract;
  Tensor* out = node.output();
  if (out->dtype != DType::Float32) return false;
  if (has_alpha && (!node[2].is_fixed() || node[2].real() != 1)) return false;
  Tensor *left = operand(plan, node[0]), *right = operand(plan, node[1]);
  if (!left || !right) return false;

  // With the result's order, each operand's innermost step is 0 or 1.
  const Tensor* model = left->bound == out->bound ? left : right;
  const bool ranks_agree = left->rank() == right->rank() || !left->rank() || !right->rank();
  if (model->bound == out->bound && ranks_agree) out->order = model->order;
  for (Tensor** side : {&left, &right}) {
    *side =
        (*side)->rank() == out->rank() ? plan.in_order(*side, out->order) : plan.row_major(*side);
  }
  plan.step({left, right}, {out}, [=, &simd = choose_simd(), threads = Threads()] {
    out->resize(broadcast(left->sizes, right->sizes));
    const Walk walk(out->sizes, out->order,
                    {out->strides(), broadcast_strides(left->sizes, left->strides(), out->sizes),
                     broadcast_strides(right->sizes, right->strides(), out->sizes)});
    const int64_t left_step = walk.steps()[1], right_step = walk.steps()[2];
    walk.each_run([&](const Walk::Offsets& at) {
      each_chunk(threads, walk.length(), [&](int64_t first, int64_t count) {
        simd.combine(kind, left->data<float>() + at[1] + first * left_step, left_step,
                     right->data<float>() + at[2] + first * right_step, right_step,
                     out->data<float>() + at[0] + first, count);
      });
    });
  });
  return true;
}

}  // namespace sample
