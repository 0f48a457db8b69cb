// Functions of one row. Part of simd_loops.h.

inline Vector magnitude(Vector x) { return (Vector)((Integers)x & INT32_MAX); }

inline float total(Vector x) {
  float result = 0;
  for (int lane = 0; lane < kLanes; ++lane) result += x[lane];
  return result;
}

constexpr float kRounder = 12582912;  // Adding 1.5 * 2^23 leaves an integer in the low bits.

// exp(x) for x <= 0, as 2^n exp(r) with a Taylor series in r. Subnormal results become zero.
inline Vector exp_negative(Vector x) {
  const Integers underflows = x < -87.0f;
  x = underflows ? Vector{} : x;
  const Vector shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Vector series = r * (1.0f / 720) + 1.0f / 120;
  for (float term : {1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + term;
  const Vector power = (Vector)((((Integers)shifted + 127) & 0xFF) << 23);
  return underflows ? Vector{} : series * power;
}

inline Vector sigmoid(Vector x) {
  const Vector e = exp_negative(-magnitude(x));
  return (x < 0.0f ? e : splat(1)) / (1.0f + e);
}

inline Vector tanh(Vector x) {
  const Vector e = exp_negative(-2.0f * magnitude(x)), far = (1.0f - e) / (1.0f + e), x2 = x * x;
  const Vector near = x * (1.0f + x2 * (-1.0f / 3 + x2 * (2.0f / 15 - x2 * (17.0f / 315))));
  return magnitude(x) < 0.2f ? near : x < 0.0f ? -far : far;
}

// erfc is formula 7.1.26 of Abramowitz and Stegun, whose error is below 1.5e-7.
inline Vector gelu(Vector x) {
  const Vector t = 1.0f / (1.0f + magnitude(x) * (0.3275911f * 0.70710678f));
  Vector series = t * 1.061405429f - 1.453152027f;
  for (float term : {1.421413741f, -0.284496736f, 0.254829592f}) series = series * t + term;
  const Vector tail = 0.5f * t * series * exp_negative(-0.5f * x * x);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

inline Vector gelu_tanh(Vector x) { return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x)); }
inline Vector silu(Vector x) { return x * sigmoid(x); }
inline Vector square(Vector x) { return x * x; }
inline Vector cube(Vector x) { return x * x * x; }

template <Vector (*kFunction)(Vector)>
[[gnu::flatten]] void map(const float* in, float* out, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(out + i, kFunction(load(in + i, count - i)), count - i);
  }
}

void activate(const Activation& activation, const float* in, float* out, int64_t count) {
  switch (activation.kind) {
    case Activation::kGelu: return map<gelu>(in, out, count);
    case Activation::kGeluTanh: return map<gelu_tanh>(in, out, count);
    case Activation::kSilu: return map<silu>(in, out, count);
    case Activation::kSigmoid: return map<sigmoid>(in, out, count);
    case Activation::kTanh: return map<tanh>(in, out, count);
    case Activation::kSquare: return map<square>(in, out, count);
    case Activation::kCube: return map<cube>(in, out, count);
    case Activation::kClamp: break;
  }
  const float low = activation.low, high = activation.high;
  for (int64_t i = 0; i < count; i += kLanes) {
    store(out + i, clamp(load(in + i, count - i), low, high), count - i);
  }
}

void combine(Arithmetic arithmetic, const float* left, int64_t left_step, const float* right,
             int64_t right_step, float* out, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector x = left_step ? load(left + i, count - i) : splat(*left);
    const Vector y = right_step ? load(right + i, count - i) : splat(*right);
    switch (arithmetic) {
      case Arithmetic::kAdd: store(out + i, x + y, count - i); break;
      case Arithmetic::kSubtract: store(out + i, x - y, count - i); break;
      case Arithmetic::kMultiply: store(out + i, x * y, count - i); break;
      case Arithmetic::kDivide: store(out + i, x / y, count - i); break;
    }
  }
}

void add_products(const float* left, const float* right, float* sums, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t rest = count - i;
    store(sums + i, load(sums + i, rest) + load(left + i, rest) * load(right + i, rest), rest);
  }
}

void dot_rows(const float* matrix, const float* vector, float* out, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row, matrix += columns) {
    Vector sums = {};
    for (int64_t i = 0; i < columns; i += kLanes) {
      sums += load(matrix + i, columns - i) * load(vector + i, columns - i);
    }
    out[row] = total(sums);
  }
}

void mix_rows(const float* vector, const float* matrix, float* out, int64_t rows, int64_t columns) {
  std::fill_n(out, columns, 0.0f);
  for (int64_t row = 0; row < rows; ++row, matrix += columns) {
    for (int64_t i = 0; i < columns; ++i) out[i] += vector[row] * matrix[i];
  }
}

// Halving a long row keeps the rounding error from growing with its length.
template <bool kSquares>
float sum_around(float center, const float* in, int64_t count) {
  if (count > 1024) {
    const int64_t half = count / 2 / kLanes * kLanes;
    return sum_around<kSquares>(center, in, half) +
           sum_around<kSquares>(center, in + half, count - half);
  }
  Vector sums = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector x = load(in + i, count - i, center) - center;
    sums += kSquares ? x * x : x;
  }
  return total(sums);
}

float sum(const float* in, int64_t count) { return sum_around<false>(0, in, count); }

[[gnu::flatten]] bool softmax(const float* in, float* out, int64_t count) {
  Vector peaks = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector x = load(in + i, count - i, -kInfinity);
    peaks = x > peaks ? x : peaks;
  }
  float peak = -kInfinity;
  for (int lane = 0; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
  bool has_weight = peak > -kInfinity;
  for (int64_t i = 0; !has_weight && i < count; ++i) has_weight = std::isnan(in[i]);
  for (int64_t i = 0; i < count; i += kLanes) {
    store(out + i, exp_negative(load(in + i, count - i, peak) - peak), count - i);
  }
  const float scale = 1 / sum(out, count);
  for (int64_t i = 0; i < count; i += kLanes) {
    store(out + i, load(out + i, count - i) * scale, count - i);
  }
  return has_weight;
}

Moments normalize(const float* in, const float* weight, const float* bias, float epsilon,
                  float* out, int64_t count) {
  const float mean = sum(in, count) / count;
  const float scale = 1 / std::sqrt(sum_around<true>(mean, in, count) / count + epsilon);
  for (int64_t i = 0; i < count; i += kLanes) {
    Vector x = (load(in + i, count - i) - mean) * scale;
    if (weight) x *= load(weight + i, count - i);
    if (bias) x += load(bias + i, count - i);
    store(out + i, x, count - i);
  }
  return {mean, scale};
}
