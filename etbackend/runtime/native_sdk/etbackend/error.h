// Errors are exceptions inside a runtime. guard.h turns them into ExecuTorch's error codes.

#pragma once

#ifndef __cpp_exceptions
#error "This header needs exceptions. Add -fexceptions, or use only etbackend/device.h."
#endif

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace etbackend {

struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The blob is sound, but of a version that this runtime does not read.
struct IncompatibleBlobFailure : Failure {
  using Failure::Failure;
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

// The same, but ExecuTorch gets Error::DelegateInvalidCompatibility.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail_incompatible(const Parts&... parts) {
  std::string message;
  (append(message, parts), ...);
  throw IncompatibleBlobFailure(message);
}

// Allocates only if it fails, so kernels can call it on every run.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

}  // namespace etbackend
