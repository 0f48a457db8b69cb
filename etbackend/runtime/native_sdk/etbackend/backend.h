// All that a C++ runtime needs, whatever its blob's format. It mirrors Backend.load in Python:
//
//   std::unique_ptr<etbackend::Delegate> load(std::string_view blob, const etbackend::Weights&);
//   ETBACKEND_RUNTIME("MyBackend", load)
//
// device.h adds options, compile specs and absent hardware, and has a form without exceptions.

#pragma once

#include <executorch/runtime/backend/interface.h>

#include <memory>

#include "etbackend/error.h"
#include "etbackend/interface.h"

namespace etbackend {

// The named data of the program that is being loaded.
class Weights {
 public:
  explicit Weights(const et::NamedDataMap* map) : map_(map) {}

  // The bytes that Graph.store gave this key. They are read-only and may be unaligned.
  et::FreeableBuffer operator[](std::string_view key) const {
    if (key == "empty") return {};
    if (map_) {
      et::Result<et::FreeableBuffer> found = map_->get_data(key);
      if (found.ok()) return std::move(*found);
    }
    fail("The program has no weight with the key '", key,
         "'. If it was saved with a data_path, pass the .ptd from that same save as data_path.");
  }

 private:
  const et::NamedDataMap* map_;
};

// One loaded partition.
class Delegate {
 public:
  virtual ~Delegate() = default;
  // `arguments` are the graph's inputs and then its outputs.
  virtual void execute(et::BackendExecutionContext& context, et::Span<et::EValue*> arguments) = 0;
  // For clean-up that can fail. C++ ends the process if a destructor throws.
  virtual void before_destruction() {}
  // Whether a buffer that methods share may have the same memory as an input and as an output.
  // A call that fails must then leave it as it was.
  virtual bool updates_in_place() const { return false; }
};

// Presents a load function to ExecuTorch, and keeps exceptions from reaching it.
class Runtime final : public runtime_core::Interface {
 public:
  // The blob is freed afterwards, so the delegate copies what it needs of it.
  using Load = std::unique_ptr<Delegate> (*)(std::string_view blob, const Weights& weights);
  using LoadWithContext = std::unique_ptr<Delegate> (*)(std::string_view blob,
                                                        const Weights& weights,
                                                        const runtime_core::LoadContext& context);

  explicit Runtime(Load load, et::Span<et::BackendOption> options = {},
                   WhyUnavailable why_unavailable = nullptr)
      : Interface(options, why_unavailable), load_(load) {}

  // A template, so that a load which could be either stays a `Load`.
  template <class = void>
  explicit Runtime(LoadWithContext load, et::Span<et::BackendOption> options = {},
                   WhyUnavailable why_unavailable = nullptr)
      : Interface(options, why_unavailable), load_with_context_(load) {}

 private:
  et::Error load_delegate(et::FreeableBuffer& blob, const runtime_core::LoadContext& context,
                          et::DelegateHandle*& handle) const override {
    const std::string_view bytes(static_cast<const char*>(blob.data()), blob.size());
    const Weights weights(context.init_context().get_named_data_map());
    auto delegate = load_ ? load_(bytes, weights) : load_with_context_(bytes, weights, context);
    require(bool(delegate), "The C++ runtime's load() returned no delegate. Return one, or call "
                            "etbackend::fail() with the reason.");
    blob.Free();
    handle = delegate.release();
    return et::Error::Ok;
  }

  et::Error run_delegate(et::DelegateHandle* handle, et::BackendExecutionContext& context,
                         et::Span<et::EValue*> arguments) const override {
    static_cast<Delegate*>(handle)->execute(context, arguments);
    return et::Error::Ok;
  }

  void destroy_delegate(et::DelegateHandle* handle) const override {
    const std::unique_ptr<Delegate> delegate(static_cast<Delegate*>(handle));
    delegate->before_destruction();
  }

  bool updates_in_place(et::DelegateHandle* handle) const override {
    return static_cast<Delegate*>(handle)->updates_in_place();
  }

  Load load_ = nullptr;
  LoadWithContext load_with_context_ = nullptr;
};

}  // namespace etbackend

// ETBACKEND_RUNTIME(id, load), and optionally the options and `why_unavailable` of device.h.
#define ETBACKEND_RUNTIME(id, ...) ETBACKEND_REGISTER(id, ::etbackend::Runtime(__VA_ARGS__))
