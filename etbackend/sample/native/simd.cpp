// Builds the same loops for each instruction set, and chooses one when a delegate loads.
//
// A tile of kTileRows by kTileVectors sums must fit in the vector registers, beside one row of the
// packed operand and one broadcast number.

#include "simd.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "etbackend/error.h"

#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) \
  PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

namespace sample {
namespace {

namespace baseline {
#ifdef __aarch64__
constexpr const char* kName = "neon";
constexpr int kLanes = 4, kTileRows = 6, kTileVectors = 3;
#else
constexpr const char* kName = "baseline";
constexpr int kLanes = 4, kTileRows = 4, kTileVectors = 2;
#endif
#include "simd_loops.h"

inline Shorts multiply_bytes(Words unsigned_bytes, Words signed_bytes, Shorts sums) {
  const Shorts x = (Shorts)unsigned_bytes, y = (Shorts)signed_bytes;
  return sums + (x & 0xFF) * ((Shorts)(signed_bytes << 8) >> 8) + (x >> 8) * (y >> 8);
}
inline Integers add_pairs(Shorts x) {
  return ((Integers)((Words)x << 16) >> 16) + ((Integers)x >> 16);
}
}  // namespace baseline

#ifdef __x86_64__
BEGIN_TARGET("avx2,fma")
namespace avx2 {
constexpr const char* kName = "avx2";
constexpr int kLanes = 8, kTileRows = 6, kTileVectors = 2;
#include "simd_loops.h"

inline Shorts multiply_bytes(Words x, Words y, Shorts sums) {
  return sums + (Shorts)_mm256_maddubs_epi16((__m256i)x, (__m256i)y);
}
inline Integers add_pairs(Shorts x) {
  return (Integers)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1));
}
}  // namespace avx2
END_TARGET

BEGIN_TARGET("avx512f,avx512bw,avx2,fma")
namespace avx512 {
constexpr const char* kName = "avx512";
constexpr int kLanes = 16, kTileRows = 8, kTileVectors = 2;
#include "simd_loops.h"

inline Shorts multiply_bytes(Words x, Words y, Shorts sums) {
  return sums + (Shorts)_mm512_maddubs_epi16((__m512i)x, (__m512i)y);
}
inline Integers add_pairs(Shorts x) {
  return (Integers)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1));
}
}  // namespace avx512
END_TARGET

BEGIN_TARGET("avx512vnni,avx512f,avx512bw,avx2,fma")
namespace vnni {
constexpr const char* kName = "avx512vnni";
constexpr int kLanes = 16, kTileRows = 8, kTileVectors = 2;
#include "simd_loops.h"

inline Shorts multiply_bytes(Words x, Words y, Shorts sums) {
  return (Shorts)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)x, (__m512i)y);
}
inline Integers add_pairs(Shorts x) { return (Integers)x; }
}  // namespace vnni
END_TARGET
#endif

}  // namespace

const Simd& choose_simd() {
  const std::pair<const Simd&, bool> choices[] = {
#ifdef __x86_64__
      {vnni::kSimd, __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni")},
      {avx512::kSimd, __builtin_cpu_supports("avx512bw")},
      {avx2::kSimd, __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")},
#endif
      {baseline::kSimd, true},
  };
  const char* wanted = std::getenv("ETBACKEND_SAMPLE_ISA");
  std::string runnable;
  for (const auto& [simd, runs] : choices) {
    if (!runs) continue;
    if (!wanted || !*wanted || !std::strcmp(wanted, simd.name)) return simd;
    etbackend::append(runnable, std::string(" ") + simd.name);
  }
  etbackend::fail("ETBACKEND_SAMPLE_ISA is '", wanted, "', and this processor runs:", runnable);
}

}  // namespace sample
