// State that the methods of one loaded program share, such as the cache of a prefill and a decode.
//
// A delegate sees such a buffer as one more input, and its new value as one more output. ExecuTorch
// knows of neither: they are kept here, and added to each call. Nothing here throws. The buffers
// come from ExecuTorch's pal_allocate, since they may outlive the method that was loaded first.

#pragma once

#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/core/exec_aten/util/scalar_type_util.h>
#include <executorch/runtime/core/exec_aten/util/tensor_dimension_limit.h>
#include <executorch/runtime/platform/platform.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <new>
#include <string_view>
#include <utility>

#include "guard.h"

namespace etbackend::runtime_core {

// A delegate has one compile spec with this key for each buffer. docs/format.md has the fields.
constexpr std::string_view kStateKey = "etbackend.state";

struct StateSpec {
  char name[32];
  char initial[32];
  int32_t input, output;  // Places among the arguments, or -1.
  int32_t arguments;
  int32_t dtype, rank, sizes[et::kTensorDimensionLimit];

  static bool is(const et::CompileSpec& spec) { return kStateKey == spec.key; }
  bool is_updated() const { return input >= 0 && output >= 0; }

  // Returns the size of the buffer, or 0 if the spec is damaged.
  size_t read(const et::CompileSpec& spec) {
    if (spec.value.nbytes != sizeof *this) return 0;
    std::memcpy(this, spec.value.buffer, sizeof *this);
    const auto type = executorch::aten::ScalarType(dtype);
    const bool has_places = std::min(input, output) >= -1 && std::max(input, output) < arguments;
    const bool has_type = uint32_t(dtype) <= INT8_MAX && et::isValid(type);
    if (!has_places || !has_type || uint32_t(rank) > et::kTensorDimensionLimit) return 0;
    int64_t elements = 1;
    for (int dim = 0; dim < rank; ++dim) {
      if (sizes[dim] < 1 || (elements *= sizes[dim]) > INT32_MAX) return 0;
    }
    const uint64_t bytes = elements * et::elementSize(type);
    return bytes <= SIZE_MAX / 2 ? bytes : 0;
  }
};

// Tells one loaded program from another. ExecuTorch gives a delegate no handle on its program.
struct ProgramId {
  // A program's own map of named data is a member of it, and starts with this key. But beside a
  // .ptd each method gets a merged map, which starts with the keys of that. Then only the places
  // of the two files' keys are the same for all the methods.
  static constexpr std::string_view kOwnKey = "etbackend.program";

  explicit ProgramId(const et::NamedDataMap& map) {
    const et::Result<uint32_t> count = map.get_num_keys();
    if (!count.ok() || !*count) return;
    const et::Result<const char*> first = map.get_key(0), last = map.get_key(*count - 1);
    if (!first.ok() || !last.ok()) return;
    places = {kOwnKey == *first ? static_cast<const void*>(&map) : *first, *last};
  }

  std::pair<const void*, const void*> places;
};

// The shared buffers of one backend, in all the programs that are loaded.
class SharedState {
  struct Use;

 public:
  // A delegate, with its uses of buffers.
  struct Holder {
    void* handle = nullptr;
    Use* uses = nullptr;
    size_t count = 0;
    et::EValue** arguments = nullptr;  // Null wherever ExecuTorch's own go.
    et::EValue** call = nullptr;
    size_t argument_count = 0, given_count = 0;
    bool in_place = false;
  };

  // Finds or makes the buffers that `specs` name. Call `leave` in the end, also after a failure.
  // With `holder.in_place`, a buffer's input and its output have the same memory.
  et::Error join(Holder& holder, et::BackendInitContext& context,
                 et::ArrayRef<et::CompileSpec> specs, Report report) {
    size_t wanted = 0;
    for (const et::CompileSpec& spec : specs) wanted += StateSpec::is(spec);
    if (!wanted) return et::Error::Ok;
    const Problem problem = join_all(holder, context, specs, wanted);
    if (problem.reason) report(problem.reason);
    return problem.code;
  }

