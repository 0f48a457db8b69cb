// What both forms of a runtime share: options, absent hardware, errors, state and registration.
// backend.h builds the form that throws on it, and device.h the form that returns error codes.

#pragma once

#include <new>

#include "etbackend/options.h"

namespace etbackend::runtime_core {

inline void log_error([[maybe_unused]] const char* message) { ET_LOG(Error, "%s", message); }

// Where reasons go. Python replaces it, in the one library that it has built for a runtime.
inline Report default_report = log_error;

inline namespace ETBACKEND_EXCEPTION_MODE {

class Interface : public et::BackendInterface {
 public:
  using Report = runtime_core::Report;
  // Returns null if the hardware is there, and otherwise a reason that outlives the call.
  using WhyUnavailable = const char* (*)();

  // `options` start at their defaults. ExecuTorch's set_option writes into them.
  explicit Interface(et::Span<et::BackendOption> options = {},
                     WhyUnavailable why_unavailable = nullptr)
      : options_(options), why_unavailable_(why_unavailable) {}

  // A runtime is never deleted. Without this, its virtual destructor would link a heap in.
  static void operator delete(void*) {}

  Report report = default_report;

  et::Span<et::BackendOption> options() const { return options_; }

  bool is_available() const final {
    return et::Error::Ok == guarded(report, et::Error::NotFound, [&] {
             const char* reason = why_unavailable_ ? why_unavailable_() : nullptr;
             return reason ? refuse(et::Error::NotFound, reason) : et::Error::Ok;
           });
  }

  et::Error set_option(et::BackendOptionContext&, const et::Span<et::BackendOption>& given) final {
    if (!accepts({given.data(), given.size()})) return et::Error::InvalidArgument;
    for (const et::BackendOption& option : given) declared(option)->value = option.value;
    return et::Error::Ok;
  }

  et::Error get_option(et::BackendOptionContext&, et::Span<et::BackendOption>& wanted) final {
    for (const et::BackendOption& option : wanted) {
      if (!declared(option)) return et::Error::InvalidArgument;
    }
    for (et::BackendOption& option : wanted) option.value = declared(option)->value;
    return et::Error::Ok;
  }

  et::Result<et::DelegateHandle*> init(et::BackendInitContext& context, et::FreeableBuffer* blob,
                                       et::ArrayRef<et::CompileSpec> specs) const final {
    if (!accepts(context.runtime_specs())) return et::Error::InvalidArgument;
    Holder* holder = context.get_runtime_allocator()->allocateInstance<Holder>();
    if (!holder) return no_room();
    new (holder) Holder();
    et::Error error = guarded(report, et::Error::InvalidProgram, [&] {
      return load_delegate(*blob, LoadContext(context, specs, options_), holder->handle);
    });
    if (error != et::Error::Ok) return error;
    holder->in_place = updates_in_place(holder->handle);
    if ((error = shared_.join(*holder, context, specs, report)) == et::Error::Ok) return holder;
    destroy(holder);
    return error;
  }

  et::Error execute(et::BackendExecutionContext& context, et::DelegateHandle* handle,
                    et::Span<et::EValue*> given) const final {
    Holder& holder = *static_cast<Holder*>(handle);
    return SharedState::execute(holder, given, [&](et::Span<et::EValue*> arguments) {
      return guarded(report, et::Error::InvalidArgument,
                     [&] { return run_delegate(holder.handle, context, arguments); });
    });
  }

  void destroy(et::DelegateHandle* handle) const final {
    if (!handle) return;
    Holder& holder = *static_cast<Holder*>(handle);
    (void)guarded(report, et::Error::Internal, [&] {
      destroy_delegate(holder.handle);
      return et::Error::Ok;
    });
    shared_.leave(holder);
  }

 protected:
  virtual et::Error load_delegate(et::FreeableBuffer& blob, const LoadContext& context,
                                  et::DelegateHandle*& handle) const = 0;
  virtual et::Error run_delegate(et::DelegateHandle* handle, et::BackendExecutionContext& context,
                                 et::Span<et::EValue*> arguments) const = 0;
  virtual void destroy_delegate(et::DelegateHandle* handle) const = 0;
  virtual bool updates_in_place(et::DelegateHandle*) const { return false; }

  et::Error no_room() const {
    return refuse(et::Error::MemoryAllocationFailed,
                  "The method's allocator has no room for the delegate. Give it more memory.");
  }

  et::Error refuse(et::Error code, const char* reason) const {
    report(reason);
    return code;
  }

 private:
  using Holder = SharedState::Holder;

  // The declaration with the same key. If there is none, it reports that and returns null.
  et::BackendOption* declared(const et::BackendOption& given) const {
    et::BackendOption* found = find_option(options_, key_of(given));
    if (!found) complain(given, "is not one that this runtime declares. Check its spelling");
    return found;
  }

  bool accepts(et::Span<const et::BackendOption> given) const {
    const char* const demands[] = {"must be a bool", "must be an int", "must be a string"};
    for (const et::BackendOption& option : given) {
      const et::BackendOption* known = declared(option);
      if (!known) return false;
      if (known->value.index() != option.value.index()) {
        complain(option, demands[known->value.index()]);
        return false;
      }
    }
    return true;
  }

  // Without snprintf, which brings a heap with it on some C libraries.
  void complain(const et::BackendOption& option, std::string_view problem) const {
    char message[et::kMaxOptionKeyLength + 96] = {};
    char* end = message;
    const std::string_view parts[] = {"The option '", key_of(option), "' ", problem, "."};
    for (std::string_view part : parts) end = std::copy(part.begin(), part.end(), end);
    report(message);
  }

  et::Span<et::BackendOption> options_;
  WhyUnavailable why_unavailable_;
  mutable SharedState shared_;
};

}  // namespace ETBACKEND_EXCEPTION_MODE

// Puts what `make` returns in static memory, where it is never destroyed, since a program may
// outlive static objects. Call it once with each function.
template <class Make>
auto* make_permanent(Make make) {
  using Made = decltype(make());
  alignas(Made) static unsigned char memory[sizeof(Made)];
  return new (memory) Made(make());
}

}  // namespace etbackend::runtime_core

// ETBACKEND_REGISTER(id, runtime) makes a runtime of either form known to ExecuTorch.
#ifdef ETBACKEND_PYTHON
// register(backend, native=True) calls these, and registers the result under the backend's own id.
#define ETBACKEND_REGISTER(id, ...)                                                          \
  static ::etbackend::runtime_core::Interface* etbackend_instance;                           \
  extern "C" __attribute__((visibility("default"))) ::etbackend::et::BackendInterface*       \
  etbackend_runtime(::etbackend::runtime_core::Report etbackend_report) {                    \
    ::etbackend::runtime_core::default_report = etbackend_report;                            \
    if (etbackend_instance) return etbackend_instance;                                       \
    return etbackend_instance =                                                              \
               ::etbackend::runtime_core::make_permanent([] { return __VA_ARGS__; });        \
  }                                                                                          \
  extern "C" __attribute__((visibility("default"))) const ::etbackend::et::BackendOption*    \
  etbackend_option(size_t etbackend_index) {                                                 \
    const auto etbackend_all = etbackend_instance->options();                                \
    return etbackend_index < etbackend_all.size() ? &etbackend_all[etbackend_index] : nullptr; \
  }
#else
// In an application, the runtime registers itself before main().
#define ETBACKEND_REGISTER(id, ...)                                                              \
  [[maybe_unused]] static const auto etbackend_registration = ::etbackend::et::register_backend( \
      {id, ::etbackend::runtime_core::make_permanent([] { return __VA_ARGS__; })});
#endif
