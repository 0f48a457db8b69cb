// A 3 by 3 convolution with 16 multiplications for each 2 by 2 results, in place of 36.
//
// This is Winograd's F(2x2, 3x3), as Lavin and Gray describe it. The filters and each tile of 4 by
// 4 pixels are transformed, the 16 places are multiplied as matrices, and the results go back.

#pragma once

#include "filter.h"
#include "matrix.h"

namespace sample::winograd {

constexpr int64_t kPlaces = 16, kMostTiles = 56;  // In a tile, and in one thread's task.

// The filters grow, so this pays only if each is used often, and for enough channels.
inline bool suits(const Node& node, const Filter& filter) {
  const Tensor *weight = node[1].tensor(), *out = node.output();
  auto is_one = [&](int argument) {
    const std::vector<Argument>& items = node[argument].list();
    return std::all_of(items.begin(), items.end(),
                       [](const Argument& item) { return item.is_fixed() && item.integer() == 1; });
  };
  auto is_wide = [](int64_t channels) { return channels >= 32 && channels % 16 == 0; };
  return weight->is_constant && weight->bound.slice(2, weight->rank()) == Dims{3, 3} &&
         !filter.transposed && filter.groups == 1 && is_one(3) && is_one(5) &&
         is_wide(filter.inputs) && is_wide(filter.outputs) &&
         out->bound.product() >= 128 * filter.outputs;
}

// One place of a transformed filter, whose nine taps are in a row.
inline float filter_at(const float* taps, int64_t place) {
  constexpr float kMix[4][3] = {{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}};
  float sum = 0;
  for (int tap = 0; tap < 9; ++tap) {
    sum += kMix[place / 4][tap / 3] * kMix[place % 4][tap % 3] * taps[tap];
  }
  return sum;
}

// The floats of one tile, before and after the products. The rest keeps tiles out of each other's
// cache sets.
inline int64_t tile_stride(const Filter& filter) {
  return kPlaces * (filter.inputs + filter.outputs) + 16;
}

// The filters in tiles, and as they were given. `scales` and `bias` have one value for each output.
struct Weights {
  const Tensor& packed;
  const float *plain, *scales, *bias;
};

// One pixel, term by term. The transforms subtract an infinity from itself, and this does not.
inline void convolve_plainly(const Window& window, const Filter& filter, const float* in,
                             const Weights& weights, int64_t pixel, float* out) {
  for (int64_t output = 0; output < filter.outputs; ++output) {
    float sum = 0;
    int64_t tap = 0;
    each_tap(window, false, pixel, [&](int64_t from) {
      for (int64_t input = 0; from >= 0 && input < filter.inputs; ++input) {
        sum += in[from * filter.inputs + input] * weights.plain[filter.index(0, output, input, tap)];
      }
      ++tap;
    });
    out[output] = sum * weights.scales[output] + weights.bias[output];
  }
}

// `scratch` has kMostTiles tiles for each thread.
inline void convolve(const Simd& simd, const Threads& threads, const Window& window,
                     const Filter& filter, const Tensor& in, const Weights& weights,
                     const Epilogue& epilogue, float* scratch) {
  const Tensor& packed = weights.packed;
  float* const results = epilogue.out->data<float>();
  const Axis &down = window.axes[1], &across = window.axes[2];
  const int64_t inputs = filter.inputs, outputs = filter.outputs, stride = tile_stride(filter);
  Window tiling = window;
  tiling.set(&Axis::out, {divide_up(down.out, 2), divide_up(across.out, 2)});
  const int64_t tiles = in.sizes[0] * tiling.get(&Axis::out).product();
  const int64_t tasks = divide_up(tiles, kMostTiles * threads.count()) * threads.count();
  const int64_t packed_size = packed.strides()[0];

  const double cost = double(tiles) * kPlaces * inputs * outputs;
  threads.each(tasks, cost, [&](int64_t worker, int64_t task) {
    const int64_t first = tiles * task / tasks, count = tiles * (task + 1) / tasks - first;
    float *spread = scratch + worker * kMostTiles * stride, *products = spread + kPlaces * inputs;
    for (int64_t tile = 0; tile < count; ++tile) {
      const auto [image, at] = tiling.locate(first + tile);
      const float* pixels[kPlaces] = {};
      for (int n = 0; n < kPlaces; ++n) {
        const int64_t y = tap_source(down, false, 2 * at[1], n / 4);
        const int64_t x = tap_source(across, false, 2 * at[2], n % 4);
        if (y < 0 || x < 0) continue;
        pixels[n] = in.data<float>() + window.input_pixel(image, 0, y, x) * inputs;
      }
      simd.spread_tile(pixels, spread + tile * stride, inputs);
    }
    for (int64_t place = 0; place < kPlaces; ++place) {
      simd.multiply({count, outputs, inputs, spread + place * inputs, stride,
                     packed.data<float>() + place * packed_size, products + place * outputs,
                     stride});
    }
    for (int64_t tile = 0; tile < count; ++tile) {
      const auto [image, at] = tiling.locate(first + tile);
      float* pixels[4] = {};
      for (int n = 0; n < 4; ++n) {
        const int64_t y = 2 * at[1] + n / 2, x = 2 * at[2] + n % 2;
        if (y >= down.out || x >= across.out) continue;
        const int64_t pixel = (image * down.out + y) * across.out + x;
        pixels[n] = results + pixel * outputs;
      }
      const bool is_finite =
          simd.collect_tile(products + tile * stride, weights.bias, pixels, outputs);
      for (float* out : pixels) {
        if (!out) continue;
        const int64_t pixel = (out - results) / outputs;
        if (!is_finite) convolve_plainly(window, filter, in.data<float>(), weights, pixel, out);
        epilogue.apply(simd, out, outputs);
      }
    }
  });
}

}  // namespace sample::winograd
