// Softmax, layer norm and mean, over the last dimensions.

#include "kernels.h"

namespace sample {
namespace {

// Calls `run(row, length)` for each row, which is the last `dims` dimensions of `in`.
template <class Run>
void each_row(const Threads& threads, const Tensor& in, int dims, const Run& run) {
  constexpr int64_t kRows = 16;
  const int64_t rows = in.sizes.slice(0, in.rank() - dims).product();
  const int64_t length = in.sizes.slice(in.rank() - dims, in.rank()).product();
  threads.each(divide_up(rows, kRows), 8.0 * in.numel(), [&](int64_t, int64_t task) {
    for (int64_t row = task * kRows; row < std::min(rows, (task + 1) * kRows); ++row)
      run(row, length);
  });
}

Dims reduced(const Tensor& in, int dims, bool keep) {
  return in.sizes.slice(0, in.rank() - dims) + Dims::filled(keep ? dims : 0, 1);
}

}  // namespace

bool softmax(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *out = node.output();
  if (!all_are(DType::Float32, {in, out}) || !in->rank()) return false;
  if (in->bound.position(node[1].integer()) != in->rank() - 1) return false;
  in = plan.row_major(in);
  plan.step({in}, {out}, [=, &simd = choose_simd(), threads = Threads()] {
    out->resize(in->sizes);
    each_row(threads, *in, 1, [&](int64_t row, int64_t length) {
      simd.softmax(in->data<float>() + row * length, out->data<float>() + row * length, length);
    });
  });
  return true;
}

bool layer_norm(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *weight = node[2].optional_tensor(),
         *bias = node[3].optional_tensor();
  Tensor *out = node.output(0), *means = node.output(1), *scales = node.output(2);
  if (!all_are(DType::Float32, {in, weight, bias, out, means, scales})) return false;
  for (Tensor** tensor : {&in, &weight, &bias}) *tensor = plan.row_major(*tensor);
  plan.step({in, weight, bias}, {out, means, scales},
            [=, &node, &simd = choose_simd(), threads = Threads()] {
              const Dims shape = node[1].integers();
              for (const Tensor* given : {weight, bias}) {
                require(!given || given->sizes == shape, "its weight and bias must have the shape ",
                        shape);
              }
              require(in->sizes.slice(in->rank() - shape.size(), in->rank()) == shape, in->sizes,
                      " does not end in ", shape);
              out->resize(in->sizes);
              for (Tensor* moment : {means, scales})
                moment->resize(reduced(*in, shape.size(), true));
              const float epsilon = node[4].real();
              each_row(threads, *in, shape.size(), [&](int64_t row, int64_t length) {
                const Moments moments = simd.normalize(
                    in->data<float>() + row * length, data_or_null<float>(weight),
                    data_or_null<float>(bias), epsilon, out->data<float>() + row * length, length);
                means->data<float>()[row] = moments.mean;
                scales->data<float>()[row] = moments.inverse_deviation;
              });
            });
  return true;
}

bool mean(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *out = node.output();
  if (!all_are(DType::Float32, {in, out}) || node[1].is_none() || !in->rank()) return false;
  const Dims dims = node[1].integers();
  uint32_t chosen = 0;
  for (int64_t dim : dims) chosen |= 1u << (in->rank() - 1 - in->bound.position(dim));
  if (!chosen || chosen != (1u << dims.size()) - 1) return false;
  in = plan.row_major(in);
  plan.step({in}, {out}, [=, &node, &simd = choose_simd(), threads = Threads()] {
    out->resize(reduced(*in, dims.size(), node[2].flag()));
    each_row(threads, *in, dims.size(), [&](int64_t row, int64_t length) {
      out->data<float>()[row] = simd.sum(in->data<float>() + row * length, length) / length;
    });
  });
  return true;
}

}  // namespace sample
