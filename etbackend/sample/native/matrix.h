// What linear layers, attention and convolution share: packing, and dividing a product into tasks.

#pragma once

#include "kernels.h"

namespace sample {

// The matrix kernel reads its right operand in panels of `width` columns, each contiguous and
// padded with zeros. A weight is packed once, at load. `element(k, column)` reads the operand.
template <class T, class Element>
void pack(T* packed, int64_t depth, int64_t columns, int64_t width, Element element) {
  for (int64_t first = 0; first < columns; first += width) {
    const int64_t filled = std::min(width, columns - first);
    for (int64_t k = 0; k < depth; ++k, packed += width) {
      for (int64_t i = 0; i < filled; ++i) packed[i] = element(k, first + i);
      std::fill(packed + filled, packed + width, T(0));
    }
  }
}

// The shape of `count` packed matrices.
inline Dims packed_shape(const Simd& simd, int64_t count, int64_t depth, int64_t columns) {
  return {count, divide_up(columns, simd.panel_width), depth, simd.panel_width};
}

inline void multiply(const Simd& simd, const Product<float>& product) { simd.multiply(product); }

// Other dtypes are rare enough for plain loops, and have no fused activation.
template <class T>
void multiply(const Simd& simd, const Product<T>& p) {
  const int64_t width = simd.panel_width;
  for (int64_t row = 0; row < p.rows; ++row) {
    for (int64_t column = 0; column < p.columns; ++column) {
      const T* b = p.b + column / width * width * p.depth + column % width;
      const int64_t at = row * p.c_stride + column;
      T sum = 0;
      for (int64_t k = 0; k < p.depth; ++k) sum += p.a[row * p.a_stride + k] * b[k * width];
      p.c[at] = sum + (p.bias ? p.bias[column] : 0) + (p.residual ? p.residual[at] : 0);
    }
  }
}

// One thread's share of one of several products.
struct Block {
  int64_t matrix, row, rows, column, columns;

  // Narrows the whole product's results to this block. The caller has placed `a`.
  template <class T>
  Product<T> of(Product<T> whole) const {
    const int64_t at = row * whole.c_stride + column;
    whole.rows = rows;
    whole.columns = columns;
    whole.b += column * whole.depth;
    whole.c += at;
    if (whole.bias) whole.bias += column;
    if (whole.residual) whole.residual += at;
    return whole;
  }
};

constexpr int64_t kBlockRows = 144;  // A multiple of every tile's height.

// Calls `run(worker, block)` for blocks that cover `matrices` products of this size.
template <class Run>
void each_block(const Simd& simd, const Threads& threads, int64_t matrices, int64_t rows,
                int64_t columns, int64_t depth, const Run& run) {
  if (!matrices || !rows || !columns) return;
  const int64_t height =
      divide_up(rows, divide_up(rows, kBlockRows) * simd.tile_rows) * simd.tile_rows;
  const int64_t down = divide_up(rows, height);
  // Columns are divided only when the rows alone cannot keep every thread busy.
  const int64_t parts = matrices * down >= 8 * threads.count() ? 1 : threads.count();
  const int64_t width = divide_up(columns, parts * simd.panel_width) * simd.panel_width;
  const int64_t across = divide_up(columns, width);
  const double cost = double(matrices) * rows * columns * depth;
  threads.each(matrices * down * across, cost, [&](int64_t worker, int64_t task) {
    const int64_t row = task / across % down * height, column = task % across * width;
    run(worker, Block{task / across / down, row, std::min(height, rows - row), column,
                      std::min(width, columns - column)});
  });
}

// Where one of the matrices in the shape `batch` starts, in an operand with these strides.
inline int64_t batch_offset(int64_t matrix, const Dims& batch, const Dims& strides) {
  int64_t offset = 0;
  for (int dim = batch.size() - 1; dim >= 0; matrix /= batch[dim--]) {
    offset += matrix % batch[dim] * strides[dim];
  }
  return offset;
}

// Strides that count whole matrices, for an operand whose leading sizes broadcast to `batch`.
inline Dims batch_strides(const Dims& leading, const Dims& batch) {
  Dims strides = leading;
  for (int dim = 0; dim < leading.size(); ++dim) {
    strides[dim] = leading.slice(dim + 1, leading.size()).product();
  }
  return broadcast_strides(leading, strides, batch);
}

}  // namespace sample
