#include "etbackend/memory.h"

#include <cstring>
#include <numeric>
#include <vector>

namespace etbackend {
namespace {

#ifdef ETBACKEND_SANITIZING
// Each value has an allocation of its own with no slack, so that a sanitizer sees any overrun.
constexpr bool kSanitizing = true;
#else
constexpr bool kSanitizing = false;
#endif

constexpr int64_t kAlignment = 64;

int64_t aligned(int64_t number) { return (number + kAlignment - 1) / kAlignment * kAlignment; }

int64_t memory_limit() {
  const char* text = std::getenv("ETBACKEND_MEMORY_LIMIT");
  if (!text || !*text) return kMemoryLimit;
  char* end;
  const int64_t limit = std::strtoll(text, &end, 10);
  require(!*end && limit >= 0, "ETBACKEND_MEMORY_LIMIT must be a number of bytes, not '", text,
          "'.");
  return std::min<int64_t>(limit, PTRDIFF_MAX / 2);
}

}  // namespace

Memory::Memory() : limit_(memory_limit()) {}

Storage* Memory::allocate(int64_t bytes) {
  require(bytes <= limit_ - allocated_, "The delegate needs ", allocated_ + bytes,
          " bytes or more, and its limit is ", limit_,
          ". If the model is really that large, raise ETBACKEND_MEMORY_LIMIT.");
  allocated_ += bytes;
  Block& block = blocks_.emplace_back();
  // The system supplies calloc's pages only when a kernel, its shapes checked, writes to them.
  block.owned.reset(std::calloc(kSanitizing ? bytes : bytes + kAlignment, 1));
  require(bool(block.owned), "The system has no room for ", bytes, " more bytes.");
  char* start = static_cast<char*>(block.owned.get());
  block.data = kSanitizing ? start : start + (kAlignment - uintptr_t(start) % kAlignment);
  block.bytes = bytes;
  return &block;
}

Storage* Memory::weight(const Weights& weights, std::string_view key, const Tensor& value) {
  Storage*& storage = weights_[key];
  if (!storage) {
    auto buffer = std::make_unique<et::FreeableBuffer>(weights[key]);
    const int64_t bytes = buffer->size();
    limit_ += kBytesPerWeightByte * bytes;
    if (bytes && uintptr_t(buffer->data()) % 16 == 0) {
      Block& block = blocks_.emplace_back();
      block.data = const_cast<void*>(buffer->data());
      block.bytes = bytes;
      block.borrowed = std::move(buffer);
      storage = &block;
    } else {
      storage = allocate(bytes);
      if (bytes) std::memcpy(storage->data, buffer->data(), bytes);
    }
  }
  require(storage->bytes == value.max_bytes(), "The weight '", key, "' has ", storage->bytes,
          " bytes, which is not a ", value.dtype, " tensor of shape ", value.bound,
          ". The program is damaged: export it again.");
  return storage;
}

Storage* Memory::reserve(int64_t bytes) {
  Block& block = blocks_.emplace_back();
  block.bytes = bytes;
  block.in_arena = true;
  return &block;
}

void Memory::finish() {
  for (Block& block : blocks_) {
    if (block.last_step >= 0) continue;
    if (block.owned) allocated_ -= block.bytes;
    block = Block();
  }
  lay_out_arena();
}

// The arena is a row of slots. Each value takes the smallest free slot that holds it, or else
// grows the largest free one, and gives it back after its last step. A tiny value gets a new slot
// rather than a large one, which it might hold for long.
void Memory::lay_out_arena() {
  std::multimap<int64_t, Storage*> by_first_step;
  for (Block& block : blocks_) {
    if (block.in_arena) by_first_step.emplace(block.first_step, &block);
  }
  std::vector<int64_t> sizes;
  std::multimap<int64_t, size_t> free_by_size, busy_until;
  std::vector<std::pair<Storage*, size_t>> placed;
  for (auto [step, storage] : by_first_step) {
    while (!busy_until.empty() && busy_until.begin()->first < step) {
      const size_t slot = busy_until.begin()->second;
      free_by_size.emplace(sizes[slot], slot);
      busy_until.erase(busy_until.begin());
    }
    auto best = free_by_size.lower_bound(storage->bytes);
    if (best == free_by_size.end() && !free_by_size.empty()) --best;
    if (best == free_by_size.end() || best->first / 64 > aligned(storage->bytes)) {
      best = free_by_size.emplace(0, sizes.size());
      sizes.push_back(0);
    }
    const size_t slot = best->second;
    free_by_size.erase(best);
    sizes[slot] = std::max(sizes[slot], aligned(storage->bytes));
    busy_until.emplace(storage->last_step, slot);
    placed.emplace_back(storage, slot);
  }
  std::vector<int64_t> offsets(sizes.size() + 1);
  std::partial_sum(sizes.begin(), sizes.end(), offsets.begin() + 1);
  char* arena = static_cast<char*>(allocate(offsets.back())->data);
  for (auto [storage, slot] : placed) {
    storage->data = arena + offsets[slot];
    if (kSanitizing) storage->data = allocate(storage->bytes)->data;
  }
}

}  // namespace etbackend