  void leave(Holder& holder) {
    const Lock lock(busy_);
    while (holder.count) {
      Use& use = holder.uses[--holder.count];
      Use** link = &first_;
      while (*link != &use) link = &(*link)->next;
      *link = use.next;
      if (--use.buffer->users) continue;
      for (void* memory : {use.buffer->now, use.buffer->spare, static_cast<void*>(use.buffer)}) {
        if (memory) et::pal_free(memory);
      }
    }
  }

  // Calls `run` with the buffers among its arguments. They take their new values if it succeeds.
  template <class Run>
  static et::Error execute(Holder& holder, et::Span<et::EValue*> given, const Run& run) {
    if (!holder.count) return run(given);
    if (given.size() != holder.given_count) return et::Error::InvalidProgram;
    const et::Span<Use> uses(holder.uses, holder.count);
    for (size_t i = 0, next = 0; i < holder.argument_count; ++i) {
      holder.call[i] = holder.arguments[i] ? holder.arguments[i] : given[next++];
    }
    for (Use& use : uses) {
      use.before.set_data(use.buffer->now);
      use.after.set_data(use.needs_spare ? use.buffer->spare : use.buffer->now);
    }
    const et::Error error = run(et::Span<et::EValue*>(holder.call, holder.argument_count));
    if (error != et::Error::Ok) return error;
    for (Use& use : uses) {
      if (use.needs_spare) std::swap(use.buffer->now, use.buffer->spare);
    }
    return error;
  }

 private:
  using TensorImpl = executorch::aten::TensorImpl;

  struct Buffer {
    ProgramId program;
    size_t bytes, users = 0;
    void *now = nullptr, *spare = nullptr;
  };

  struct Use {
    Use(const StateSpec& given, const char* method_name) : spec(given), method(method_name) {}

    TensorImpl row_major() {
      for (int32_t dim = spec.rank, stride = 1; dim--; stride *= spec.sizes[dim]) {
        order[dim] = dim;
        strides[dim] = stride;
      }
      const auto type = executorch::aten::ScalarType(spec.dtype);
      return TensorImpl(type, spec.rank, spec.sizes, nullptr, order, strides);
    }

    StateSpec spec;
    const char* method;  // In the program's own bytes, so that its address will do for its name.
    bool needs_spare = false;
    Buffer* buffer = nullptr;
    Use* next = nullptr;
    uint8_t order[et::kTensorDimensionLimit];
    int32_t strides[et::kTensorDimensionLimit];
    TensorImpl before = row_major(), after = row_major();
    et::EValue input{executorch::aten::Tensor(&before)}, output{executorch::aten::Tensor(&after)};
  };

  struct Problem {
    et::Error code = et::Error::Ok;
    const char* reason = nullptr;
  };

  static constexpr Problem kDamaged = {
      et::Error::InvalidProgram,
      "The state that the methods share is damaged, or its initial value is missing. If the "
      "program was saved with a data_path, pass that .ptd. Otherwise export it again."};
  static constexpr Problem kNoRoom = {
      et::Error::MemoryAllocationFailed,
      "There is no room for the state that the methods share. It comes from pal_allocate, and "
      "its records from the method's allocator."};
  static constexpr Problem kAmbiguous = {
      et::Error::InvalidState,
      "Other methods of this Program are loaded twice, and it is not clear whose state this one "
      "should share. Load all the methods of one set before the next, or load the file again."};

  // Not a std::mutex, which a microcontroller lacks. It is held only while delegates load or go.
  struct Lock {
    explicit Lock(std::atomic_flag& flag) : flag_(flag) {
      while (flag.test_and_set()) continue;
    }
    ~Lock() { flag_.clear(); }
    std::atomic_flag& flag_;
  };

