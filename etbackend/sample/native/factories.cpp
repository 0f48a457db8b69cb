// arange and randperm. Neither runs at load: what follows from an arange can be a large mask.

#include <cmath>
#include <numeric>
#include <random>

#include "kernels.h"

namespace sample {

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

bool randperm(Plan& plan, const Node& node) {
  Tensor* out = node.output();
  Tensor* order = plan.temporary_like(out, DType::Int64);
  plan.step_every_call({}, {order},
                       [=, &node, random = std::mt19937(std::random_device()())]() mutable {
                         order->resize({node[0].integer(0)});
                         int64_t *first = order->data<int64_t>(), *last = first + order->numel();
                         std::iota(first, last, 0);
                         std::shuffle(first, last, random);
                       });
  convert(plan, order, out);
  return true;
}

}  // namespace sample
