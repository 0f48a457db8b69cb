// A backend's runtime options, and what else a delegate is told as it loads. device.h shows how
// they are used. Nothing here throws or allocates.

#pragma once

#include <executorch/runtime/backend/interface.h>

#include <algorithm>
#include <optional>
#include <string_view>

#include "etbackend/guard.h"
#include "etbackend/shared_state.h"

namespace etbackend::runtime_core {

using OptionText = std::array<char, et::kMaxOptionValueLength>;

// Declares an option. Its default, a bool, an int or a string literal, also gives its type.
template <size_t KeySize, class Value>
constexpr et::BackendOption make_option(const char (&key)[KeySize], const Value& value) {
  static_assert(KeySize <= et::kMaxOptionKeyLength, "The key is too long for ExecuTorch");
  et::BackendOption option{};
  for (size_t i = 0; i < KeySize; ++i) option.key[i] = key[i];
  if constexpr (std::is_same_v<Value, bool> || std::is_same_v<Value, int>) {
    option.value = et::OptionValue(value);
  } else {
    static_assert(std::is_array_v<Value>, "A default is a bool, an int or a string literal");
    static_assert(sizeof value <= sizeof(OptionText), "The default is too long for ExecuTorch");
    OptionText text{};
    for (size_t i = 0; i < sizeof value; ++i) text[i] = value[i];
    option.value = et::OptionValue(text);
  }
  return option;
}

// The text in an array that a caller may have filled to its end.
inline std::string_view text_in(const char* array, size_t room) {
  return {array, size_t(std::find(array, array + room, '\0') - array)};
}

inline std::string_view key_of(const et::BackendOption& option) {
  return text_in(option.key, sizeof option.key);
}

// The last option with this key, or null.
template <class Option>
Option* find_option(et::Span<Option> options, std::string_view key) {
  Option* found = nullptr;
  for (Option& option : options) {
    if (key_of(option) == key) found = &option;
  }
  return found;
}

// Valid only while the delegate loads: copy what it needs later.
class LoadContext {
 public:
  LoadContext(et::BackendInitContext& init, et::ArrayRef<et::CompileSpec> specs,
              et::Span<et::BackendOption> options)
      : init_(init), specs_(specs), options_(options) {}

  // The bytes of a compile spec that the partitioner was given.
  std::optional<std::string_view> compile_spec(std::string_view key) const {
    for (const et::CompileSpec& spec : specs_) {
      if (key != spec.key) continue;
      return std::string_view(static_cast<const char*>(spec.value.buffer), spec.value.nbytes);
    }
    return {};
  }

  // An option, as a bool, an int or a std::string_view: the value that this load was given, or
  // else the backend's. Empty only if the runtime declares no such option of that type.
  template <class T>
  std::optional<T> option(std::string_view key) const {
    const et::BackendOption* found = find_option(init_.runtime_specs(), key);
    if (!found) found = find_option(options_, key);
    if (!found) return {};
    if constexpr (std::is_same_v<T, std::string_view>) {
      const OptionText* text = std::get_if<OptionText>(&found->value);
      if (text) return text_in(text->data(), text->size());
    } else {
      if (const T* value = std::get_if<T>(&found->value)) return *value;
    }
    return {};
  }

  // The bytes that Graph.store gave this key. They are read-only and may be unaligned.
  et::Result<et::FreeableBuffer> weight(std::string_view key) const {
    if (key == "empty") return et::FreeableBuffer();
    if (!init_.get_named_data_map()) return et::Error::NotFound;
    return init_.get_named_data_map()->get_data(key);
  }

  // Calls `visit(input, output)` for each buffer that methods share and that this delegate both
  // reads and writes. Those are places among its arguments. It is for `updates_in_place`.
  template <class Visit>
  void for_each_shared_update(Visit visit) const {
    for (const et::CompileSpec& spec : specs_) {
      StateSpec state;
      const bool is_updated = StateSpec::is(spec) && state.read(spec) && state.is_updated();
      if (is_updated) visit(size_t(state.input), size_t(state.output));
    }
  }

  // ExecuTorch's own context, which has the method's allocator and its event tracer.
  et::BackendInitContext& init_context() const { return init_; }

 private:
  et::BackendInitContext& init_;
  et::ArrayRef<et::CompileSpec> specs_;
  et::Span<et::BackendOption> options_;
};

}  // namespace etbackend::runtime_core
