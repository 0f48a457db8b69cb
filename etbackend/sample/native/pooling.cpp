// Max, average and adaptive pooling in two and three dimensions, on channels-last images, and their
// gradients.

#include "window.h"

namespace sample {
namespace {

// The input coordinates that one output reads along one axis.
struct Range {
  int64_t first, end, step;
  int64_t padded;  // Its length if the padding counted.

  int64_t length() const { return std::max<int64_t>(divide_up(end - first, step), 0); }
};

Range sliding(const Axis& axis, int64_t at) {
  const int64_t start = at * axis.stride - axis.padding, end = start + axis.span();
  const int64_t skipped = start < 0 ? divide_up(-start, axis.dilation) * axis.dilation : 0;
  return {start + skipped, std::min(end, axis.in), axis.dilation,
          std::min(end, axis.in + axis.padding) - start};
}

Range adaptive(const Axis& axis, int64_t at) {
  return {at * axis.in / axis.out, divide_up((at + 1) * axis.in, axis.out), 1, 0};
}

// One output pixel, with all its channels.
struct Patch {
  const Window& window;
  int64_t image, channels;
  int64_t at;  // Where its channels start in the output.
  Range ranges[3];

  // Calls `visit(from, index)` for each input pixel, with where its channels start in the input and
  // with its number in its own image.
  template <class Visit>
  void each(Visit visit) const {
    const auto& [depth, height, width] = ranges;
    const int64_t first = window.input_pixel(image, 0, 0, 0);
    for (int64_t z = depth.first; z < depth.end; z += depth.step) {
      for (int64_t y = height.first; y < height.end; y += height.step) {
        for (int64_t x = width.first; x < width.end; x += width.step) {
          const int64_t index = window.input_pixel(0, z, y, x);
          visit((first + index) * channels, index);
        }
      }
    }
  }

  int64_t size() const { return ranges[0].length() * ranges[1].length() * ranges[2].length(); }
};

// What a node's name and arguments say about its window.
class Pool {
 public:
  explicit Pool(const Node& node)
      : is_gradient(has(node, "backward")),
        node_(node),
        is_adaptive_(has(node, "adaptive")),
        is_max_(has(node, "max")),
        spatial_(has(node, "3d") ? 3 : 2) {}

  // A tensor argument, channels-last.
  Tensor* image(Plan& plan, int argument) const {
    Tensor* tensor = node_[argument].tensor();
    return plan.in_order(tensor, channels_last(tensor->rank(), spatial_));
  }

  Window window(const Dims& input) const {
    Window window(input, spatial_);
    if (is_adaptive_) {
      window.set(&Axis::out, is_gradient ? node_[0].tensor()->sizes : node_[1].integers(0));
      return window;
    }
    window.set(&Axis::kernel, setting(1).integers(1));
    window.set(&Axis::stride, setting(setting(2).list().empty() ? 1 : 2).integers(1));
    window.set(&Axis::padding, setting(3).integers(0));
    if (is_max_) window.set(&Axis::dilation, setting(4).integers(1));
    for (Axis& axis : window.axes) axis.out = axis.count_windows(setting(4 + is_max_).flag());
    return window;
  }

  Dims pooled_shape(const Dims& input) const {
    return input.slice(0, input.size() - spatial_) + window(input).get(&Axis::out);
  }

  template <class Visit>
  void each_patch(const Dims& input, Visit visit) const {
    const Window window = this->window(input);
    const Axis* axes = window.axes;
    auto* range = is_adaptive_ ? adaptive : sliding;
    const int64_t channels = input[-spatial_ - 1];
    const int64_t pixels = channels ? pooled_shape(input).product() / channels : 0;
    for (int64_t pixel = 0; pixel < pixels; ++pixel) {
      const auto [image, at] = window.locate(pixel);
      visit(Patch{window,
                  image,
                  channels,
                  pixel * channels,
                  {range(axes[0], at[0]), range(axes[1], at[1]), range(axes[2], at[2])}});
    }
  }

  // What an average divides its sum by.
  int64_t divisor(const Patch& patch) const {
    if (is_adaptive_) return patch.size();
    if (!setting(6).is_none()) return setting(6).integer();
    const Range* ranges = patch.ranges;
    if (!setting(5).flag()) return patch.size();
    return Dims{ranges[0].padded, ranges[1].padded, ranges[2].padded}.product();
  }

  const bool is_gradient;

 private:
  static bool has(const Node& node, const char* word) { return node.op.find(word) != node.op.npos; }
  // A gradient has the arguments of its operator, one place later.
  const Argument& setting(int index) const { return node_[index + is_gradient]; }

