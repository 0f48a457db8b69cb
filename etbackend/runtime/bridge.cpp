// Lets ExecuTorch's runtime call a backend that is written in Python.
//
// The runtime cannot unregister a backend, so each id gets one Switchboard for the life of the
// process. Python says whether each delegate that is loaded runs in Python or natively.
// bridge.py mirrors the structs and calls the `etb_` functions through ctypes.

#include <atomic>
#include <cstdint>
#include <iostream>
#include <map>
#include <memory>
#include <string>

#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>

// From Python's stable ABI, declared here so that its headers need not be installed.
extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int);
void Py_DecRef(void*);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

using namespace executorch::runtime;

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
};

// A callback that dies has no defined return value, so each reports through pointers.
using Load = void (*)(const char* id, Delegate*, const void* blob, size_t size, int inputs,
                      void** handle, BackendInterface** native, bool* releases_gil);
using Execute = void (*)(void* handle, Argument* arguments, size_t count, EventTracer*,
                         bool* succeeded);
using Report = void (*)(const char* message);

Load python_load;
Report python_report;
Execute python_execute;
std::atomic<bool> python_is_alive;

// ExecuTorch 1.5 redirects std::cout and std::cerr for the length of a call, and counts on holding
// the GIL throughout. Python releases it, so another thread would save this call's redirection and
// restore it after it is gone. This lifts the redirection while Python runs.
class Unredirected {
 public:
  explicit Unredirected(std::ostream& stream, std::streambuf* original)
      : stream_(stream), redirected_(stream.rdbuf() == original ? nullptr : stream.rdbuf(original)) {}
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

int input_count(ArrayRef<CompileSpec> specs) {
  for (const CompileSpec& spec : specs) {
    if (std::string(spec.key) == "etbackend.inputs") {
      return std::atoi(std::string(static_cast<char*>(spec.value.buffer), spec.value.nbytes).c_str());
    }
  }
  return -1;
}

class Switchboard final : public BackendInterface {
 public:
  std::string id;

  bool is_available() const override { return true; }

  Result<DelegateHandle*> init(BackendInitContext& context, FreeableBuffer* blob,
                               ArrayRef<CompileSpec> specs) const override {
    if (!python_is_alive) return Error::InvalidState;
    auto delegate = std::make_unique<Delegate>();
    delegate->named_data = context.get_named_data_map();
    {
      Unredirected out(std::cout, original_out), err(std::cerr, original_err);
      python_load(id.c_str(), delegate.get(), blob->data(), blob->size(), input_count(specs),
                  &delegate->handle, &delegate->native, &delegate->releases_gil);
    }
    if (delegate->native) {
      Result<DelegateHandle*> handle = delegate->native->init(context, blob, specs);
      if (!handle.ok()) return handle.error();
      delegate->handle = *handle;
      return delegate.release();
    }
    if (!delegate->handle) return Error::InvalidProgram;
    blob->Free();
    return delegate.release();
  }

  Error execute(BackendExecutionContext& context, DelegateHandle* handle,
                Span<EValue*> values) const override {
    auto* delegate = static_cast<Delegate*>(handle);
    if (delegate->native) {
      WithoutGil unlocked(delegate->releases_gil);
      return delegate->native->execute(context, delegate->handle, values);
    }
    if (!python_is_alive) return Error::InvalidState;
    auto arguments = std::make_unique<Argument[]>(values.size());
    for (size_t index = 0; index < values.size(); ++index) describe(values[index], arguments[index]);
    bool succeeded = false;
    Unredirected out(std::cout, original_out), err(std::cerr, original_err);
    python_execute(delegate->handle, arguments.get(), values.size(), context.event_tracer(),
                   &succeeded);
    return succeeded ? Error::Ok : Error::Internal;
  }

  void destroy(DelegateHandle* handle) const override {
    std::unique_ptr<Delegate> delegate(static_cast<Delegate*>(handle));
    if (!delegate) return;
    if (delegate->native) {
      delegate->native->destroy(delegate->handle);
    } else if (python_is_alive) {
      // Unlike a ctypes callback, this is safe while an exception is propagating.
      int state = PyGILState_Ensure();
      Py_DecRef(delegate->handle);
      PyGILState_Release(state);
    }
  }
};

}  // namespace

extern "C" {

void etb_start(Load load, Execute execute, Report report) {
  python_report = report;
  python_load = load;
  python_execute = execute;
  python_is_alive = true;
}

void etb_stop() { python_is_alive = false; }

// A native runtime calls this with the reason for the error code that it is about to return.
void etb_report(const char* message) {
  Unredirected out(std::cout, original_out), err(std::cerr, original_err);
  if (python_is_alive) python_report(message);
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
