// The matrix kernel. Part of simd_loops.h.

constexpr int kPanelWidth = kLanes * kTileVectors;
// A block of `a` and of `c` stays in the second-level cache while the panels pass over it.
constexpr int64_t kBlockDepth = 768, kBlockColumns = 32 * kPanelWidth;

// What all the tiles of one panel share.
struct Panel {
  const float* b;
  const float* bias;
  int64_t depth, a_stride;
  float low, high;
  // Weights come from main memory, so each tile fetches its share of the next panel.
  uintptr_t prefetch, prefetch_step;
};

// kRows by kPanelWidth results, summed in registers. `addend` has the stride of `c`.
template <int kRows>
[[gnu::noinline]] void tile(Panel& panel, const float* a, const float* addend, float* c,
                            int64_t c_stride) {
  Vector sums[kRows][kTileVectors];
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
    for (int at = 0; at < kPanelWidth; at += 16) {  // A cache line holds 16.
      __builtin_prefetch(c + row * c_stride + at, 1);
      if (addend) __builtin_prefetch(addend + row * c_stride + at);
    }
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) sums[row][v] = load(panel.bias + v * kLanes);
  }
  const float* b = panel.b;
  uintptr_t prefetch = panel.prefetch;
#pragma GCC unroll 4
  for (int64_t k = 0; k < panel.depth; ++k, b += kPanelWidth, prefetch += panel.prefetch_step) {
    __builtin_prefetch(reinterpret_cast<const void*>(prefetch), 0, 2);
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
      const Vector x = splat(a[row * panel.a_stride + k]);
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) sums[row][v] += x * load(b + v * kLanes);
    }
  }
  panel.prefetch = prefetch;
  const float low = panel.low, high = panel.high;
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) {
      const int64_t at = row * c_stride + v * kLanes;
      store(c + at, clamp(addend ? sums[row][v] + load(addend + at) : sums[row][v], low, high));
    }
  }
}

template <int kRows = kTileRows>
void short_tile(int64_t rows, Panel& panel, const float* a, const float* addend, float* c,
                int64_t c_stride) {
  if (rows == kRows) return tile<kRows>(panel, a, addend, c, c_stride);
  if constexpr (kRows > 1) short_tile<kRows - 1>(rows, panel, a, addend, c, c_stride);
}

// The last panel may be narrower than a tile, which then goes through a buffer.
void narrow_tile(int64_t rows, int64_t columns, Panel& panel, const float* a, const float* addend,
                 float* c, int64_t c_stride) {
  float buffer[kTileRows * kPanelWidth] = {};
  for (int64_t row = 0; addend && row < rows; ++row) {
    std::copy_n(addend + row * c_stride, columns, buffer + row * kPanelWidth);
  }
  short_tile(rows, panel, a, buffer, buffer, kPanelWidth);
  for (int64_t row = 0; row < rows; ++row) {
    std::copy_n(buffer + row * kPanelWidth, columns, c + row * c_stride);
  }
}

// Adds the terms from `k` to `k + depth` to the panel of `c` that starts at `column`.
void multiply_panel(const Product<float>& p, int64_t column, int64_t k, int64_t depth) {
  const int64_t columns = std::min<int64_t>(kPanelWidth, p.columns - column);
  const int64_t tiles = (p.rows + kTileRows - 1) / kTileRows;
  const Activation limits = k + depth == p.depth ? p.activation : Activation();
  float bias[kPanelWidth] = {};
  if (p.bias && k == 0) std::copy_n(p.bias + column, columns, bias);
  const float* b = p.b + column * p.depth + k * kPanelWidth;
  Panel panel = {b,
                 bias,
                 depth,
                 p.a_stride,
                 limits.low,
                 limits.high,
                 reinterpret_cast<uintptr_t>(b) + p.depth * kPanelWidth * sizeof(float),
                 (kPanelWidth * sizeof(float) + tiles - 1) / tiles};
  const float* addends = k == 0 ? p.residual : p.c;
  for (int64_t row = 0, rows; row < p.rows; row += rows) {
    // A tile of one or two rows is slow, so the last two tiles share what is left.
    const int64_t left = p.rows - row, at = row * p.c_stride + column;
    rows = left <= kTileRows ? left : std::min<int64_t>(kTileRows, (left + 1) / 2);
    const float* a = p.a + row * p.a_stride + k;
    const float* addend = addends ? addends + at : nullptr;
    if (columns == kPanelWidth) {
      short_tile(rows, panel, a, addend, p.c + at, p.c_stride);
    } else {
      narrow_tile(rows, columns, panel, a, addend, p.c + at, p.c_stride);
    }
  }
}

void multiply(const Product<float>& p) {
  if (p.rows == 0) return;
  const int64_t passes = std::max<int64_t>((p.depth + kBlockDepth - 1) / kBlockDepth, 1);
  for (int64_t first = 0; first < p.columns; first += kBlockColumns) {
    const int64_t end = std::min(first + kBlockColumns, p.columns);
    for (int64_t pass = 0; pass < passes; ++pass) {
      const int64_t k = p.depth * pass / passes, depth = p.depth * (pass + 1) / passes - k;
      for (int64_t column = first; column < end; column += kPanelWidth) {
        multiply_panel(p, column, k, depth);
      }
    }
    // The tiles clamp. Any other activation follows while the block is still in the cache.
    for (int64_t row = 0; p.activation.kind != Activation::kClamp && row < p.rows; ++row) {
      float* results = p.c + row * p.c_stride + first;
      activate(p.activation, results, results, end - first);
    }
  }
}
