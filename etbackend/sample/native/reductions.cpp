// Reductions and cumsum, in any dtype. They accumulate in 64 bits, so that long lines do not drift.

#include <cmath>

#include "lines.h"

namespace sample {
namespace {

// One line, whose elements are read as `T`.
template <class T>
struct Line {
  using Element = T;

  const Tensor& tensor;
  int64_t number, length;

  // Calls `visit(elements, first, count)` on one piece of the line after another.
  template <class Visit>
  void each_piece(Visit visit) const {
    constexpr int64_t kPiece = 128;
    T piece[kPiece];
    for (int64_t first = 0; first < length; first += kPiece) {
      const int64_t count = std::min(kPiece, length - first);
      convert_elements(tensor.dtype, address(tensor, number * length + first), 1, kDTypeOf<T>,
                       piece, count);
      visit(piece, first, count);
    }
  }

  // Replaces `result` with `combine(result, element)` for each element.
  template <class Result, class Combine>
  Result fold(Result result, Combine combine) const {
    each_piece([&](const T* piece, int64_t, int64_t count) {
      for (int64_t i = 0; i < count; ++i) result = combine(result, piece[i]);
    });
    return result;
  }

  T sum() const {
    return fold(T(0), [](T total, T x) { return plus(total, x); });
  }
};

// The dimensions that a reduction's second argument names, if it has a `dim`. None means all.
Dims reduced_dims(const Node& node) {
  const Dims all = Dims::iota(node[0].tensor()->rank());
  if (node.arguments.size() < 3 || node[1].is_none()) return all;
  if (node[1].kind != Argument::kList) return {node[1].integer()};
  const bool empty_means_all = node.op != "aten.any.dims";
  return node[1].list().empty() && empty_means_all ? all : node[1].integers();
}

bool keeps_dims(const Node& node) {
  const bool is_variance = node.op.substr(0, 8) == "aten.var";
  return node.arguments.size() >= 3 && node[is_variance ? 3 : 2].flag();
}

bool is_extreme(const Node& node) {
  return node.op.find("max") != node.op.npos || node.op.find("min") != node.op.npos;
}

// Adds a step that calls `reduce(line)`, which stores element `line.number` of each result.
template <class T, class Reduce>
void add_reduction(Plan& plan, const Node& node, Tensor* in, Reduce reduce) {
  const Lines lines(plan, in, reduced_dims(node));
  plan.step({lines.tensor()}, node.outputs, [=, &node, threads = Threads()] {
    for (Tensor* out : node.outputs) out->resize(lines.reduced_shape(keeps_dims(node)));
    const int64_t length = lines.length();
    require(length || !lines.count() || !is_extreme(node), "it has no elements");
    each_row(threads, lines.count(), length,
             [&](int64_t number) { reduce(Line<T>{*lines.tensor(), number, length}); });
  });
}

// The same for a `reduce` that takes lines of doubles and lines of integers.
template <class Reduce>
bool add_real_reduction(Plan& plan, const Node& node, Tensor* in, Reduce reduce) {
  for (const Tensor* out : node.outputs) {
    if (!is_convertible(out->dtype)) return false;
  }
  if (is_float(in->dtype)) add_reduction<double>(plan, node, in, reduce);
  if (is_integral(in->dtype)) add_reduction<int64_t>(plan, node, in, reduce);
  return is_float(in->dtype) || is_integral(in->dtype);
}

// PyTorch converts the terms to the result's dtype first. Null if either dtype is a rare one.
Tensor* terms_of(Plan& plan, const Node& node) {
  Tensor* in = node[0].tensor();
  const DType dtype = node.output()->dtype;
  if (!is_convertible(in->dtype) || !is_convertible(dtype)) return nullptr;
  return widened(in->dtype) == dtype ? in : as_dtype(plan, in, dtype);
}

template <class T>
void add_running_sum(Plan& plan, const Lines& lines, Tensor* out) {
  Tensor* in = lines.tensor();
  keep_layout(in, out);
  plan.step({in}, {out}, [=] {
    out->resize(in->sizes);
    const int64_t length = lines.length();
    for (int64_t number = 0, count = lines.count(); number < count; ++number) {
      T total = 0;
      Line<T>{*in, number, length}.each_piece([&](T* piece, int64_t first, int64_t size) {
        for (int64_t i = 0; i < size; ++i) piece[i] = total = plus(total, piece[i]);
        convert_elements(kDTypeOf<T>, piece, 1, out->dtype, address(*out, number * length + first),
                         size);
      });
    }
  });
}

}  // namespace

bool sum(Plan& plan, const Node& node) {
  Tensor *in = terms_of(plan, node), *out = node.output();
  if (!in) return false;
  const bool is_mean = node.op.substr(0, 10) == "aten.mean.";
  auto store = [=](const auto& line, auto total) {
    if (is_mean) return store_element(*out, line.number, total / double(line.length));
    store_element(*out, line.number, total);
  };
  auto reduce = [=](const auto& line) { store(line, line.sum()); };
  if (in->dtype == DType::Float32) {
    add_reduction<double>(plan, node, in, [=, &simd = choose_simd()](const Line<double>& line) {
      store(line, simd.sum(line.tensor.data<float>() + line.number * line.length, line.length));
    });
  } else if (is_complex(in->dtype)) {
    add_reduction<Complex>(plan, node, in, reduce);
  } else {
    add_real_reduction(plan, node, in, reduce);
  }
  return true;
}

bool prod(Plan& plan, const Node& node) {
  Tensor *in = terms_of(plan, node), *out = node.output();
  return in && add_real_reduction(plan, node, in, [=](auto line) {
           using T = typename decltype(line)::Element;
           store_element(*out, line.number, line.fold(T(1), times<T>));
         });
}

bool variance(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *out = node.output();
  Tensor* means = node.outputs.size() > 1 ? node.output(1) : nullptr;
  if (!is_float(in->dtype) || !all_are(in->dtype, {out, means})) return false;
  // It is `correction`, or the flag `unbiased`. Reading it now shows that it is a number.
  auto correction = [&node] { return node[2].is_none() ? 1 : node[2].real(); };
  correction();
  add_reduction<double>(plan, node, in, [=](const Line<double>& line) {
    const double mean = line.sum() / line.length;
    const double squares =
        line.fold(0.0, [=](double total, double x) { return total + (x - mean) * (x - mean); });
    store_element(*out, line.number, squares / std::max(line.length - correction(), 0.0));
    if (means) store_element(*means, line.number, mean);
  });
  return true;
}

bool any(Plan& plan, const Node& node) {
  return add_real_reduction(plan, node, node[0].tensor(), [out = node.output()](auto line) {
    const bool found = line.fold(false, [](bool seen, auto x) { return seen | (x != 0); });
    store_element(*out, line.number, int64_t(found));
  });
}

// The first NaN wins, and so does the first of several equal elements.
bool extreme(Plan& plan, const Node& node) {
  const bool wants_largest = node.op.find("max") != node.op.npos;
  const bool is_only_index = node.op.substr(0, 8) == "aten.arg";
  Tensor* values = is_only_index ? nullptr : node.output();
  Tensor* indices = is_only_index || node.outputs.size() > 1 ? node.outputs.back() : nullptr;
  return add_real_reduction(plan, node, node[0].tensor(), [=](auto line) {
    typename decltype(line)::Element best = 0;
    int64_t place = -1;
    line.each_piece([&](const auto* piece, int64_t first, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        const bool loses = wants_largest ? piece[i] <= best : piece[i] >= best;
        if (place >= 0 && (loses || best != best)) continue;
        best = piece[i];
        place = first + i;
      }
    });
    if (values) store_element(*values, line.number, best);
    if (indices) store_element(*indices, line.number, place);
  });
}

bool cumsum(Plan& plan, const Node& node) {
  const int64_t dim = node[1].integer();
  Tensor* in = terms_of(plan, node);
  if (!in || is_complex(in->dtype)) return false;
  auto* add = is_float(in->dtype) ? add_running_sum<double> : add_running_sum<int64_t>;
  add(plan, Lines(plan, in, {dim}), node.output());
  return true;
}

}  // namespace sample
