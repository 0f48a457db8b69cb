// Operators that make up their elements. None runs at load, where a large mask would be kept for
// good, and a random one would be drawn once.

#include <cmath>
#include <numeric>
#include <random>

#include "kernels.h"

namespace sample {
namespace {

std::mt19937 seeded_generator() { return std::mt19937(std::random_device()()); }

}  // namespace

bool arange(Plan& plan, const Node& node) {
  Tensor* out = node.output();
  if (!is_convertible(out->dtype)) return false;
  // For an integer result, PyTorch drops the fractions of the start and the step before it counts.
  const DType dtype = is_integral(out->dtype) ? DType::Int64 : DType::Float64;
  Tensor *start = as_dtype(plan, node[0], dtype), *step = as_dtype(plan, node[2], dtype);
  require(!start->rank() && !step->rank(), "its start and its step must be numbers");
  plan.step_every_call({start, step, node[1].value}, {out}, [=, &node] {
    if (out->dynamic) {
      const double count = std::ceil((node[1].real() - node[0].real()) / node[2].real());
      require(count >= 0 && count <= kMaxElements, "its step does not lead to its end");
      out->resize({int64_t(count)});
    }
    auto fill = [&](auto first, auto stride) {
      for (int64_t i = 0, end = out->numel(); i < end; ++i) {
        store_element(*out, i, plus(first, times(stride, decltype(first)(i))));
      }
    };
    if (dtype == DType::Int64) return fill(*start->data<int64_t>(), *step->data<int64_t>());
    fill(*start->data<double>(), *step->data<double>());
  });
  return true;
}

// The first argument is a shape or a tensor of that shape, except in scalar_tensor.
bool full(Plan& plan, const Node& node) {
  Tensor* out = node.output();
  if (!is_convertible(out->dtype)) return false;
  const bool is_single = node.op == "aten.scalar_tensor.default";
  Tensor* model = node[0].is_tensor() ? node[0].tensor() : nullptr;
  Tensor* filler = as_dtype(plan, node[is_single ? 0 : 1], out->dtype);
  require(!filler->rank(), "its value must be a number");
  plan.step_every_call({model, filler}, {out}, [=, &node] {
    out->resize(is_single ? Dims() : model ? model->sizes : node[0].integers(0));
    fill_with(*out, *filler);
  });
  return true;
}

bool randperm(Plan& plan, const Node& node) {
  Tensor* out = node.output();
  Tensor* order = plan.temporary_like(out, DType::Int64);
  plan.step_every_call({}, {order}, [=, &node, random = seeded_generator()]() mutable {
    order->resize({node[0].integer(0)});
    int64_t *first = order->data<int64_t>(), *last = first + order->numel();
    std::iota(first, last, 0);
    std::shuffle(first, last, random);
  });
  convert(plan, order, out);
  return true;
}

// It multiplies by its mask, so a NaN that is dropped stays NaN.
bool dropout(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *out = node.output(0), *mask = node.output(1);
  require(mask->dtype == DType::Bool, "its mask must be bool");
  return with_type<float, double>({in, out}, [&](auto zero) {
    using T = decltype(zero);
    for (Tensor* result : {out, mask}) keep_layout(in, result);
    plan.step_every_call({in}, {out, mask}, [=, &node, random = seeded_generator()]() mutable {
      const double p = node[2].is_none() || node[2].flag() ? node[1].real() : 0;
      require(p >= 0 && p <= 1, "its probability must be between 0 and 1");
      for (Tensor* result : {out, mask}) result->resize(in->sizes);
      std::bernoulli_distribution keeps(1 - p);
      const T scale = p < 1 ? 1 / (1 - p) : 0;
      for (int64_t i = 0, end = in->numel(); i < end; ++i) {
        const bool is_kept = mask->data<bool>()[i] = p == 0 || keeps(random);
        out->data<T>()[i] = in->data<T>()[i] * (is_kept ? scale : 0);
      }
    });
  });
}

}  // namespace sample
