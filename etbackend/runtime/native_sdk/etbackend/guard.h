// Turns whatever a runtime throws into an error code, since ExecuTorch expects no exception.

#pragma once

#include <executorch/runtime/core/error.h>

#ifdef __cpp_exceptions
#include <exception>

#include "error.h"
// One program may hold code of both kinds, and its linker must not take one for the other.
#define ETBACKEND_EXCEPTION_MODE with_exceptions
#else
#define ETBACKEND_EXCEPTION_MODE without_exceptions
#endif

namespace etbackend {

namespace et = executorch::runtime;

// Runtimes say `using namespace etbackend` beside names of their own, so these keep out of it.
namespace runtime_core {

// Takes the reason for an error code.
using Report = void (*)(const char* message);

inline namespace ETBACKEND_EXCEPTION_MODE {

// Returns what `call` does. If it throws, reports why and returns `on_exception`.
template <class Call>
et::Error guarded([[maybe_unused]] Report report, [[maybe_unused]] et::Error on_exception,
                  const Call& call) {
#ifdef __cpp_exceptions
  try {
    return call();
  } catch (const IncompatibleBlobFailure& error) {
    report(error.what());
    return et::Error::DelegateInvalidCompatibility;
  } catch (const std::exception& error) {
    report(error.what());
  } catch (...) {
    // This is no C++ exception: glibc ends a thread by unwinding it, and aborts if that is stopped.
    if (!std::current_exception()) throw;
    report("The C++ runtime threw something that is not a std::exception. Catch it there, and "
           "call etbackend::fail() with the reason.");
  }
  return on_exception;
#else
  return call();
#endif
}

}  // namespace ETBACKEND_EXCEPTION_MODE
}  // namespace runtime_core
}  // namespace etbackend
