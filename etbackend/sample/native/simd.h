// The inner loops, built once for each instruction set. They work on raw float32 rows.

#pragma once

#include <cstdint>
#include <limits>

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
};

// The widest that this processor runs, or the one that ETBACKEND_SAMPLE_ISA names.
const Simd& choose_simd();

}  // namespace sample
