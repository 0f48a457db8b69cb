// A libFuzzer target: loads a blob with its checksum repaired, and runs what loads.
//
// FUZZ_WEIGHTS is a folder with one file for each key. fuzz.py builds and runs this.

#include <executorch/extension/memory_allocator/malloc_memory_allocator.h>
#include <executorch/extension/tensor/tensor_ptr_maker.h>
#include <executorch/runtime/platform/runtime.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>

#include "etbackend/checksum.h"
#include "etbackend/plan.h"

using namespace etbackend;
namespace extension = executorch::extension;

namespace sample {
std::unique_ptr<Delegate> load(std::string_view blob, const Weights& weights);
}

namespace {

class Folder final : public et::NamedDataMap {
 public:
  explicit Folder(const char* path) {
    for (const auto& entry : std::filesystem::directory_iterator(path)) {
      std::ostringstream bytes;
      bytes << std::ifstream(entry.path(), std::ios::binary).rdbuf();
      files_[entry.path().filename()] = bytes.str();
    }
  }

  // A fresh copy, so that AddressSanitizer sees a read past its end or after it is freed.
  et::Result<et::FreeableBuffer> get_data(std::string_view key) const override {
    const auto file = files_.find(key);
    if (file == files_.end()) return et::Error::NotFound;
    const size_t size = file->second.size();
    return et::FreeableBuffer(std::memcpy(std::malloc(size), file->second.data(), size), size,
                              [](void*, void* data, size_t) { std::free(data); });
  }
  et::Result<const et::TensorLayout> get_tensor_layout(std::string_view) const override {
    return et::Error::NotSupported;
  }
  et::Error load_data_into(std::string_view, void*, size_t) const override {
    return et::Error::NotSupported;
  }
  et::Result<uint32_t> get_num_keys() const override { return et::Error::NotSupported; }
  et::Result<const char*> get_key(uint32_t) const override { return et::Error::NotSupported; }

 private:
  std::map<std::string, std::string, std::less<>> files_;
};

// Calls the delegate with the arguments that the blob itself asks for, damaged or not.
void run(Delegate& delegate, const Graph& graph) {
  std::vector<extension::TensorPtr> tensors;
  std::deque<et::EValue> values;
  std::vector<et::EValue*> arguments;
  int64_t bytes = 0;
  for (const auto* group : {&graph.inputs, &graph.outputs}) {
    for (const Tensor* value : *group) {
      require((bytes += value->max_bytes()) < 8 << 20, "too large to try");
      if (value->is_scalar) {
        const bool is_first = values.empty() || !values.back().isInt();
        values.emplace_back(int64_t(is_first ? 4 : 60));  // The bounds in the dynamic model.
      } else {
        tensors.push_back(extension::make_tensor_ptr(
            std::vector<int32_t>(value->bound.begin(), value->bound.end()),
            std::vector<uint8_t>(value->max_bytes(), value->dtype == DType::Float32 ? 0x3f : 0),
            executorch::aten::ScalarType(value->dtype)));
        values.emplace_back(*tensors.back());
      }
      arguments.push_back(&values.back());
    }
  }
  extension::MallocMemoryAllocator scratch;
  et::BackendExecutionContext context(nullptr, &scratch);
  delegate.execute(context, {arguments.data(), arguments.size()});
}

struct Tally {
  int64_t tried = 0, loaded = 0, ran = 0;
  ~Tally() { std::cout << tried << " " << loaded << " " << ran << std::endl; }
} tally;

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const Folder folder = (et::runtime_init(), Folder(std::getenv("FUZZ_WEIGHTS")));
  std::string blob(reinterpret_cast<const char*>(data), size);
  const uint32_t checksum = crc32(blob);
  blob.append(reinterpret_cast<const char*>(&checksum), 4);
  try {
    tally.tried += 1;
    const std::unique_ptr<Delegate> delegate = sample::load(blob, Weights(&folder));
    tally.loaded += 1;
    run(*delegate, Graph(blob));
    tally.ran += 1;
  } catch (const Failure&) {
  }
  return 0;
}

// Inserting or deleting bytes breaks every offset, so most mutations change bytes in place.
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t room);
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t room, unsigned seed) {
  if (size < 16 || seed % 8 == 0) return LLVMFuzzerMutate(data, size, room);
  const size_t at = seed / 64 % (size - 8) / 4 * 4;
  const int64_t edges[] = {0, -1, 1, 2, 17, INT32_MAX, INT64_MAX, INT64_MIN};
  if (seed % 8 == 1) {
    std::memcpy(data + at, &edges[seed / 8 % 8], seed / 8 % 8 < 6 && seed >> 31 ? 4 : 8);
  } else if (seed % 8 < 5) {
    data[at] += seed / 8 % 8 - 4;
  } else {
    LLVMFuzzerMutate(data + at, 8, 8);
  }
  return size;
}
