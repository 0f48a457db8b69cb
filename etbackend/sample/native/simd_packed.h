// The kernel for weights of 4 and 8 bits, which reads them as the file has them. Part of
// simd_loops.h.
//
// Each lane of a vector works on another row of the weight, so no sum is taken across lanes.

using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

// These two are all that simd.cpp writes for each instruction set. The first multiplies unsigned
// bytes below 16 by signed ones, and adds each lane's four products to its two halves in `sums`.
// The second adds those halves. With VNNI a lane is one whole sum throughout.
inline Shorts multiply_bytes(Words unsigned_bytes, Words signed_bytes, Shorts sums);
inline Integers add_pairs(Shorts x);

constexpr int kPanel = PackedMatrix::kPanel, kAcross = kPanel / kLanes;

// Loads one `T` for each lane.
template <class T>
Integers load_integers(const void* from) {
  typedef T Narrow __attribute__((vector_size(sizeof(T) * kLanes)));
  Narrow narrow;
  std::memcpy(&narrow, from, sizeof narrow);
  return __builtin_convertvector(narrow, Integers);
}

inline Vector to_float(Integers x) { return __builtin_convertvector(x, Vector); }

inline uint32_t bits_of(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return bits;
}

// The nearest float of that precision. A tie goes to the even one.
inline float narrowed(float x, Precision precision) {
  const uint32_t missing = (1u << precision.missing_bits) - 1;
  const uint32_t is_odd = bits_of(x) >> precision.missing_bits & missing & 1;
  const uint32_t bits = (bits_of(x) + missing / 2 + is_odd) & ~missing;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

void quantize_row(const float* in, float* out, int64_t count, int64_t run, Precision precision) {
  Vector lows = {}, highs = {}, nans = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector x = load(in + i, count - i);
    lows = x < lows ? x : lows;
    highs = x > highs ? x : highs;
    nans += x - x;  // An infinity spoils its whole row too.
  }
  float low = 0, high = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    low = std::min(low, lows[lane]);
    high = std::max(high, highs[lane]);
  }
  const float range = narrowed(high - low, precision);
  const float scale = std::max(narrowed(range / 255, precision), precision.smallest);
  const float inverse = narrowed(1 / scale, precision);
  const float zero_point = std::fmin(-128 - std::nearbyint(narrowed(low / scale, precision)), 127);
  out[0] = scale + total(nans);
  out[1] = zero_point;
  auto* integers = reinterpret_cast<int8_t*>(out + 2 + count / run);
  for (int64_t i = 0; i < count; ++i) {
    const float steps = std::max(narrowed(in[i] * inverse, precision), -128 - zero_point);
    integers[i] = int8_t(bits_of(std::min(steps, 127 - zero_point) + kRounder + zero_point));
  }
  for (int64_t first = 0; first < count; first += run) {
    int sum = 0;
    for (int64_t i = first; i < first + run; ++i) sum += integers[i];
    out[2 + first / run] = sum;
  }
}

// One run of one panel. Its weights are unsigned, and stand for their distance from `zeros`.
struct Run {
  const uint32_t* words;
  int64_t number, length;
  Vector scales[kAcross], zeros[kAcross];
};

// Adds a run's products with quantized rows, whose integers start at `integers_at`.
template <int kBits, int kRows>
void add_run(const Run& run, const float* a, int64_t stride, int64_t integers_at,
             Vector (&totals)[kRows][kAcross]) {
  // A weight of 8 bits is two of 4, so that no product can overflow.
  Shorts lows[kRows][kAcross] = {}, highs[kRows][kAcross] = {};
  const float* x = a + integers_at + run.number * run.length / 4;
  const uint32_t* words = run.words;
#pragma GCC unroll 1  // Unrolled, its products no longer fit in the registers.
  for (int64_t k = 0; k < run.length; k += 32 / kBits, x += 8 / kBits, words += kPanel) {
    __builtin_prefetch(words + 32 * kPanel);
    for (int half = 0; half < 2; ++half) {
      for (int row = 0; row < kRows; ++row) {
        uint32_t four;
        std::memcpy(&four, x + row * stride + (kBits == 4 ? half : 0), sizeof four);
        for (int v = 0; v < kAcross; ++v) {
          const Words word = (Words)load_integers<int32_t>(words + v * kLanes);
          Shorts& sums = (kBits == 8 && half ? highs : lows)[row][v];
          sums = multiply_bytes(word >> 4 * half & 0x0F0F0F0F, four + Words{}, sums);
        }
      }
    }
  }
  for (int row = 0; row < kRows; ++row) {
    const float sum = a[row * stride + 2 + run.number];
    for (int v = 0; v < kAcross; ++v) {
      Integers products = add_pairs(lows[row][v]);
      if (kBits == 8) products += 16 * add_pairs(highs[row][v]);
      totals[row][v] += run.scales[v] * (to_float(products) - run.zeros[v] * sum);
    }
  }
}

