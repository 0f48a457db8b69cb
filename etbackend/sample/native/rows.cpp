// Softmax along any dimension, and layer norm in float32, on the vector loops.

#include "lines.h"

namespace sample {
namespace {

// The largest probability never underflows, so its logarithm gives all the others.
template <class T>
void take_logarithms(const T* in, T* probabilities, int64_t count) {
  const int64_t top = std::max_element(in, in + count) - in;
  const T peak = in[top], shift = std::log(probabilities[top]);
  for (int64_t i = 0; i < count; ++i) probabilities[i] = in[i] - peak + shift;
}

}  // namespace

bool softmax(Plan& plan, const Node& node) {
  Tensor* out = node.output();
  const bool is_log = node.op == "aten._log_softmax.default";
  return with_type<float, double>({node[0].tensor(), out}, [&](auto zero) {
    using T = decltype(zero);
    const Lines lines(plan, node[0].tensor(), {node[1].integer()});
    Tensor* in = lines.tensor();
    keep_layout(in, out);
    plan.step({in}, {out}, [=, &simd = choose_simd(), threads = Threads()] {
      out->resize(in->sizes);
      const int64_t length = lines.length();
      each_row(threads, length ? lines.count() : 0, length, [&](int64_t row) {
        T *scores = in->data<T>() + row * length, *results = out->data<T>() + row * length;
        softmax_row(simd, scores, results, length);
        if (is_log) take_logarithms(scores, results, length);
      });
    });
  });
}

bool layer_norm(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *weight = node[2].optional_tensor(),
         *bias = node[3].optional_tensor();
  Tensor *out = node.output(0), *means = node.output(1), *scales = node.output(2);
  if (!all_are(DType::Float32, {in, weight, bias, out, means, scales}))
    return normalization(plan, node);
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
              const Dims rows = in->sizes.slice(0, in->rank() - shape.size());
              for (Tensor* moment : {means, scales})
                moment->resize(rows + Dims::filled(shape.size(), 1));
              const int64_t length = shape.product();
              const float epsilon = node[4].real();
              each_row(threads, rows.product(), length, [&](int64_t row) {
                const Moments moments = simd.normalize(
                    in->data<float>() + row * length, data_or_null<float>(weight),
                    data_or_null<float>(bias), epsilon, out->data<float>() + row * length, length);
                means->data<float>()[row] = length ? moments.mean : 0;
                scales->data<float>()[row] = moments.inverse_deviation;
              });
            });
  return true;
}

}  // namespace sample
