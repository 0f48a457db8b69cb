// Lets ExecuTorch's runtime call a backend that is written in Python.
//
// The runtime cannot unregister a backend, so each id gets one Switchboard for the life of the
// process. Python says whether each delegate that is loaded runs in Python or natively.
// bridge.py mirrors the structs and calls the `etb_` functions through ctypes.

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <iostream>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>

#include "native_sdk/etbackend/shared_state.h"

// From Python's stable ABI, declared here so that its headers need not be installed.
extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int);
void Py_DecRef(void*);
void PyErr_Fetch(void**, void**, void**);
void PyErr_Restore(void*, void*, void*);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

using namespace executorch::runtime;
using etbackend::runtime_core::SharedState;

namespace {

enum Kind : int32_t { kTensor, kInt, kDouble, kBool, kOther };

struct Argument {
  EValue* value;
  void* data;
  int64_t integer;
  double real;
  int32_t kind;
  int32_t dtype;
  int32_t rank;
  int32_t sizes[kTensorDimensionLimit];
  int32_t strides[kTensorDimensionLimit];
};
static_assert(kTensorDimensionLimit == 16, "bridge.py assumes this limit");

struct Delegate {
  BackendInterface* native = nullptr;
  bool releases_gil = false;  // While the native backend runs.
  void* handle = nullptr;  // The native backend's, or an owned reference to a Python object.
  const NamedDataMap* named_data = nullptr;
  std::map<std::string, FreeableBuffer> weights;
  std::vector<BackendOption> options;  // Every one that a native backend declares.
  SharedState::Holder shared;          // A native backend keeps its own.
};

using OptionText = std::array<char, kMaxOptionValueLength>;

// A BackendOption without its variant, for options.py.
struct Option {
  char key[kMaxOptionKeyLength];
  OptionText text;
  int32_t integer;
  int32_t type;
};
static_assert(kMaxOptionKeyLength == 64 && kMaxOptionValueLength == 256, "Python assumes these");

// What Python is told about a delegate that is being loaded, and then what it answers.
struct Loading {
  Delegate* delegate;
  const void* blob;
  size_t blob_size;
  const CompileSpec* specs;
  size_t spec_count;
  const Option* options;
  size_t option_count;

  void* handle = nullptr;
  BackendInterface* native = nullptr;
  Error error = Error::InvalidProgram;
  bool releases_gil = false;
};

// A callback that dies has no defined return value, so each reports through pointers.
struct Callbacks {
  void (*is_available)(const char* id, bool* available);
  void (*set_options)(const char* id, Option*, size_t count, bool* succeeded);
  void (*get_options)(const char* id, Option*, size_t count, bool* succeeded);
  void (*load)(const char* id, Loading*);
  void (*execute)(void* handle, Argument*, size_t count, EventTracer*, bool* succeeded);
  void (*report)(const char* message);
};

Callbacks python;
std::atomic<bool> python_is_alive;

// ExecuTorch 1.5 redirects std::cout and std::cerr for the length of a call, and counts on holding
// the GIL throughout. Python releases it, so another thread would save this call's redirection and
// restore it after it is gone. This lifts the redirection while Python runs.
class Unredirected {
 public:
  explicit Unredirected(std::ostream& stream, std::streambuf* original)
      : stream_(stream),
        redirected_(stream.rdbuf() == original ? nullptr : stream.rdbuf(original)) {}
  ~Unredirected() {
    if (redirected_) stream_.rdbuf(redirected_);
  }

 private:
  std::ostream& stream_;
  std::streambuf* redirected_;
};

// ExecuTorch's bindings keep the GIL for a whole call, which would let only one program run.
class WithoutGil {
 public:
  explicit WithoutGil(bool wanted) {
    if (!wanted) return;
    held_ = PyGILState_Ensure();
    thread_ = PyEval_SaveThread();
  }
  ~WithoutGil() noexcept(false) {  // At exit, Python ends a daemon thread by unwinding it here.
    if (!thread_) return;
    PyEval_RestoreThread(thread_);
    PyGILState_Release(held_);
  }

