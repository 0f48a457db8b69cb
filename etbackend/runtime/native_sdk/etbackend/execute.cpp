// Running a plan: ExecuTorch's values in, the steps, and its values out. Nothing here allocates,
// unless values are logged.

#include <executorch/runtime/core/exec_aten/util/tensor_util.h>

#include "etbackend/events.h"
#include "etbackend/plan.h"

namespace etbackend {
namespace {

using HostTensor = executorch::aten::Tensor;

Dims dims(et::ArrayRef<int32_t> numbers) {
  Dims result;
  for (int32_t number : numbers) result.push_back(number);
  return result;
}

HostTensor& host_tensor(et::EValue& given, const Tensor& value) {
  require(given.isTensor() && DType(given.toTensor().scalar_type()) == value.dtype &&
              given.toTensor().dim() == value.rank(),
          "'", value.name, "' must be a ", value.dtype, " tensor of rank ", value.rank());
  HostTensor& tensor = given.toTensor();
  require(tensor.const_data_ptr() || !tensor.numel(), "'", value.name, "' has no memory");
  return tensor;
}

// Whether kernels can use the host's memory as it is.
bool is_laid_out_like(const HostTensor& tensor, const Tensor& value) {
  if (!tensor.numel() || dims(tensor.sizes()) != value.sizes) return false;
  const Dims strides = value.strides();
  for (int dim = 0; dim < value.rank(); ++dim) {
    if (value.sizes[dim] > 1 && tensor.strides()[dim] != strides[dim]) return false;
  }
  return uintptr_t(tensor.const_data_ptr()) % item_size(value.dtype) == 0;
}

void read_number(const et::EValue& given, Tensor& input) {
  if (input.dtype == DType::Int64 && given.isInt()) {
    *input.data<int64_t>() = given.toInt();
  } else if (input.dtype == DType::Float64 && (given.isDouble() || given.isInt())) {
    *input.data<double>() = given.isInt() ? given.toInt() : given.toDouble();
  } else {
    require(input.dtype == DType::Bool && given.isBool(), "'", input.name, "' must be a ",
            input.dtype, " number");
    *input.data<bool>() = given.toBool();
  }
}

void read_input(et::EValue& given, Tensor& input) {
  if (input.is_scalar) return read_number(given, input);
  const HostTensor& tensor = host_tensor(given, input);
  input.resize(dims(tensor.sizes()));
  if (is_laid_out_like(tensor, input)) {
    input.storage->data = tensor.mutable_data_ptr();
  } else {
    copy_strided(input, input.data(), input.strides(), tensor.const_data_ptr(),
                 dims(tensor.strides()));
  }
}

bool resize_like(HostTensor& tensor, const Tensor& value) {
  int32_t sizes[kMaxRank];
  std::copy(value.sizes.begin(), value.sizes.end(), sizes);
  return et::resize_tensor(tensor, et::ArrayRef<int32_t>(sizes, value.rank())) == et::Error::Ok;
}

// Whether a result can be computed in the host's memory, whichever shape it turns out to have.
bool has_room(HostTensor& tensor, Tensor& output) {
  output.sizes = output.bound;
  return (!output.dynamic || resize_like(tensor, output)) && is_laid_out_like(tensor, output);
}

void write_output(et::EValue& given, const Tensor& output) {
  HostTensor& tensor = host_tensor(given, output);
  require(resize_like(tensor, output), "the program has no room for '", output.name,
          "' in the shape ", output.sizes);
  if (tensor.const_data_ptr() == output.data()) return;
  copy_strided(output, tensor.mutable_data_ptr(), dims(tensor.strides()), output.data(),
               output.strides());
}

}  // namespace

void Plan::execute(et::BackendExecutionContext& context, et::Span<et::EValue*> arguments) {
  const Tensors &inputs = graph_.inputs, &outputs = graph_.outputs;
  context_ = &context;
  node_ = nullptr;
  updates_made_ = 0;
  try {
    require(arguments.size() == homes_.size() + 2 * shared_.size(),
            "the blob does not belong to this program");
    auto result = [&](size_t i) -> et::EValue& { return *arguments[places_[inputs.size() + i]]; };
    for (auto [place, state] : shared_) {
      const HostTensor& tensor = host_tensor(*arguments[place], *state);
      require(is_laid_out_like(tensor, *state), "the blob does not belong to this program");
      state->storage->data = tensor.mutable_data_ptr();
    }
    for (size_t i = 0; i < outputs.size(); ++i)
      outputs[i]->storage->data = homes_[inputs.size() + i];
    for (size_t i = 0; i < inputs.size(); ++i) {
      inputs[i]->storage->data = homes_[i];
      read_input(*arguments[places_[i]], *inputs[i]);
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      HostTensor& tensor = host_tensor(result(i), *outputs[i]);
      if (writes_in_place_[i] && has_room(tensor, *outputs[i])) {
        outputs[i]->storage->data = tensor.mutable_data_ptr();
      }
    }
    run_steps();
    for (size_t i = 0; i < outputs.size(); ++i) write_output(result(i), *outputs[i]);
    for (size_t i = 0; i < graph_.state.size(); ++i) {
      Tensor* state = graph_.state[i].value;
      if (!updated_in_place_.count(state)) copy(*state, *graph_.updates[i]);
    }
  } catch (const Failure& failure) {
    while (updates_made_) undos_[--updates_made_]();
    if (!node_) fail("The delegate cannot run: ", failure.what(), ". Check the program's inputs.");
    fail(node_->op, " failed at '", node_->label, "': ", failure.what(),
         ". Check the program's inputs.");
  }
}

void Plan::run_steps() {
  et::EventTracer* tracer = context_->event_tracer();
  const bool logs = logs_values(tracer);
  for (auto step = steps_.begin(); step != steps_.end();) {
    // The parts of a pattern have one label, and the Inspector wants each label once.
    const Node* node = step->node;
    const auto end = std::find_if(step, steps_.end(), [&](const Step& other) {
      const bool is_part = tracer && node && other.node && other.node->label == node->label;
      return other.node != node && !is_part;
    });
    // A value is logged under its own node, which after fusion is not the one with the steps.
    if (logs && node) node = last_of(end[-1].node);
    {
      const ProfilingEvent event(tracer, node);
      for (; step != end; ++step) {
        node_ = step->node;
        step->run();
      }
    }
    if (logs && node) log_results(tracer, *node);
  }
  node_ = nullptr;
}

const Node* Plan::last_of(const Node* node) const {
  const auto fused = last_absorbed_.find(node);
  return fused == last_absorbed_.end() ? node : fused->second;
}

}  // namespace etbackend
