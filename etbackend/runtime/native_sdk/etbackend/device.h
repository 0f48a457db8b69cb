// Options, absent hardware, and a runtime that needs no exceptions, no RTTI and no heap:
//
//   struct MyDelegate {
//     et::Error load(std::string_view blob, const LoadContext& context);
//     et::Error execute(et::BackendExecutionContext& context, et::Span<et::EValue*> arguments);
//   };
//   static et::BackendOption options[] = {make_option("cores", 1), make_option("mode", "fast")};
//   static const char* why_unavailable() { return chip_answers() ? nullptr : "It is off."; }
//
//   ETBACKEND_REGISTER("MyBackend", BareRuntime<MyDelegate>(options, why_unavailable))
//
// A runtime that throws includes backend.h as well, and gives the same two to ETBACKEND_RUNTIME.

#pragma once

#include <utility>

#include "etbackend/interface.h"

namespace etbackend {

using runtime_core::LoadContext;
using runtime_core::make_option;

// Reports the reason, to ExecuTorch's log or to Python, and returns the code.
inline et::Error report_error(et::Error code, const char* reason) {
  runtime_core::default_report(reason);
  return code;
}

// Each delegate is a `Loaded`, built in the method's allocator. Its blob stays where it is, which
// may be flash, for as long as the delegate lives.
template <class Loaded>
class BareRuntime final : public runtime_core::Interface {
 public:
  using Interface::Interface;

 private:
  // Destroys a delegate whose load does not succeed, however it fails.
  struct Pending {
    ~Pending() noexcept(false) {
      if (delegate) delegate->~Loaded();
    }
    Loaded* delegate;
  };

  et::Error load_delegate(et::FreeableBuffer& blob, const LoadContext& context,
                          et::DelegateHandle*& handle) const override {
    et::MemoryAllocator* allocator = context.init_context().get_runtime_allocator();
    void* memory = allocator->allocate(sizeof(Loaded), alignof(Loaded));
    if (!memory) return no_room();
    Pending pending{new (memory) Loaded()};
    const std::string_view bytes(static_cast<const char*>(blob.data()), blob.size());
    const et::Error error = pending.delegate->load(bytes, context);
    if (error == et::Error::Ok) handle = std::exchange(pending.delegate, nullptr);
    return error;
  }

  et::Error run_delegate(et::DelegateHandle* handle, et::BackendExecutionContext& context,
                         et::Span<et::EValue*> arguments) const override {
    return static_cast<Loaded*>(handle)->execute(context, arguments);
  }

  void destroy_delegate(et::DelegateHandle* handle) const override {
    static_cast<Loaded*>(handle)->~Loaded();
  }
};

}  // namespace etbackend
