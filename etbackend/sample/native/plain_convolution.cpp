// Convolution as plain loops: for the dtypes that the matrix kernel lacks, and for the gradient.

#include "filter.h"

namespace sample {
namespace {

// A convolution in one call, whose images are channels-last.
struct Terms {
  // The stride is the node's argument `first`.
  Terms(const Node& node, int first, const Tensor& in, const Tensor& weight)
      : filter(weight.sizes, node[first + 3].flag(), node[first + 5].integer(1)),
        window(convolution_window(node, first, in, weight)),
        shape(Dims{in.sizes[0], filter.channels()} + window.get(&Axis::out)) {
    require(in.sizes[1] == filter.groups * filter.inputs, "its input has other channels");
  }

  // Calls `visit(in, weight, out)` with the three indices of each term. `in` is -1 in the padding.
  template <class Visit>
  void each(Visit visit) const {
    const int64_t channels = filter.channels(), pixels = shape.product() / channels;
    for (int64_t pixel = 0; pixel < pixels; ++pixel) {
      int64_t tap = -1;
      each_tap(window, filter.transposed, pixel, [&](int64_t from) {
        tap += 1;
        if (from < 0 && filter.transposed) return;
        for (int64_t channel = 0; channel < channels; ++channel) {
          const int64_t group = channel / filter.outputs, output = channel % filter.outputs;
          for (int64_t input = 0; input < filter.inputs; ++input) {
            visit(from < 0 ? -1 : (from * filter.groups + group) * filter.inputs + input,
                  filter.index(group, output, input, tap), pixel * channels + channel);
          }
        }
      });
    }
  }

  Filter filter;
  Window window;
  Dims shape;  // The result's.
};

Dims image_order(const Tensor* image, const Tensor* weight) {
  const int rank = image->rank();
  require(rank >= 3 && rank <= 5 && weight->rank() == rank, "its ranks are wrong");
  return channels_last(rank, rank - 2);
}

}  // namespace

bool plain_convolution(Plan& plan, const Node& node) {
  Tensor *bias = node[2].optional_tensor(), *out = node.output();
  const std::initializer_list<const Tensor*> tensors = {node[0].tensor(), node[1].tensor(), bias,
                                                        out};
  return with_type<float, double, int64_t>(tensors, [&](auto zero) {
    using T = decltype(zero);
    Tensor* weight = plan.row_major(node[1].tensor());
    Tensor* in = plan.in_order(node[0].tensor(), image_order(node[0].tensor(), weight));
    keep_layout(in, out);
    plan.step({in, weight, bias}, {out}, [=, &node] {
      const Terms terms(node, 3, *in, *weight);
      const int64_t channels = terms.filter.channels();
      require(!bias || bias->numel() == channels, "its bias has another length");
      const T *x = in->data<T>(), *w = weight->data<T>();
      T* y = cleared<T>(out, terms.shape);
      for (int64_t at = 0, end = bias ? out->numel() : 0; at < end; at += channels) {
        std::copy_n(bias->data<T>(), channels, y + at);
      }
      terms.each([=](int64_t i, int64_t k, int64_t o) {
        y[o] = plus(y[o], times(i < 0 ? 0 : x[i], w[k]));
      });
    });
  });
}

bool convolution_gradient(Plan& plan, const Node& node) {
  const std::array<Tensor*, 3> results = wanted_gradients(node);
  Tensor *of_in = results[0], *of_weight = results[1], *of_bias = results[2];
  Tensor *of_out = node[0].tensor(), *in = node[1].tensor(), *weight = node[2].tensor();
  if (!all_are(DType::Float64, {of_out, in, weight, of_in, of_weight, of_bias})) return false;
  in = plan.in_order(in, image_order(in, weight));
  of_out = plan.in_order(of_out, in->order);
  weight = plan.row_major(weight);
  if (of_in) keep_layout(in, of_in);
  plan.step({of_out, in, weight}, node.outputs, [=, &node] {
    const Terms terms(node, 4, *in, *weight);
    const int64_t channels = terms.filter.channels();
    require(of_out->sizes == terms.shape, "its gradient must have the shape ", terms.shape);
    const double *dy = of_out->data<double>(), *x = in->data<double>(), *w = weight->data<double>();
    double *dx = cleared<double>(of_in, in->sizes), *dw = cleared<double>(of_weight, weight->sizes);
    if (double* db = cleared<double>(of_bias, {channels})) {
      for (int64_t o = 0, end = of_out->numel(); o < end; ++o) db[o % channels] += dy[o];
    }
    terms.each([=](int64_t i, int64_t k, int64_t o) {
      if (dx && i >= 0) dx[i] += dy[o] * w[k];
      if (dw) dw[k] += dy[o] * (i < 0 ? 0 : x[i]);
    });
  });
  return true;
}

}  // namespace sample
