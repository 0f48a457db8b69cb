// cdist and pdist: the p-norms of the differences between rows.

#include <cmath>

#include "matrix.h"

namespace sample {
namespace {

// With an infinite `p`, PyTorch's cdist passes over a NaN, and its pdist does not.
template <bool kSkipsNaN, class T>
double distance_between(const T* x, const T* y, int64_t count, double p) {
  double total = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double gap = std::abs(double(x[i]) - y[i]);
    if (std::isinf(p)) {
      if (!kSkipsNaN || !std::isnan(gap)) total = larger(total, gap);
    } else if (p == 0) {
      total += gap > 0 ? 1 : gap;  // It counts the differences, and keeps a NaN.
    } else {
      total += p == 1 ? gap : p == 2 ? gap * gap : std::pow(gap, p);
    }
  }
  return p == 0 || std::isinf(p) ? total : std::pow(total, 1 / p);
}

}  // namespace

bool cdist(Plan& plan, const Node& node) {
  Tensor *a = plan.row_major(node[0].tensor()), *b = plan.row_major(node[1].tensor());
  Tensor* out = node.output();
  return with_type<float, double>({a, b, out}, [&](auto zero) {
    using T = decltype(zero);
    plan.step({a, b}, {out}, [=, &node] {
      const int64_t rows = a->sizes[-2], columns = b->sizes[-2], width = a->sizes[-1];
      require(b->sizes[-1] == width, "the rows of ", a->sizes, " and ", b->sizes, " differ");
      const Dims a_batch = a->sizes.slice(0, a->rank() - 2),
                 b_batch = b->sizes.slice(0, b->rank() - 2);
      const Dims batch = broadcast(a_batch, b_batch);
      const Dims a_strides = batch_strides(a_batch, batch),
                 b_strides = batch_strides(b_batch, batch);
      out->resize(batch + Dims{rows, columns});
      const double p = node[2].real();
      T* result = out->data<T>();
      for (int64_t row = 0, end = batch.product() * rows; row < end; ++row) {
        const int64_t matrix = row / rows;
        const T* x =
            a->data<T>() + (batch_offset(matrix, batch, a_strides) * rows + row % rows) * width;
        const T* y = b->data<T>() + batch_offset(matrix, batch, b_strides) * columns * width;
        for (int64_t i = 0; i < columns; ++i)
          *result++ = distance_between<true>(x, y + i * width, width, p);
      }
    });
  });
}

bool pdist(Plan& plan, const Node& node) {
  Tensor *in = plan.row_major(node[0].tensor()), *out = node.output();
  require(in->rank() == 2, "its input must be a matrix");
  return with_type<float, double>({in, out}, [&](auto zero) {
    using T = decltype(zero);
    plan.step({in}, {out}, [=, &node] {
      const int64_t rows = in->sizes[0], width = in->sizes[1];
      out->resize({rows * (rows - 1) / 2});
      const double p = node[1].real();
      T *x = in->data<T>(), *result = out->data<T>();
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t j = i + 1; j < rows; ++j) {
          *result++ = distance_between<false>(x + i * width, x + j * width, width, p);
        }
      }
    });
  });
}

}  // namespace sample
