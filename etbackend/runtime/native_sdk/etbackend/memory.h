// Everything that one delegate holds: its weights, its state and its arena.

#pragma once

#include <cstdlib>
#include <deque>
#include <map>

#include "etbackend/backend.h"
#include "etbackend/tensor.h"

namespace etbackend {

// What a delegate may allocate, unless ETBACKEND_MEMORY_LIMIT gives another number of bytes.
constexpr int64_t kMemoryLimit = int64_t(8) << 30;
// Each byte of weights adds this many to the limit: enough to widen int8 to float and pack it.
constexpr int64_t kBytesPerWeightByte = 8;

class Memory {
 public:
  Memory();

  // Storage that starts as zeros and keeps its contents from call to call.
  Storage* allocate(int64_t bytes);
  // The weight with this key, copied only if it is misaligned.
  Storage* weight(const Weights& weights, std::string_view key, const Tensor& value);
  // Storage that is valid from its first step to its last, once `finish` has placed it.
  Storage* reserve(int64_t bytes);
  // Frees what no step uses, such as a weight that has been packed, and lays out the arena.
  void finish();

 private:
  struct Block : Storage {
    std::unique_ptr<void, void (*)(void*)> owned{nullptr, std::free};
    std::unique_ptr<et::FreeableBuffer> borrowed;
  };

  void lay_out_arena();

  int64_t limit_, allocated_ = 0;
  std::deque<Block> blocks_;
  std::map<std::string_view, Storage*> weights_;
};

}  // namespace etbackend
