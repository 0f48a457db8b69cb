// Included by simd.cpp once for each instruction set, after it has set kLanes and the tile's size.

using Vector = float __attribute__((vector_size(4 * kLanes)));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));

inline Vector splat(float number) { return number - Vector{}; }

inline Vector load(const float* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

inline void store(float* to, Vector vector) { std::memcpy(to, &vector, sizeof vector); }

// These two touch no memory beyond the `count` elements that are left in a row.
inline Vector load(const float* from, int64_t count, float filler = 0) {
  if (__builtin_expect(count >= kLanes, true)) return load(from);
  float lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane < count ? from[lane] : filler;
  return load(lanes);
}

inline void store(float* to, Vector vector, int64_t count) {
  if (__builtin_expect(count >= kLanes, true)) return store(to, vector);
  float lanes[kLanes];
  store(lanes, vector);
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) to[lane] = lanes[lane];
  }
}

// Written so that a NaN passes through.
inline Vector clamp(Vector x, float low, float high) {
  x = x < splat(low) ? splat(low) : x;
  return x > splat(high) ? splat(high) : x;
}

#include "simd_rows.h"
#include "simd_product.h"
#include "simd_packed.h"
#include "simd_winograd.h"

constexpr Simd kSimd = {kName,        kTileRows,       kPanelWidth, multiply, activate,
                        combine,      add_products,    softmax,     sum,      normalize,
                        quantize_row, multiply_packed, dot_rows,    mix_rows, spread_tile,
                        collect_tile};
