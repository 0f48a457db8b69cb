// Activations and arithmetic. They keep their input's layout, so an image stays channels-last.

#include <cmath>

#include "kernels.h"

namespace sample {
namespace {

constexpr int64_t kChunk = 16384;  // Elements in one thread's task.

// Calls `run(first, count)` on pieces of a long row.
template <class Run>
void each_chunk(const Threads& threads, int64_t count, const Run& run) {
  threads.each(divide_up(count, kChunk), 4.0 * count, [&](int64_t, int64_t chunk) {
    run(chunk * kChunk, std::min(kChunk, count - chunk * kChunk));
  });
}

void keep_layout(const Tensor* in, Tensor* out) {
  require(in->rank() == out->rank(), "its result must have rank ", in->rank());
  out->order = in->order;
}

// A plain loop, for the few functions that have neither a vector kernel nor one in ExecuTorch.
template <class Function>
bool add_map(Plan& plan, const Node& node, Function function) {
  Tensor *in = node[0].tensor(), *out = node.output();
  if (!all_are(DType::Float32, {in, out}) && !all_are(DType::Float64, {in, out})) return false;
  keep_layout(in, out);
  plan.step({in}, {out}, [=] {
    out->resize(in->sizes);
    auto map = [&](auto* from, auto* to) {
      std::transform(from, from + in->numel(), to, function);
    };
    if (in->dtype == DType::Float32) return map(in->data<float>(), out->data<float>());
    map(in->data<double>(), out->data<double>());
  });
  return true;
}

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

bool silu(Plan& plan, const Node& node) {
  return activation(plan, node) ||
         add_map(plan, node, [](auto x) { return x / (1 + std::exp(-x)); });
}

bool round_decimals(Plan& plan, const Node& node) {
  const int64_t decimals = node[1].integer();
  return add_map(plan, node, [decimals, power = std::pow(10.0, std::abs(decimals))](auto x) {
    const decltype(x) scale = power;
    return decimals < 0 ? std::nearbyint(x / scale) * scale : std::nearbyint(x * scale) / scale;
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