  Problem join_all(Holder& holder, et::BackendInitContext& context,
                   et::ArrayRef<et::CompileSpec> specs, size_t wanted) {
    const Lock lock(busy_);
    const et::NamedDataMap* map = context.get_named_data_map();
    if (!map || !ProgramId(*map).places.first) return kDamaged;
    if (!(holder.uses = context.get_runtime_allocator()->allocateList<Use>(wanted))) return kNoRoom;
    for (const et::CompileSpec& given : specs) {
      if (!StateSpec::is(given)) continue;
      StateSpec spec;
      const size_t bytes = spec.read(given);
      if (!bytes) return kDamaged;
      Use& use = *new (holder.uses + holder.count) Use(spec, context.get_method_name());
      if (const Problem problem = find(use, ProgramId(*map), bytes); problem.reason) return problem;
      use.next = std::exchange(first_, &use);
      ++use.buffer->users;
      ++holder.count;
      use.needs_spare = spec.output >= 0 && !(holder.in_place && spec.is_updated());
      if (const Problem problem = fill(use, *map); problem.reason) return problem;
    }
    return place_arguments(holder, *context.get_runtime_allocator());
  }

  // A method that is loaded for a second time, as by a second Module on one Program, starts anew.
  Problem find(Use& use, const ProgramId& program, size_t bytes) const {
    for (const Use* other = first_; other; other = other->next) {
      const bool is_same = other->buffer->program.places == program.places &&
                           !std::memcmp(other->spec.name, use.spec.name, sizeof use.spec.name);
      if (!is_same || other->buffer == use.buffer || is_used(other->buffer, use.method)) continue;
      if (use.buffer) return kAmbiguous;
      if (other->buffer->bytes != bytes) return kDamaged;
      use.buffer = other->buffer;
    }
    if (use.buffer) return {};
    void* memory = et::pal_allocate(sizeof(Buffer));
    if (!memory) return kNoRoom;
    use.buffer = new (memory) Buffer{program, bytes};
    return {};
  }

  bool is_used(const Buffer* buffer, const char* method) const {
    const Use* use = first_;
    while (use && (use->buffer != buffer || use->method != method)) use = use->next;
    return use;
  }

  // The initial value is repeated until the buffer is full.
  static Problem fill(const Use& use, const et::NamedDataMap& map) {
    Buffer& buffer = *use.buffer;
    if (use.needs_spare && !buffer.spare) {
      if (!(buffer.spare = et::pal_allocate(buffer.bytes))) return kNoRoom;
    }
    if (buffer.now) return {};
    char key[sizeof use.spec.initial + 1] = {};  // Module's map needs the final zero.
    std::memcpy(key, use.spec.initial, sizeof use.spec.initial);
    const auto initial = map.get_data(key);
    if (!initial.ok() || !initial->size() || buffer.bytes % initial->size()) return kDamaged;
    if (!(buffer.now = et::pal_allocate(buffer.bytes))) return kNoRoom;
    char* start = static_cast<char*>(buffer.now);
    std::memcpy(start, initial->data(), initial->size());
    for (size_t done = initial->size(); done < buffer.bytes; done *= 2) {
      std::memcpy(start + done, start, std::min(done, buffer.bytes - done));
    }
    return {};
  }

  static Problem place_arguments(Holder& holder, et::MemoryAllocator& allocator) {
    const size_t count = holder.given_count = holder.argument_count = holder.uses->spec.arguments;
    if (count > kMostArguments) return kDamaged;
    if (!(holder.arguments = allocator.allocateList<et::EValue*>(2 * count))) return kNoRoom;
    holder.call = std::fill_n(holder.arguments, count, nullptr);
    auto put = [&](size_t place, et::EValue& value) {
      --holder.given_count;
      return place < count && !std::exchange(holder.arguments[place], &value);
    };
    for (Use& use : et::Span<Use>(holder.uses, holder.count)) {
      if (use.spec.input >= 0 && !put(use.spec.input, use.input)) return kDamaged;
      if (use.spec.output >= 0 && !put(use.spec.output, use.output)) return kDamaged;
    }
    return {};
  }

  static constexpr size_t kMostArguments = 1 << 20;
  Use* first_ = nullptr;
  std::atomic_flag busy_ = ATOMIC_FLAG_INIT;
};

}  // namespace etbackend::runtime_core
