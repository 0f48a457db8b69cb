// Errors are exceptions inside a runtime. backend.h turns them into ExecuTorch's error codes.

#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace etbackend {

struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void append(std::string& message, std::string_view text) { message += text; }
inline void append(std::string& message, int64_t number) { message += std::to_string(number); }

// Throws a Failure whose message is the parts, joined.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::string message;
  (append(message, parts), ...);
  throw Failure(message);
}

// Allocates only if it fails, so kernels can call it on every run.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

}  // namespace etbackend
