// Bilinear resizing with antialiasing, or of uint8 images: one pass across, and then one down.

#include <cmath>

#include "kernels.h"

namespace sample {
namespace {

// The triangular filter along one axis. `Real` is the type in which PyTorch places it.
template <class Real>
struct Triangle {
  int64_t in, out;
  Real scale;  // Input pixels for each output pixel.
  bool antialias, align_corners;

  // Calls `visit(from, weight)` for each input pixel under the output pixel `to`.
  template <class Visit>
  void each(int64_t to, Visit visit) const {
    Real center = scale * (to + Real(0.5));
    if (!antialias) center = std::min<Real>(align_corners ? scale * to + 0.5 : center, in - 0.5);
    const Real radius = antialias ? std::max<Real>(scale, 1) : 1;
    auto edge = [&](double at) { return int64_t(std::clamp<double>(at + 0.5, 0, in)); };
    const int64_t first = edge(center - radius), end = edge(center + radius);
    auto height = [&](int64_t from) {
      return std::max<Real>(1 - std::abs(from - center + Real(0.5)) / radius, 0);
    };
    Real total = 0;
    for (int64_t from = first; from < end; ++from) total += height(from);
    for (int64_t from = first; from < end; ++from) visit(from, total ? height(from) / total : 0);
  }

  // For uint8, PyTorch rounds the weights to as many binary places as 16 bits have room for.
  int binary_places() const {
    Real largest = 0;
    for (int64_t to = 0; to < out; ++to) {
      each(to, [&](int64_t, Real weight) { largest = std::max(largest, weight); });
    }
    int places = 1;
    while (places < 22 && std::lround(std::ldexp(largest, places + 1)) <= INT16_MAX) places += 1;
    return places;
  }
};

// The axis is outermost, so each of its pixels is `width` contiguous elements.
template <class T, class Real>
void blend(const Triangle<Real>& filter, const T* in, T* out, int64_t width) {
  const int places = std::is_integral_v<T> ? filter.binary_places() : 0;
  for (int64_t to = 0; to < filter.out; ++to, out += width) {
    filter.each(to, [&](int64_t from, Real weight) {
      const T factor = std::is_integral_v<T> ? std::round(std::ldexp(weight, places)) : weight;
      for (int64_t i = 0; i < width; ++i) out[i] += factor * in[from * width + i];
    });
    if constexpr (std::is_integral_v<T>) {
      const T half = T(1) << (places - 1);
      for (int64_t i = 0; i < width; ++i) out[i] = std::min<T>((out[i] + half) >> places, 255);
    }
  }
}

bool antialiases(const Node& node) { return node.op == "aten._upsample_bilinear2d_aa.default"; }

// The scale factor for the height (0) or the width (1), or zero if there is none.
double scale_factor(const Node& node, int axis) {
  if (antialiases(node)) return node[3 + axis].is_none() ? 0 : node[3 + axis].real();
  if (node[3].is_none()) return 0;
  require(node[3].list().size() == 2, "it needs two scale factors");
  return node[3].list()[axis].real();
}

template <class T>
Tensor* add_resizing_pass(Plan& plan, const Node& node, Tensor* source, int axis) {
  using Real = std::conditional_t<std::is_same_v<T, float>, float, double>;
  const int dim = 2 + axis;
  Tensor* in = plan.in_order(source, {dim, 0, 1, 5 - dim});
  Dims bound = in->bound;
  bound[dim] = node.output()->bound[dim];
  Tensor* out = plan.temporary(in->dtype, bound);
  keep_layout(in, out);
  plan.step({in}, {out}, [=, &node] {
    const double factor = scale_factor(node, axis);
    require(factor == 0 || (factor > 1e-9 && factor < 1e9), "its scale factor is out of range");
    Dims shape = in->sizes;
    const int64_t before = shape[dim];
    const int64_t after = shape[dim] =
        node[1].is_none() ? int64_t(before * factor) : node[1].integers(1)[axis];
    if (before == after) return copy(*out, *in);
    require(before && after, "its image has no pixels");
    const bool align_corners = node[2].flag();
    Real scale = factor ? Real(1 / factor) : Real(before) / after;
    if (align_corners) scale = after > 1 ? Real(before - 1) / (after - 1) : 0;
    blend(Triangle<Real>{before, after, scale, antialiases(node), align_corners}, in->data<T>(),
          cleared<T>(out, shape), in->numel() / before);
  });
  return out;
}

}  // namespace

bool resize_bilinear(Plan& plan, const Node& node) {
  Tensor* image = node[0].tensor();
  const bool is_bytes = image->dtype == DType::UInt8;
  if (!is_bytes && !(antialiases(node) && is_float(image->dtype))) return false;
  image = as_dtype(plan, image, widened(image->dtype));
  return with_type<float, double, int64_t>({image}, [&](auto zero) {
    for (int axis : {1, 0}) image = add_resizing_pass<decltype(zero)>(plan, node, image, axis);
    convert(plan, image, node.output());
  });
}

}  // namespace sample
