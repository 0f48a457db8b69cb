// Group, batch and layer norm, and the gradients of two of them.
//
// Each one normalizes rows of its input. They differ in what a row is and in which weights it has.

#include <cmath>

#include "lines.h"

namespace sample {
namespace {

// A row is `channels` runs of `run` elements, and each run has one weight. The rows take turns
// among `groups` sets of weights.
struct NormRows {
  Dims moments;  // The shape that has one element for each row.
  int64_t groups, channels, run;

  int64_t count() const { return moments.product(); }
  int64_t length() const { return channels * run; }

  // Calls `visit(element, weight)` with both indices, for each element of a row.
  template <class Visit>
  void each(int64_t row, Visit visit) const {
    for (int64_t channel = 0; channel < channels; ++channel) {
      const int64_t first = (row * channels + channel) * run;
      const int64_t weight = row % groups * channels + channel;
      for (int64_t i = first; i < first + run; ++i) visit(i, weight);
    }
  }

  void check_weight(const Tensor* weight) const {
    require(!weight || weight->numel() == groups * channels, "its weight or bias must have ",
            groups * channels, " elements");
  }
};

NormRows layer_rows(const Dims& sizes, const Dims& normalized) {
  const int leading = sizes.size() - normalized.size();
  require(sizes.slice(leading, sizes.size()) == normalized, sizes, " does not end in ", normalized);
  return {sizes.slice(0, leading) + Dims::filled(normalized.size(), 1), 1, normalized.product(), 1};
}

NormRows group_rows(const Dims& sizes, int64_t groups) {
  require(sizes[1] % groups == 0, "its channels do not make ", groups, " groups");
  return {{sizes[0], groups}, groups, sizes[1] / groups, sizes.slice(2, sizes.size()).product()};
}

// The input has its channels outermost.
NormRows batch_rows(const Dims& sizes) {
  return {{sizes[1]}, sizes[1], 1, sizes[0] * sizes.slice(2, sizes.size()).product()};
}

// The sum of `term(i)` for `i` below `count`, in four parts so that the additions overlap.
template <class Term>
double sum_of_terms(int64_t count, Term term) {
  double parts[4] = {};
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    for (int part = 0; part < 4; ++part) parts[part] += term(i + part);
  }
  for (; i < count; ++i) parts[0] += term(i);
  return parts[0] + parts[1] + parts[2] + parts[3];
}

bool is_layer_norm(const Node& node) { return node.op.find("layer") != node.op.npos; }

}  // namespace

bool normalization(Plan& plan, const Node& node) {
  const bool is_layer = is_layer_norm(node), is_batch = node.op.find("batch") != node.op.npos;
  Tensor *in = node[0].tensor(), *weight = plan.row_major(node[1 + is_layer].optional_tensor());
  Tensor* bias = plan.row_major(node[2 + is_layer].optional_tensor());
  Tensor *out = node.output(0), *means = node.output(1), *scales = node.output(2);
  if (is_batch && !node[3].flag()) return false;
  return with_type<float, double>({in, weight, bias, out, means, scales}, [&](auto zero) {
    using T = decltype(zero);
    Dims order = Dims::iota(in->rank());
    if (is_batch) std::swap(order[0], order[1]);
    in = plan.in_order(in, order);
    keep_layout(in, out);
    plan.step({in, weight, bias}, {out, means, scales}, [=, &node, threads = Threads()] {
      const NormRows rows = is_layer   ? layer_rows(in->sizes, node[1].integers())
                            : is_batch ? batch_rows(in->sizes)
                                       : group_rows(in->sizes, node[6].integer(1));
      for (const Tensor* given : {weight, bias}) rows.check_weight(given);
      for (Tensor* moment : {means, scales}) moment->resize(rows.moments);
      out->resize(in->sizes);
      const double epsilon = node.arguments.back().real();
      const int64_t length = rows.length();
      const T *x = in->data<T>(), *w = data_or_null<T>(weight), *b = data_or_null<T>(bias);
      T* y = out->data<T>();
      each_row(threads, rows.count(), length, [&](int64_t row) {
        const T* start = x + row * length;
        const double total = sum_of_terms(length, [=](int64_t i) { return start[i]; });
        const double mean = length ? total / length : 0;
        const double squares =
            sum_of_terms(length, [=](int64_t i) { return (start[i] - mean) * (start[i] - mean); });
        const double scale = 1 / std::sqrt(squares / length + epsilon);
        rows.each(row, [=](int64_t i, int64_t k) {
          y[i] = (x[i] - mean) * scale * (w ? w[k] : 1) + (b ? b[k] : 0);
        });
        means->data<T>()[row] = mean;
        scales->data<T>()[row] = scale;
      });
    });
  });
}