 private:
  int held_ = 0;
  void* thread_ = nullptr;
};

std::streambuf* const original_out = std::cout.rdbuf();
std::streambuf* const original_err = std::cerr.rdbuf();

void describe(EValue* value, Argument& argument) {
  argument = {value, nullptr, 0, 0, kOther};
  if (value->isTensor()) {
    const auto& tensor = value->toTensor();
    argument.kind = kTensor;
    argument.data = tensor.mutable_data_ptr();
    argument.dtype = static_cast<int32_t>(tensor.scalar_type());
    argument.rank = tensor.dim();
    for (int dim = 0; dim < argument.rank && dim < int(kTensorDimensionLimit); ++dim) {
      argument.sizes[dim] = tensor.size(dim);
      argument.strides[dim] = tensor.strides()[dim];
    }
  } else if (value->isInt()) {
    argument.kind = kInt;
    argument.integer = value->toInt();
  } else if (value->isDouble()) {
    argument.kind = kDouble;
    argument.real = value->toDouble();
  } else if (value->isBool()) {
    argument.kind = kBool;
    argument.integer = value->toBool();
  }
}

Option flat(const BackendOption& option) {
  Option result = {};
  std::memcpy(result.key, option.key, sizeof result.key);
  result.type = option.value.index();
  if (auto* flag = std::get_if<bool>(&option.value)) result.integer = *flag;
  if (auto* integer = std::get_if<int>(&option.value)) result.integer = *integer;
  if (auto* text = std::get_if<OptionText>(&option.value)) result.text = *text;
  return result;
}

template <class Options>
std::vector<Option> all_flat(const Options& options) {
  std::vector<Option> result;
  for (const BackendOption& option : options) result.push_back(flat(option));
  return result;
}

BackendOption unflat(const Option& option) {
  BackendOption result;
  std::memcpy(result.key, option.key, sizeof result.key);
  const OptionValue values[] = {bool(option.integer), int(option.integer), option.text};
  result.value = values[option.type];
  return result;
}

void report(const char* message) {
  if (!python_is_alive) return;
  Unredirected out(std::cout, original_out), err(std::cerr, original_err);
  // A delegate may be destroyed while an exception propagates, which a callback would swallow.
  void *type, *value, *traceback;
  const int state = PyGILState_Ensure();
  PyErr_Fetch(&type, &value, &traceback);
  python.report(message);
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(state);
}

// Runs `call`, which calls Python. Nothing of ours throws but an allocation.
template <class Call>
Error with_python(const Call& call) {
  if (!python_is_alive) return Error::InvalidState;
  Unredirected out(std::cout, original_out), err(std::cerr, original_err);
  return etbackend::runtime_core::guarded(report, Error::MemoryAllocationFailed, call);
}

class Switchboard final : public BackendInterface {
 public:
  std::string id;

  bool is_available() const override {
    return Error::Ok == with_python([&] {
             bool available = false;
             python.is_available(id.c_str(), &available);
             return available ? Error::Ok : Error::NotFound;
           });
  }

  Error set_option(BackendOptionContext&, const Span<BackendOption>& given) override {
    return with_python([&] {
      std::vector<Option> options = all_flat(given);
      bool succeeded = false;
      python.set_options(id.c_str(), options.data(), options.size(), &succeeded);
      return succeeded ? Error::Ok : Error::InvalidArgument;
    });
  }

  Error get_option(BackendOptionContext&, Span<BackendOption>& wanted) override {
    return with_python([&] {
      std::vector<Option> options = all_flat(wanted);
      bool succeeded = false;
      python.get_options(id.c_str(), options.data(), options.size(), &succeeded);
      if (!succeeded) return Error::InvalidArgument;
      std::transform(options.begin(), options.end(), wanted.begin(), unflat);
      return Error::Ok;
    });
  }

