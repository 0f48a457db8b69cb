// `rescale` and `interpolate` of etbackend.quantization, with the same integers as in Python.
// They need no float and no integer of more than 64 bits.

#pragma once

#include <algorithm>
#include <cstdint>

namespace etbackend {

// Returns sum * multiplier / 2^shift, with a tie rounded up. The sum is within 2^61, and the shift
// from 1 to 62. A result beyond 2^(61 - shift), which no chip could hold, may be cut to about that.
inline int64_t rescale(int64_t sum, int32_t multiplier, int shift) {
  // The product may not fit in 64 bits, so it is held as upper * 2^31 + lower.
  constexpr int64_t kUnit = int64_t(1) << 31;
  const int64_t lower = sum % kUnit * multiplier + (int64_t(1) << (shift - 1));
  const int64_t upper = sum / kUnit * multiplier + (lower >> 31);
  if (shift >= 31) return upper >> (shift - 31);
  const int64_t within = std::clamp(upper, -kUnit / 2, kUnit / 2);
  return within * (kUnit >> shift) + ((lower & (kUnit - 1)) >> shift);
}

// Looks an int16 up in an `interpolated_table`. `entry(n)` returns the nth of its 513 entries.
template <class Entry>
int32_t interpolate(Entry entry, int16_t integer) {
  const int32_t place = integer + 32768;
  const int32_t below = entry(place >> 7), above = entry((place >> 7) + 1);
  return below + (((above - below) * (place & 127) + 64) >> 7);
}

}  // namespace etbackend
