// Which input and which weight each term of a convolution multiplies.

#pragma once

#include "window.h"

namespace sample {

// What the weight's shape says. Channels are counted within one group.
struct Filter {
  Filter(const Dims& sizes, bool transposed, int64_t groups)
      : transposed(transposed),
        groups(groups),
        taps(sizes.slice(2, sizes.size()).product()),
        inputs(transposed ? sizes[0] / groups : sizes[1]),
        outputs(transposed ? sizes[1] : sizes[0] / groups) {
    require(sizes.product() > 0 && sizes[0] % groups == 0, "the weight ", sizes, " has no ", groups,
            " groups");
  }

  int64_t depth() const { return taps * inputs; }
  int64_t channels() const { return groups * outputs; }
  bool is_depthwise() const { return inputs == 1 && outputs == 1; }
  int64_t index(int64_t group, int64_t output, int64_t input, int64_t tap) const {
    return taps * (transposed ? (group * inputs + input) * outputs + output
                              : (group * outputs + output) * inputs + input) +
           tap;
  }

  bool transposed;
  int64_t groups, taps, inputs, outputs;
};

// The stride is the argument `first`. The other settings follow it, as they do in the gradient.
inline Window convolution_window(const Node& node, int first, const Tensor& in,
                                 const Tensor& weight) {
  const bool transposed = node[first + 3].flag();
  Window window(in.sizes, in.rank() - 2);
  window.set(&Axis::kernel, weight.sizes);
  window.set(&Axis::stride, node[first].integers(1));
  window.set(&Axis::padding, node[first + 1].integers(0));
  window.set(&Axis::dilation, node[first + 2].integers(1));
  // The output starts as its own padding.
  if (transposed) window.set(&Axis::out, node[first + 4].integers(0));
  for (int i = 3 - window.spatial; i < 3; ++i) {
    Axis& axis = window.axes[i];
    axis.out = transposed ? axis.out + (axis.in - 1) * axis.stride - 2 * axis.padding + axis.span()
                          : axis.count_windows(false);
  }
  return window;
}

// The input coordinate that a tap reads for an output coordinate, or -1 for padding.
inline int64_t tap_source(const Axis& axis, bool transposed, int64_t out, int64_t tap) {
  int64_t at = out * axis.stride - axis.padding + tap * axis.dilation;
  if (transposed) {
    at = out + axis.padding - tap * axis.dilation;
    at = at % axis.stride ? -1 : at / axis.stride;
  }
  return at >= 0 && at < axis.in ? at : -1;
}

// Calls `visit` with the input pixel under each tap of an output pixel, or -1 for padding.
template <class Visit>
void each_tap(const Window& window, bool transposed, int64_t pixel, Visit visit) {
  const auto [image, at] = window.locate(pixel);
  const Axis* axes = window.axes;
  for (int64_t i = 0; i < axes[0].kernel; ++i) {
    const int64_t z = tap_source(axes[0], transposed, at[0], i);
    for (int64_t j = 0; j < axes[1].kernel; ++j) {
      const int64_t y = tap_source(axes[1], transposed, at[1], j);
      for (int64_t k = 0; k < axes[2].kernel; ++k) {
        const int64_t x = tap_source(axes[2], transposed, at[2], k);
        visit(z < 0 || y < 0 || x < 0 ? -1 : window.input_pixel(image, z, y, x));
      }
    }
  }
}

}  // namespace sample
