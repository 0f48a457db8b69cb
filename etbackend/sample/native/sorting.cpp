// sort and median, for which ExecuTorch has no kernels.

#include <numeric>

#include "kernels.h"

namespace sample {
namespace {

// Sorts each line along `dim`. A median keeps only the middle of it, or its first NaN.
template <class T>
void sort_lines(const Tensor& in, int dim, bool descending, bool median, int64_t* order,
                Tensor& values, Tensor* indices) {
  const int64_t length = dim < 0 ? in.numel() : in.sizes[dim], kept = median ? 1 : length;
  const int64_t stride = dim < 0 ? 1 : in.strides()[dim];
  require(length || !median, "it has no elements");
  for (int64_t line = 0, lines = length ? in.numel() / length : 0; line < lines; ++line) {
    const T* source = in.data<T>() + line / stride * stride * length + line % stride;
    auto is_nan = [&](int64_t i) { return source[i * stride] != source[i * stride]; };
    auto less = [&](int64_t i, int64_t j) {
      return source[i * stride] < source[j * stride] || (is_nan(j) && !is_nan(i));
    };
    std::iota(order, order + length, 0);
    std::sort(order, order + length, [&](int64_t i, int64_t j) {
      return less(i, j) ? !descending : less(j, i) ? descending : i < j;
    });
    const int64_t* first = median ? std::find_if(order, order + length, is_nan) : order;
    if (first == order + length) first = order + (length - 1) / 2;
    for (int64_t i = 0; i < kept; ++i) {
      const int64_t at = (line / stride * kept + i) * stride + line % stride;
      values.data<T>()[at] = source[first[i] * stride];
      if (indices) indices->data<int64_t>()[at] = first[i];
    }
  }
}

}  // namespace

bool sort(Plan& plan, const Node& node) {
  const bool median = node.op != "aten.sort.default", whole = node.op == "aten.median.default";
  Tensor *values = node.output(0), *indices = whole ? nullptr : node.output(1);
  auto* run = values->dtype == DType::Float32   ? sort_lines<float>
              : values->dtype == DType::Float64 ? sort_lines<double>
              : values->dtype == DType::Int64   ? sort_lines<int64_t>
                                                : nullptr;
  if (!run || node[0].tensor()->dtype != values->dtype || !all_are(DType::Int64, {indices})) {
    return false;
  }
  Tensor* in = plan.row_major(node[0].tensor());
  const int dim = whole || !in->rank() ? -1 : in->bound.position(node[1].integer());
  const bool flag = !whole && node[2].flag();  // `descending`, or a median's `keepdim`.
  Tensor* order = plan.temporary(DType::Int64, {dim < 0 ? in->bound.product() : in->bound[dim]});
  plan.step({in}, {values, indices, order}, [=] {
    Dims shape = dim < 0 ? Dims() : in->sizes;
    if (median && dim >= 0) {
      shape = shape.slice(0, dim) + Dims::filled(flag, 1) + shape.slice(dim + 1, in->rank());
    }
    values->resize(shape);
    if (indices) indices->resize(shape);
    run(*in, dim, flag && !median, median, order->data<int64_t>(), *values, indices);
  });
  return true;
}

}  // namespace sample