  const Node& node_;
  bool is_adaptive_, is_max_;
  int spatial_;
};

template <class T>
void take_maximum(const Patch& patch, const T* in, T* best, int64_t* where) {
  using Limits = std::numeric_limits<T>;
  const int64_t count = patch.channels;
  bool is_first = true;
  std::fill_n(best, count, Limits::has_infinity ? -Limits::infinity() : Limits::min());
  patch.each([&](int64_t from, int64_t index) {
    const T* pixel = in + from;
    auto wins = [&](int64_t c) { return (pixel[c] > best[c]) | (pixel[c] != pixel[c]); };
    for (int64_t c = 0; where && c < count; ++c) {
      if (is_first || wins(c)) where[c] = index;
    }
    for (int64_t c = 0; c < count; ++c) best[c] = wins(c) ? pixel[c] : best[c];
    is_first = false;
  });
}

template <class T>
T share_of(T total, int64_t divisor) {
  if constexpr (std::is_integral_v<T>) {
    require(divisor != 0, "its window is empty");
    if (divisor == -1) return minus(T(0), total);  // The least integer over -1 traps the processor.
  }
  return total / T(divisor);
}

template <class T>
void take_average(const Patch& patch, const T* in, T* sums, int64_t divisor) {
  const int64_t count = patch.channels;
  std::fill_n(sums, count, T(0));
  patch.each([=](int64_t from, int64_t) {
    for (int64_t c = 0; c < count; ++c) sums[c] = plus(sums[c], in[from + c]);
  });
  for (int64_t c = 0; c < count; ++c) sums[c] = share_of(sums[c], divisor);
}

template <class T>
void spread_average(const Patch& patch, const T* gradient, T* out, int64_t divisor) {
  patch.each([&](int64_t to, int64_t) {
    for (int64_t c = 0; c < patch.channels; ++c) {
      out[to + c] = plus(out[to + c], share_of(gradient[c], divisor));
    }
  });
}

}  // namespace

bool max_pool(Plan& plan, const Node& node) {
  Tensor *out = node.output(0), *indices = node.output(1);
  require(indices->dtype == DType::Int64, "its indices must be int64");
  return with_type<float, double, int64_t>({node[0].tensor(), out}, [&](auto zero) {
    using T = decltype(zero);
    const Pool pool(node);
    Tensor* in = pool.image(plan, 0);
    for (Tensor* result : {out, indices}) keep_layout(in, result);
    plan.step({in}, {out, indices}, [=] {
      for (Tensor* result : {out, indices}) result->resize(pool.pooled_shape(in->sizes));
      pool.each_patch(in->sizes, [&](const Patch& patch) {
        int64_t* where = indices->readers ? indices->data<int64_t>() + patch.at : nullptr;
        take_maximum(patch, in->data<T>(), out->data<T>() + patch.at, where);
      });
    });
  });
}

bool max_pool_gradient(Plan& plan, const Node& node) {
  Tensor* out = node.output();
  require(node[7].tensor()->dtype == DType::Int64, "its indices must be int64");
  return with_type<float, double>({node[0].tensor(), out}, [&](auto zero) {
    using T = decltype(zero);
    const Pool pool(node);
    Tensor *gradient = pool.image(plan, 0), *in = node[1].tensor(), *indices = pool.image(plan, 7);
    keep_layout(gradient, out);
    plan.step({gradient, in, indices}, {out}, [=] {
      T* sums = cleared<T>(out, in->sizes);
      const Dims shape = pool.pooled_shape(in->sizes);
      require(gradient->sizes == shape && indices->sizes == shape,
              "its gradient and its indices must have the shape ", shape);
      pool.each_patch(in->sizes, [&](const Patch& patch) {
        const int64_t pixels = patch.window.input_pixel(1, 0, 0, 0);
        for (int64_t c = 0; c < patch.channels; ++c) {
          const int64_t index = indices->data<int64_t>()[patch.at + c];
          require(index >= 0 && index < pixels, "the index ", index, " is out of range");
          sums[(patch.image * pixels + index) * patch.channels + c] +=
              gradient->data<T>()[patch.at + c];
        }
      });
    });
  });
}

bool average_pool(Plan& plan, const Node& node) {
  Tensor* out = node.output();
  return with_type<float, double, int64_t>({node[0].tensor(), out}, [&](auto zero) {
    using T = decltype(zero);
    const Pool pool(node);
    Tensor* in = pool.image(plan, 0);
    keep_layout(in, out);
    if (!pool.is_gradient) {
      return plan.step({in}, {out}, [=] {
        out->resize(pool.pooled_shape(in->sizes));
        pool.each_patch(in->sizes, [&](const Patch& patch) {
          take_average(patch, in->data<T>(), out->data<T>() + patch.at, pool.divisor(patch));
        });
      });
    }
    Tensor* image = node[1].tensor();
    plan.step({in, image}, {out}, [=] {
      T* sums = cleared<T>(out, image->sizes);
      const Dims shape = pool.pooled_shape(image->sizes);
      require(in->sizes == shape, "its gradient must have the shape ", shape);
      pool.each_patch(image->sizes, [&](const Patch& patch) {
        spread_average(patch, in->data<T>() + patch.at, sums, pool.divisor(patch));
      });
    });
  });
}

}  // namespace sample
