// Lets events.py write to ExecuTorch's event tracer. An event has a name, or else a number.

#include <executorch/runtime/core/event_tracer_hooks_delegate.h>
#include <executorch/runtime/core/exec_aten/util/tensor_dimension_limit.h>
#include <executorch/runtime/platform/platform.h>

#include <algorithm>

using namespace executorch::runtime;
namespace aten = executorch::aten;

extern "C" {

uint64_t etb_now() { return pal_current_ticks(); }

bool etb_wants_outputs(EventTracer* tracer) {
  return tracer->event_tracer_debug_level() >= EventTracerDebugLogLevel::kIntermediateOutputs;
}

// Records an event that ends now.
void etb_log_event(EventTracer* tracer, const char* name, int32_t number, uint64_t start) {
  event_tracer_log_profiling_delegate(tracer, name, number, start, pal_current_ticks());
}

// Records a row-major tensor.
void etb_log_tensor(EventTracer* tracer, const char* name, int32_t number, int32_t dtype,
                    int32_t rank, int32_t* sizes, void* data) {
  uint8_t order[kTensorDimensionLimit];
  int32_t strides[kTensorDimensionLimit];
  for (int64_t dim = rank - 1, stride = 1; dim >= 0; stride *= std::max(sizes[dim--], 1)) {
    order[dim] = dim;
    strides[dim] = stride;
  }
  aten::TensorImpl tensor(aten::ScalarType(dtype), rank, sizes, data, order, strides);
  event_tracer_log_output_delegate(tracer, name, number, aten::Tensor(&tensor));
}

}  // extern "C"
