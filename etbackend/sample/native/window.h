// The sliding window of a convolution or a pooling, over a channels-last image.

#pragma once

#include "kernels.h"

namespace sample {

// Moves the channels, which come before the last `spatial` dimensions, innermost.
inline Dims channels_last(int rank, int spatial) {
  const Dims dims = Dims::iota(rank);
  return dims.slice(0, rank - spatial - 1) + dims.slice(rank - spatial, rank) +
         Dims{rank - spatial - 1};
}

struct Axis {
  int64_t in = 1, out = 1, kernel = 1, stride = 1, padding = 0, dilation = 1;

  // From the window's first element to its last.
  int64_t span() const { return (kernel - 1) * dilation + 1; }

  int64_t count_windows(bool round_up) const {
    const int64_t room = in + 2 * padding - span() + (round_up ? stride - 1 : 0);
    require(room >= 0, "its window is larger than its input");
    const int64_t last = room / stride;
    return round_up && last * stride >= in + padding ? last : last + 1;
  }
};

// Every image has three axes here. One with fewer has leading axes of size 1.
struct Window {
  Window(const Dims& sizes, int spatial) : spatial(spatial) { set(&Axis::in, sizes); }

  // Takes the last `spatial` numbers, or one number for all the axes.
  void set(int64_t Axis::* field, const Dims& numbers) {
    for (int dim = -spatial; dim < 0; ++dim)
      axes[3 + dim].*field = numbers[numbers.size() == 1 ? 0 : dim];
  }
  Dims get(int64_t Axis::* field) const {
    return Dims{axes[0].*field, axes[1].*field, axes[2].*field}.slice(3 - spatial, 3);
  }

  struct Position {
    int64_t image, at[3];
  };
  // Where the output's `pixel`, counted across all the images, is.
  Position locate(int64_t pixel) const {
    Position position;
    for (int axis = 2; axis >= 0; pixel /= axes[axis--].out)
      position.at[axis] = pixel % axes[axis].out;
    position.image = pixel;
    return position;
  }
  int64_t input_pixel(int64_t image, int64_t z, int64_t y, int64_t x) const {
    return ((image * axes[0].in + z) * axes[1].in + y) * axes[2].in + x;
  }

  int spatial;
  Axis axes[3];
};

}  // namespace sample