// With stored statistics, each channel has one scale and one shift. The later results are empty.
bool batch_norm(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *out = node.output();
  Tensor *weight = node[1].optional_tensor(), *bias = node[2].optional_tensor();
  Tensor *means = node[3].tensor(), *variances = node[4].tensor();
  if (node.output(1)->numel() || node.output(2)->numel()) return false;
  return with_type<float, double>({in, weight, bias, means, variances, out}, [&](auto zero) {
    using T = decltype(zero);
    in = plan.row_major(in);
    plan.step({in, weight, bias, means, variances}, node.outputs, [=, &node] {
      const NormRows rows = group_rows(in->sizes, std::max<int64_t>(in->sizes[1], 1));
      for (const Tensor* given : {weight, bias, means, variances}) rows.check_weight(given);
      out->resize(in->sizes);
      const double epsilon = node[6].real();
      const T *x = in->data<T>(), *w = data_or_null<T>(weight), *b = data_or_null<T>(bias);
      T* y = out->data<T>();
      for (int64_t row = 0, count = in->numel() ? rows.count() : 0; row < count; ++row) {
        const int64_t c = row % rows.groups;
        const double scale = (w ? w[c] : 1) / std::sqrt(variances->data<T>()[c] + epsilon);
        const double shift = (b ? b[c] : 0) - means->data<T>()[c] * scale;
        rows.each(row, [=](int64_t i, int64_t) { y[i] = x[i] * scale + shift; });
      }
    });
  });
}

bool normalization_gradient(Plan& plan, const Node& node) {
  const bool is_layer = is_layer_norm(node);
  const std::array<Tensor*, 3> results = wanted_gradients(node);
  Tensor *of_in = results[0], *of_weight = results[1], *of_bias = results[2];
  Tensor *of_out = plan.row_major(node[0].tensor()), *in = plan.row_major(node[1].tensor());
  Tensor* means = plan.row_major(node[2 + is_layer].tensor());
  Tensor* scales = plan.row_major(node[3 + is_layer].tensor());
  Tensor* weight = plan.row_major(node[4 + is_layer].optional_tensor());
  if (!all_are(DType::Float64, {of_out, in, means, scales, weight, of_in, of_weight, of_bias})) {
    return false;
  }
  plan.step({of_out, in, means, scales, weight}, node.outputs, [=, &node] {
    const Dims weight_shape = is_layer ? node[2].integers() : Dims{in->sizes[1]};
    const NormRows rows =
        is_layer ? layer_rows(in->sizes, weight_shape) : group_rows(in->sizes, node[8].integer(1));
    rows.check_weight(weight);
    require(of_out->sizes == in->sizes, "its gradient must have the shape ", in->sizes);
    require(means->numel() == rows.count() && scales->numel() == rows.count(), "it needs ",
            rows.count(), " means and deviations");
    const double *dy = of_out->data<double>(), *x = in->data<double>();
    const double* w = data_or_null<double>(weight);
    double* dx = cleared<double>(of_in, in->sizes);
    double *dw = cleared<double>(of_weight, weight_shape),
           *db = cleared<double>(of_bias, weight_shape);
    for (int64_t row = 0, count = rows.count(); row < count; ++row) {
      const double mean = means->data<double>()[row], scale = scales->data<double>()[row];
      auto normal = [=](int64_t i) { return (x[i] - mean) * scale; };
      auto of_normal = [=](int64_t i, int64_t k) { return dy[i] * (w ? w[k] : 1); };
      // The parts of the gradient that would only move the row's mean or its deviation.
      double shift = 0, stretch = 0;
      rows.each(row, [&](int64_t i, int64_t k) {
        shift += of_normal(i, k);
        stretch += of_normal(i, k) * normal(i);
        if (dw) dw[k] += dy[i] * normal(i);
        if (db) db[k] += dy[i];
      });
      if (!dx) continue;
      rows.each(row, [&](int64_t i, int64_t k) {
        dx[i] = scale * (of_normal(i, k) - (shift + stretch * normal(i)) / rows.length());
      });
    }
  });
  return true;
}

}  // namespace sample