// The same for rows of floats.
template <int kBits, int kRows>
void add_run(const Run& run, const float* a, int64_t stride, Vector (&totals)[kRows][kAcross]) {
  Vector sums[kRows][kAcross] = {};
  const float* x = a + run.number * run.length;
  const uint32_t* words = run.words;
  for (int64_t k = 0; k < run.length; k += 32 / kBits, words += kPanel) {
    __builtin_prefetch(words + 32 * kPanel);
    for (int i = 0; i < 32 / kBits; ++i) {
      for (int v = 0; v < kAcross; ++v) {
        const Integers word = load_integers<int32_t>(words + v * kLanes);
        const Integers integer = word >> PackedMatrix::shift(kBits, i) & ((1 << kBits) - 1);
        const Vector weight = to_float(integer) - run.zeros[v];
        for (int row = 0; row < kRows; ++row) sums[row][v] += weight * x[row * stride + k + i];
      }
    }
  }
  for (int row = 0; row < kRows; ++row) {
    for (int v = 0; v < kAcross; ++v) totals[row][v] += run.scales[v] * sums[row][v];
  }
}

// Computes kRows rows of the panel of results that starts at `column`. kBlock is the weight's block
// if that is one run, or 0 for any block.
template <int kBits, int kRows, bool kQuantized, int kBlock>
[[gnu::flatten, gnu::noinline]] void packed_tile(const PackedProduct& p, int64_t first_row,
                                                 int64_t column) {
  const PackedMatrix& b = p.b;
  const float* a = p.a + first_row * p.a_stride;
  const int64_t length = kBlock ? kBlock : b.run(), runs = kBlock ? 1 : b.block / length;
  const int64_t blocks = b.depth / (runs * length);
  Vector totals[kRows][kAcross] = {};
  Run run = {b.words + column * b.depth * kBits / 32, 0, length};
  for (int64_t block = 0; block < blocks; ++block) {
    for (int v = 0; v < kAcross; ++v) {
      const int64_t at = column * blocks + block * kPanel + v * kLanes;
      run.scales[v] =
          b.has_short_scales
              ? (Vector)(load_integers<uint16_t>(static_cast<const uint16_t*>(b.scales) + at) << 16)
              : load(static_cast<const float*>(b.scales) + at);
      run.zeros[v] = splat(1 << (kBits - 1));
      if (b.zero_points) run.zeros[v] += to_float(load_integers<int8_t>(b.zero_points + at));
    }
    for (int64_t i = 0; i < runs; ++i, ++run.number, run.words += length * kBits / 32 * kPanel) {
      if constexpr (kQuantized) {
        add_run<kBits>(run, a, p.a_stride, 2 + blocks * runs, totals);
      } else {
        add_run<kBits>(run, a, p.a_stride, totals);
      }
    }
  }
  for (int row = 0; row < kRows; ++row, a += p.a_stride) {
    for (int v = 0; v < kAcross; ++v) {
      const int64_t first = column + v * kLanes, count = p.end - first;
      if (count <= 0) continue;
      Vector result = totals[row][v] * b.factor;
      if (kQuantized) result = (result - a[1] * load(p.b_sums + first, count)) * a[0];
      if (p.bias) result += load(p.bias + first, count);
      store(p.c + (first_row + row) * p.c_stride + first, result, count);
    }
  }
}

template <int kBits, bool kQuantized, int kBlock = 0>
void multiply_packed(const PackedProduct& p) {
  // Eight vectors of sums, which is what the registers have room for.
  constexpr int kRows = (kQuantized && kBits == 8 ? 4 : 8) / kAcross;
  for (int64_t column = p.first; column < p.end; column += kPanel) {
    int64_t row = 0;
    for (; row + kRows <= p.rows; row += kRows) {
      packed_tile<kBits, kRows, kQuantized, kBlock>(p, row, column);
    }
    for (; row < p.rows; ++row) packed_tile<kBits, 1, kQuantized, kBlock>(p, row, column);
  }
}

void multiply_packed(const PackedProduct& p) {
  // The usual form has its own loops, whose lengths the compiler knows.
  if (p.b_sums && p.b.bits == 4 && p.b.block == 32) return multiply_packed<4, true, 32>(p);
  if (p.b_sums) return p.b.bits == 4 ? multiply_packed<4, true>(p) : multiply_packed<8, true>(p);
  return p.b.bits == 4 ? multiply_packed<4, false>(p) : multiply_packed<8, false>(p);
}
