#include "etbackend/events.h"

#include <cstring>

namespace etbackend {
namespace {

using executorch::aten::ScalarType;

template <class Narrow>
void widen_in_place(std::vector<int64_t>& memory, int64_t count) {
  const auto* narrow = reinterpret_cast<const Narrow*>(memory.data());
  const std::vector<float> wide(narrow, narrow + count);
  std::memcpy(memory.data(), wide.data(), count * sizeof(float));
}

// The Inspector reads any tensor as row-major, and ETDump has only some of the dtypes.
void log_tensor(et::EventTracer* tracer, const char* label, const Tensor& value) {
  auto type = ScalarType(value.dtype);
  const bool is_plain = type <= ScalarType::Double || type == ScalarType::Bool;
  if (!is_plain && type != ScalarType::BFloat16) return;
  Tensor row_major = value;
  row_major.order = Dims::iota(value.rank());
  const Dims steps = row_major.strides();
  std::vector<int64_t> memory(value.numel() + 1);
  copy_strided(value, memory.data(), steps, value.data(), value.strides());
  if (type == ScalarType::Half || type == ScalarType::BFloat16) {
    (type == ScalarType::Half ? widen_in_place<executorch::aten::Half>
                              : widen_in_place<executorch::aten::BFloat16>)(memory, value.numel());
    type = ScalarType::Float;
  }
  std::vector<int32_t> sizes(value.sizes.begin(), value.sizes.end());
  std::vector<int32_t> strides(steps.begin(), steps.end());
  std::vector<uint8_t> order(row_major.order.begin(), row_major.order.end());
  executorch::aten::TensorImpl tensor(type, value.rank(), sizes.data(), memory.data(), order.data(),
                                      strides.data());
  et::event_tracer_log_output_delegate(tracer, label, et::kUnsetDelegateDebugIntId,
                                       executorch::aten::Tensor(&tensor));
}

}  // namespace

void log_results(et::EventTracer* tracer, const Node& node) {
  for (const Tensor* result : node.outputs) {
    if (result->readers && result->storage) log_tensor(tracer, node.label.c_str(), *result);
  }
}

}  // namespace etbackend
