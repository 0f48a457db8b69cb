// gather, the scatters, and col2im.

#include <cstring>

#include "filter.h"

namespace sample {
namespace {

// These operators take a tensor of no dimensions as a vector of one element.
Dims as_vector(const Dims& dims) { return dims.size() ? dims : Dims{1}; }

// Calls `visit(picked, plain)` for each element of `index`. `picked` is the offset in `indexed`
// that it names, and `plain` is the offset of its own position in `other`.
template <class Visit>
void each_index(const Tensor& index, int64_t dim, const Tensor& indexed, const Tensor& other,
                Visit visit) {
  if (!index.numel()) return;
  const Dims shape = as_vector(index.sizes), limits = as_vector(indexed.sizes);
  const Dims other_shape = other.rank() ? other.sizes : shape;
  bool fits = limits.size() == shape.size() && other_shape.size() == shape.size();
  for (int i = 0; fits && i < shape.size(); ++i) {
    fits = shape[i] <= other_shape[i] && (shape[i] <= limits[i] || i == shape.position(dim));
  }
  require(fits, "its index has the shape ", index.sizes, ", which does not fit its other operands");

  Dims strides = as_vector(indexed.strides());
  const int64_t stride = std::exchange(strides[dim], 0), limit = limits[dim];
  const Dims other_strides = other.rank() ? other.strides() : Dims::filled(shape.size(), 0);
  const Walk walk(shape, Dims::iota(shape.size()),
                  {as_vector(index.strides()), strides, other_strides});
  const Walk::Offsets steps = walk.steps();
  walk.each_run([&](const Walk::Offsets& at) {
    for (int64_t i = 0; i < walk.length(); ++i) {
      const int64_t place = index.data<int64_t>()[at[0] + i * steps[0]];
      require(place >= 0 && place < limit, "the index ", place, " is out of range for size ",
              limit);
      visit(at[1] + i * steps[1] + place * stride, at[2] + i * steps[2]);
    }
  });
}

Tensor* index_of(Plan& plan, const Node& node) {
  return as_dtype(plan, node[2].tensor(), DType::Int64);
}

enum class Combination { kSum, kMean, kProduct, kLargest, kSmallest };

Combination combination_of(std::string_view name) {
  if (name == "sum") return Combination::kSum;
  if (name == "mean") return Combination::kMean;
  if (name == "prod") return Combination::kProduct;
  if (name == "amax") return Combination::kLargest;
  require(name == "amin", "there is no reduction '", name, "'");
  return Combination::kSmallest;
}

template <class T>
T combined(Combination how, T x, T y) {
  switch (how) {
    case Combination::kProduct: return times(x, y);
    case Combination::kLargest: return larger(x, y);
    case Combination::kSmallest: return smaller(x, y);
    default: return plus(x, y);
  }
}

// A mean of integers rounds down.
template <class T>
T mean_of(T total, int64_t count) {
  if constexpr (std::is_integral_v<T>) return total / count - (total % count < 0);
  return total / count;
}

}  // namespace

bool gather(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *index = index_of(plan, node), *out = node.output();
  require(out->dtype == in->dtype, "its result must be ", in->dtype);
  plan.step({in, index}, {out}, [=, &node, bytes = item_size(in->dtype)] {
    out->resize(index->sizes);
    each_index(*index, node[1].integer(), *in, *out, [&](int64_t from, int64_t to) {
      std::memcpy(out->data<char>() + to * bytes, in->data<char>() + from * bytes, bytes);
    });
  });
  return true;
}

bool scatter(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *index = index_of(plan, node), *out = node.output();
  Tensor* source = as_dtype(plan, node[3], out->dtype);
  keep_layout(in, out);
  plan.step({in, index, source}, {out}, [=, &node, bytes = item_size(out->dtype)] {
    copy(*out, *in);
    each_index(*index, node[1].integer(), *out, *source, [&](int64_t to, int64_t from) {
      std::memcpy(out->data<char>() + to * bytes, source->data<char>() + from * bytes, bytes);
    });
  });
  return true;
}

bool scatter_reduce(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *source = node[3].tensor(), *out = node.output();
  const bool only_adds = node.op == "aten.scatter_add.default";
  const Combination how = only_adds ? Combination::kSum : combination_of(node[4].text());
  const bool includes_self = only_adds || node[5].flag();
  return with_type<float, double, int64_t>({in, source, out}, [&](auto zero) {
    using T = decltype(zero);
    Tensor* index = index_of(plan, node);
    keep_layout(in, out);
    // How many elements of `source` each result has taken in.
    const bool needs_counts = how == Combination::kMean || !includes_self;
    Tensor* tally = needs_counts ? plan.temporary_like(out, DType::Int32) : nullptr;
    plan.step({in, index, source}, {out, tally}, [=, &node] {
      copy(*out, *in);
      T* results = out->data<T>();
      int32_t* counts = cleared<int32_t>(tally, out->sizes);
      each_index(*index, node[1].integer(), *out, *source, [&](int64_t to, int64_t from) {
        const T term = source->data<T>()[from];
        results[to] = includes_self || counts[to] ? combined(how, results[to], term) : term;
        if (counts) counts[to] += 1;
      });
      if (how != Combination::kMean) return;
      for (int64_t i = 0, end = out->numel(); i < end; ++i) {
        if (counts[i]) results[i] = mean_of(results[i], int64_t(counts[i]) + includes_self);
      }
    });
  });
}

// Each column of the input is one window of the result. Where windows overlap, they add up.
bool col2im(Plan& plan, const Node& node) {
  Tensor* out = node.output();
  return with_type<float, double, int64_t>({node[0].tensor(), out}, [&](auto zero) {
    using T = decltype(zero);
    Tensor* in = plan.row_major(node[0].tensor());
    plan.step({in}, {out}, [=, &node] {
      Window window(node[1].integers(0), 2);
      window.set(&Axis::kernel, node[2].integers(1));
      window.set(&Axis::dilation, node[3].integers(1));
      window.set(&Axis::padding, node[4].integers(0));
      window.set(&Axis::stride, node[5].integers(1));
      for (Axis& axis : window.axes) axis.out = axis.count_windows(false);
      const int64_t taps = window.get(&Axis::kernel).product();
      const int64_t columns = window.get(&Axis::out).product();
      require(in->sizes[-2] % taps == 0 && in->sizes[-1] == columns, "its input must have ",
              columns, " columns of whole windows");
      const Dims planes = in->sizes.slice(0, in->rank() - 2) + Dims{in->sizes[-2] / taps};
      T* sums = cleared<T>(out, planes + window.get(&Axis::in));
      for (int64_t at = 0, end = planes.product() * columns; at < end; ++at) {
        int64_t row = at / columns * taps;
        each_tap(window, false, at, [&](int64_t to) {
          if (to >= 0) sums[to] = plus(sums[to], in->data<T>()[row * columns + at % columns]);
          row += 1;
        });
      }
    });
  });
}

}  // namespace sample
