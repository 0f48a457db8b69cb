// The inner loops, built once for each instruction set. They work on raw float32 rows.

#pragma once

#include <cstdint>
#include <limits>
#include <numeric>

namespace sample {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A function of one element. The default changes nothing.
struct Activation {
  enum Kind { kClamp, kGelu, kGeluTanh, kSilu, kSigmoid, kTanh, kSquare, kCube };
  Kind kind = kClamp;
  float low = -kInfinity, high = kInfinity;
};

enum class Arithmetic { kAdd, kSubtract, kMultiply, kDivide };

// c = activation(a b + bias + residual), for one thread.
template <class T>
struct Product {
  int64_t rows, columns, depth;
  const T* a;
  int64_t a_stride;
  const T* b;  // Packed, as [panel][depth][panel_width].
  T* c;
  int64_t c_stride;
  const T* bias = nullptr;      // One for each column.
  const T* residual = nullptr;  // Laid out like c, and may be c.
  Activation activation = {};
};

// A weight of 4 or 8 bits as the file has it, in panels of 16 rows. docs/format.md has the layout.
struct PackedMatrix {
  static constexpr int64_t kPanel = 16;
  const uint32_t* words;
  const void* scales;
  const int8_t* zero_points;  // Null if they are all zero.
  bool has_short_scales;      // They are then the upper halves of floats.
  float factor;               // Of every scale.
  int bits;
  int64_t depth, block;  // Multiples of 8.

  // How many products are added up as integers. They have one scale, and their sum fits 16 bits.
  int64_t run() const { return std::gcd(block, int64_t(32)); }
  // Where in its word the weight at this place along a row is.
  static constexpr int shift(int bits, int64_t k) { return k % 4 * 8 + k / 4 % (8 / bits) * 4; }
};

// The room that a row takes in int8: its scale, its zero point and the sum of each run, which are
// floats, and then its integers.
inline int64_t quantized_width(int64_t depth, int64_t run) { return 2 + depth / run + depth / 4; }

// The floats in which PyTorch would round a token, whose last bits decide its integers.
struct Precision {
  int missing_bits = 0;  // Of float32's fraction.
  float smallest = std::numeric_limits<float>::min();
};

// c = a b' + bias, for one thread, in the columns from `first` up to `end`.
struct PackedProduct {
  int64_t rows, first, end;
  const float* a;
  int64_t a_stride;
  PackedMatrix b;
  float* c;
  int64_t c_stride;
  const float* b_sums = nullptr;  // Of each row of b. If it is given, `a` has quantized rows.
  const float* bias = nullptr;
};

struct Moments {
  float mean, inverse_deviation;
};

struct Simd {
  const char* name;
  int64_t tile_rows, panel_width;
  void (*multiply)(const Product<float>& product);
  void (*activate)(const Activation& activation, const float* in, float* out, int64_t count);
  // An operand with a step of 0 is one repeated number. Otherwise its step is 1.
  void (*combine)(Arithmetic arithmetic, const float* left, int64_t left_step, const float* right,
                  int64_t right_step, float* out, int64_t count);
  void (*add_products)(const float* left, const float* right, float* sums, int64_t count);
  // Returns false if every element is minus infinity, which gives NaNs.
  bool (*softmax)(const float* in, float* out, int64_t count);
  float (*sum)(const float* in, int64_t count);
  // `weight` and `bias` may be null.
  Moments (*normalize)(const float* in, const float* weight, const float* bias, float epsilon,
                       float* out, int64_t count);
  // Quantizes a row as torchao does a token. `count` is a multiple of `run`.
  void (*quantize_row)(const float* in, float* out, int64_t count, int64_t run,
                       Precision precision);
  void (*multiply_packed)(const PackedProduct& product);
  // out = matrix vector, and out = vector matrix, for a row-major matrix that is used only once.
  void (*dot_rows)(const float* matrix, const float* vector, float* out, int64_t rows,
                   int64_t columns);
  void (*mix_rows)(const float* vector, const float* matrix, float* out, int64_t rows,
                   int64_t columns);
  // A null pixel is outside the image. `channels` is a multiple of 16.
  void (*spread_tile)(const float* const* pixels, float* out, int64_t channels);
  // Returns false if a result is not finite.
  bool (*collect_tile)(const float* in, const float* bias, float* const* pixels, int64_t channels);
};

// The widest that this processor runs, or the one that ETBACKEND_SAMPLE_ISA names.
const Simd& choose_simd();

}  // namespace sample
