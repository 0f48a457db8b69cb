// A tensor seen as lines: the elements that a reduction, a scan or a softmax takes together.

#pragma once

#include "kernels.h"

namespace sample {

class Lines {
 public:
  // A line runs along `dims`, which count from either end. A tensor of no dimensions is one line.
  Lines(Plan& plan, Tensor* source, const Dims& dims) {
    const int rank = source->rank();
    for (int64_t dim : dims) along_ |= 1u << Dims::iota(std::max(rank, 1)).position(dim);
    Dims across, along;
    for (int dim = 0; dim < rank; ++dim) (runs_along(dim) ? along : across).push_back(dim);
    tensor_ = plan.in_order(source, across + along);
  }

  // The source, laid out with one whole line after another.
  Tensor* tensor() const { return tensor_; }

  int64_t count() const { return reduced_shape(false).product(); }

  int64_t length() const {
    int64_t result = 1;
    for (int dim = 0; dim < tensor_->rank(); ++dim) {
      if (runs_along(dim)) result *= tensor_->sizes[dim];
    }
    return result;
  }

  // The shape that has one element for each line.
  Dims reduced_shape(bool keep_dims) const {
    Dims shape;
    for (int dim = 0; dim < tensor_->rank(); ++dim) {
      if (keep_dims || !runs_along(dim)) shape.push_back(runs_along(dim) ? 1 : tensor_->sizes[dim]);
    }
    return shape;
  }

 private:
  bool runs_along(int dim) const { return along_ >> dim & 1; }

  Tensor* tensor_;
  uint32_t along_ = 0;
};

// Calls `run(row)` for each of `rows` rows of this length, on several threads.
template <class Run>
void each_row(const Threads& threads, int64_t rows, int64_t length, const Run& run) {
  constexpr int64_t kRows = 16;
  threads.each(divide_up(rows, kRows), 8.0 * rows * length, [&](int64_t, int64_t task) {
    for (int64_t row = task * kRows; row < std::min(rows, (task + 1) * kRows); ++row) run(row);
  });
}

// Both return false if every element is minus infinity, which gives NaNs. `out` may be `in`.
inline bool softmax_row(const Simd& simd, const float* in, float* out, int64_t count) {
  return simd.softmax(in, out, count);
}

inline bool softmax_row(const Simd&, const double* in, double* out, int64_t count) {
  double peak = -kInfinity, total = 0;
  for (int64_t i = 0; i < count; ++i) peak = larger(peak, in[i]);
  for (int64_t i = 0; i < count; ++i) total += out[i] = std::exp(in[i] - peak);
  for (int64_t i = 0; i < count; ++i) out[i] /= total;
  return peak != -kInfinity;
}

}  // namespace sample
