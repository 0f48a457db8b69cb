// The four bytes that end a blob: zlib's CRC-32 of all before them, in little-endian order.

#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace etbackend {

inline uint32_t crc32(std::string_view bytes) {
  uint32_t crc = ~0u;
  for (uint8_t byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0xEDB88320 : 0);
  }
  return ~crc;
}

// The bytes before the checksum, if it matches.
inline std::optional<std::string_view> without_checksum(std::string_view blob) {
  if (blob.size() < 4) return {};
  const std::string_view body = blob.substr(0, blob.size() - 4);
  uint32_t stored = 0;
  for (int i = 0; i < 4; ++i) stored |= uint32_t(uint8_t(blob[body.size() + i])) << 8 * i;
  if (crc32(body) != stored) return {};
  return body;
}

}  // namespace etbackend