  Result<DelegateHandle*> init(BackendInitContext& context, FreeableBuffer* blob,
                               ArrayRef<CompileSpec> specs) const override {
    std::unique_ptr<Delegate> delegate;
    const Error error = with_python([&] {
      delegate = std::make_unique<Delegate>();
      delegate->named_data = context.get_named_data_map();
      const std::vector<Option> options = all_flat(context.runtime_specs());
      Loading loading = {delegate.get(), blob->data(),   blob->size(),  specs.data(),
                         specs.size(),   options.data(), options.size()};
      python.load(id.c_str(), &loading);
      delegate->handle = loading.handle;
      delegate->native = loading.native;
      delegate->releases_gil = loading.releases_gil;
      return loading.error;
    });
    if (error != Error::Ok) return error;
    if (!delegate->native) {
      blob->Free();
      const Error joined = shared_.join(delegate->shared, context, specs, report);
      if (joined == Error::Ok) return delegate.release();
      destroy(delegate.release());
      return joined;
    }
    BackendInitContext with_options(context.get_runtime_allocator(), context.event_tracer(),
                                    context.get_method_name(), context.get_named_data_map(),
                                    {delegate->options.data(), delegate->options.size()});
    Result<DelegateHandle*> handle = delegate->native->init(with_options, blob, specs);
    if (!handle.ok()) return handle.error();
    delegate->handle = *handle;
    return delegate.release();
  }

  Error execute(BackendExecutionContext& context, DelegateHandle* handle,
                Span<EValue*> values) const override {
    auto* delegate = static_cast<Delegate*>(handle);
    if (delegate->native) {
      WithoutGil unlocked(delegate->releases_gil);
      return delegate->native->execute(context, delegate->handle, values);
    }
    return SharedState::execute(delegate->shared, values, [&](Span<EValue*> all) {
      return with_python([&] {
        auto arguments = std::make_unique<Argument[]>(all.size());
        for (size_t i = 0; i < all.size(); ++i) describe(all[i], arguments[i]);
        bool succeeded = false;
        python.execute(delegate->handle, arguments.get(), all.size(), context.event_tracer(),
                       &succeeded);
        return succeeded ? Error::Ok : Error::Internal;
      });
    });
  }

  void destroy(DelegateHandle* handle) const override {
    std::unique_ptr<Delegate> delegate(static_cast<Delegate*>(handle));
    if (!delegate) return;
    shared_.leave(delegate->shared);
    if (delegate->native) {
      delegate->native->destroy(delegate->handle);
    } else if (python_is_alive) {
      // Unlike a ctypes callback, this is safe while an exception is propagating.
      int state = PyGILState_Ensure();
      Py_DecRef(delegate->handle);
      PyGILState_Release(state);
    }
  }

 private:
  mutable SharedState shared_;
};

}  // namespace

extern "C" {

void etb_start(void** callbacks) {
  std::memcpy(&python, callbacks, sizeof python);
  python_is_alive = true;
}

void etb_stop() { python_is_alive = false; }

// A native runtime calls this with the reason for the error code that it is about to return.
void etb_report(const char* message) { report(message); }

bool etb_is_available(BackendInterface* native) { return native->is_available(); }

void etb_read_option(const BackendOption* option, Option* result) { *result = flat(*option); }

// Adds to the options that a native delegate is about to be loaded with.
void etb_add_option(Delegate* delegate, const Option* option) {
  delegate->options.push_back(unflat(*option));
}

bool etb_register(const char* id) {
  static auto& boards = *new std::map<std::string, Switchboard>;  // Programs may outlive statics.
  auto [entry, is_new] = boards.try_emplace(id);
  Switchboard& board = entry->second;
  if (!is_new) return true;
  board.id = id;
  if (register_backend({board.id.c_str(), &board}) == Error::Ok) return true;
  boards.erase(entry);
  return false;
}

// Finds named data, which stays mapped until the delegate is destroyed.
const void* etb_weight(Delegate* delegate, const char* key, size_t* size) {
  auto entry = delegate->weights.find(key);
  if (entry == delegate->weights.end()) {
    if (!delegate->named_data) return nullptr;
    Result<FreeableBuffer> data = delegate->named_data->get_data(key);
    if (!data.ok()) return nullptr;
    entry = delegate->weights.emplace(key, std::move(*data)).first;
  }
  *size = entry->second.size();
  return entry->second.data();
}

// Gives an output the shape in `argument->sizes`, and updates its strides.
bool etb_resize(Argument* argument) {
  ArrayRef<executorch::aten::SizesType> sizes(argument->sizes, argument->rank);
  if (resize_tensor(argument->value->toTensor(), sizes) != Error::Ok) return false;
  describe(argument->value, *argument);
  return true;
}

}  // extern "C"
