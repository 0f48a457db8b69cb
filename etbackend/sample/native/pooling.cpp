// Max, average and adaptive pooling in two and three dimensions, on channels-last images.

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
  int64_t pixel, channels;
  const float* image;
  Range ranges[3];

  // Calls `visit(channels, index)` for each input pixel.
  template <class Visit>
  void each(Visit visit) const {
    const auto& [depth, height, width] = ranges;
    for (int64_t z = depth.first; z < depth.end; z += depth.step) {
      for (int64_t y = height.first; y < height.end; y += height.step) {
        for (int64_t x = width.first; x < width.end; x += width.step) {
          const int64_t index = window.input_pixel(0, z, y, x);
          visit(image + index * channels, index);
        }
      }
    }
  }

  int64_t size() const { return ranges[0].length() * ranges[1].length() * ranges[2].length(); }

  void average(float* out, double divisor) const {
    const int64_t count = channels;
    float* sums = out + pixel * count;
    std::fill_n(sums, count, 0.0f);
    each([=](const float* in, int64_t) {
      for (int64_t c = 0; c < count; ++c) sums[c] += in[c];
    });
    for (int64_t c = 0; c < count; ++c) sums[c] /= float(divisor);
  }
};

bool is_adaptive(const Node& node) { return node.op.find("adaptive") != node.op.npos; }

// kernel_size, stride and padding come first in every schema.
void slide(Window& window, const Node& node, const Argument& round_up) {
  window.set(&Axis::kernel, node[1].integers(1));
  window.set(&Axis::stride, node[node[2].list().empty() ? 1 : 2].integers(1));
  window.set(&Axis::padding, node[3].integers(0));
  for (Axis& axis : window.axes) axis.out = axis.count_windows(round_up.flag());
}

// `measure(window)` sets the output's size, and `reduce(patch)` computes one pixel of it.
template <class Measure, class Reduce>
bool pool(Plan& plan, const Node& node, Measure measure, Reduce reduce) {
  if (!all_are(DType::Float32, {node[0].tensor(), node.output()})) return false;
  const int spatial = node.op.find("3d") == node.op.npos ? 2 : 3, rank = node[0].tensor()->rank();
  Tensor* in = plan.in_order(node[0].tensor(), channels_last(rank, spatial));
  for (Tensor* out : node.outputs) {
    require(out->rank() == rank, "its results must have rank ", rank);
    out->order = in->order;
  }
  auto* range = is_adaptive(node) ? adaptive : sliding;
  plan.step({in}, node.outputs, [=, &node] {
    Window window(in->sizes, spatial);
    measure(window);
    const Dims shape = in->sizes.slice(0, rank - spatial) + window.get(&Axis::out);
    for (Tensor* out : node.outputs) out->resize(shape);
    const int64_t channels = shape[-spatial - 1],
                  pixels = channels ? shape.product() / channels : 0;
    for (int64_t pixel = 0; pixel < pixels; ++pixel) {
      const auto [image, at] = window.locate(pixel);
      const Axis* axes = window.axes;
      reduce(Patch{window,
                   pixel,
                   channels,
                   in->data<float>() + window.input_pixel(image, 0, 0, 0) * channels,
                   {range(axes[0], at[0]), range(axes[1], at[1]), range(axes[2], at[2])}});
    }
  });
  return true;
}

}  // namespace

bool max_pool(Plan& plan, const Node& node) {
  Tensor *out = node.output(0), *indices = node.output(1);
  require(indices->dtype == DType::Int64, "its indices must be int64");
  const bool adapts = is_adaptive(node);
  auto measure = [=, &node](Window& window) {
    if (adapts) return window.set(&Axis::out, node[1].integers(0));
    window.set(&Axis::dilation, node[4].integers(1));
    slide(window, node, node[5]);
  };
  return pool(plan, node, measure, [=](const Patch& patch) {
    const int64_t count = patch.channels;
    float* best = out->data<float>() + patch.pixel * count;
    int64_t* where = indices->readers ? indices->data<int64_t>() + patch.pixel * count : nullptr;
    bool is_first = true;
    std::fill_n(best, count, -kInfinity);
    patch.each([&](const float* in, int64_t index) {
      auto wins = [&](int64_t c) { return (in[c] > best[c]) | (in[c] != in[c]); };
      for (int64_t c = 0; where && c < count; ++c) {
        if (is_first || wins(c)) where[c] = index;
      }
      for (int64_t c = 0; c < count; ++c) best[c] = wins(c) ? in[c] : best[c];
      is_first = false;
    });
  });
}

bool average_pool(Plan& plan, const Node& node) {
  const bool counts_padding = node[5].flag();
  const int64_t divisor = node[6].is_none() ? 0 : node[6].integer();
  auto measure = [&node](Window& window) { slide(window, node, node[4]); };
  return pool(plan, node, measure, [=, out = node.output()](const Patch& patch) {
    const Range* ranges = patch.ranges;
    const double padded = double(ranges[0].padded) * ranges[1].padded * ranges[2].padded;
    patch.average(out->data<float>(), divisor ? divisor : counts_padding ? padded : patch.size());
  });
}

bool adaptive_average_pool(Plan& plan, const Node& node) {
  auto measure = [&node](Window& window) { window.set(&Axis::out, node[1].integers(0)); };
  return pool(plan, node, measure, [out = node.output()](const Patch& patch) {
    patch.average(out->data<float>(), patch.size());
  });
}

}  // namespace sample
