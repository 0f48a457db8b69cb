// A node's events in ExecuTorch's ETDump: its time, and its results.

#pragma once

#include <executorch/runtime/core/event_tracer_hooks_delegate.h>

#include "etbackend/backend.h"
#include "etbackend/graph.h"

namespace etbackend {

// Whether the tracer, which may be null, records intermediate values.
inline bool logs_values(et::EventTracer* tracer) {
  return tracer &&
         tracer->event_tracer_debug_level() >= et::EventTracerDebugLogLevel::kIntermediateOutputs;
}

// Records those of the node's results that are read, under its label. It allocates.
void log_results(et::EventTracer* tracer, const Node& node);

// One profiling event, which also ends if a step fails.
class ProfilingEvent {
 public:
  ProfilingEvent(et::EventTracer* tracer, const Node* node) : tracer_(node ? tracer : nullptr) {
    if (!tracer_) return;
    entry_ = et::event_tracer_start_profiling_delegate(tracer_, node->label.c_str(),
                                                       et::kUnsetDelegateDebugIntId);
  }
  ~ProfilingEvent() { et::event_tracer_end_profiling_delegate(tracer_, entry_); }

 private:
  et::EventTracer* tracer_;
  et::EventTracerEntry entry_ = {};
};

}  // namespace etbackend
