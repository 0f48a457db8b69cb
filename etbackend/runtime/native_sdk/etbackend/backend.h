// All that a C++ runtime needs, whatever its blob's format. It mirrors Backend.load in Python:
//
//   std::unique_ptr<etbackend::Delegate> load(std::string_view blob, const etbackend::Weights&);
//   ETBACKEND_RUNTIME("MyBackend", load)

#pragma once

#include <executorch/runtime/backend/interface.h>

#include <memory>

#include "etbackend/error.h"

namespace etbackend {

namespace et = executorch::runtime;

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
};

// Presents a load function to ExecuTorch, and keeps exceptions from reaching it.
class Runtime final : public et::BackendInterface {
 public:
  // The blob is freed afterwards, so the delegate copies what it needs of it.
  using Load = std::unique_ptr<Delegate> (*)(std::string_view blob, const Weights& weights);
  using Report = void (*)(const char* message);

  explicit Runtime(Load load) : load_(load) {}

  Report report = [](const char* message) { ET_LOG(Error, "%s", message); };

  bool is_available() const override { return true; }

  et::Result<et::DelegateHandle*> init(et::BackendInitContext& context, et::FreeableBuffer* blob,
                                       et::ArrayRef<et::CompileSpec>) const override {
    try {
      std::string_view bytes(static_cast<const char*>(blob->data()), blob->size());
      std::unique_ptr<Delegate> delegate = load_(bytes, Weights(context.get_named_data_map()));
      blob->Free();
      return delegate.release();
    } catch (const std::exception& error) {
      report(error.what());
      return et::Error::InvalidProgram;
    }
  }

  et::Error execute(et::BackendExecutionContext& context, et::DelegateHandle* handle,
                    et::Span<et::EValue*> arguments) const override {
    try {
      static_cast<Delegate*>(handle)->execute(context, arguments);
      return et::Error::Ok;
    } catch (const std::exception& error) {
      report(error.what());
      return et::Error::InvalidArgument;
    }
  }

  void destroy(et::DelegateHandle* handle) const override { delete static_cast<Delegate*>(handle); }

 private:
  Load load_;
};

}  // namespace etbackend

#ifdef ETBACKEND_PYTHON
// register(backend, native=True) calls this, and registers the result under the backend's own id.
#define ETBACKEND_RUNTIME(id, load)                                                    \
  extern "C" __attribute__((visibility("default"))) ::etbackend::et::BackendInterface* \
  etbackend_runtime(::etbackend::Runtime::Report report) {                             \
    static auto* runtime = new ::etbackend::Runtime(load);                             \
    runtime->report = report;                                                          \
    return runtime;                                                                    \
  }
#else
// In an application, the runtime registers itself before main(). It is never destroyed, since a
// program may outlive static objects.
#define ETBACKEND_RUNTIME(id, load)                           \
  [[maybe_unused]] static const auto etbackend_registration = \
      ::etbackend::et::register_backend({id, new ::etbackend::Runtime(load)});
#endif
