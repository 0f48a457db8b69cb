// Building a plan. execute.cpp runs it.

#include "etbackend/plan.h"

#include <cstring>
#include <numeric>

namespace etbackend {

constexpr const char* kMisfit = "The blob does not belong to this program. Export it again.";

Plan::Plan(std::string_view blob, const Weights& weights, Lower lower, bool fuses,
           const runtime_core::LoadContext* context)
    : graph_(blob), fuses_(fuses) {
  load_stored(weights);
  places_.resize(graph_.inputs.size() + graph_.outputs.size());
  std::iota(places_.begin(), places_.end(), 0);
  if (context) take_as_state(*context);
  for (Tensor* input : graph_.inputs) {
    const int64_t bytes = input->max_bytes();
    input->storage = input->is_scalar ? memory_.allocate(bytes) : memory_.reserve(bytes);
    // Until the first call, a size reads as 1, which passes the checks made while loading.
    if (input->is_scalar && input->dtype == DType::Int64) *input->data<int64_t>() = 1;
    mark_in_use(input);
  }
  lower_nodes(lower);
  plan_results();
  memory_.finish();
  for (Tensor* input : graph_.inputs) homes_.push_back(input->data());
  for (Tensor* output : graph_.outputs) homes_.push_back(output->data());
}

void Plan::load_stored(const Weights& weights) {
  auto find = [&](const Graph::Stored& stored) {
    try {
      return memory_.weight(weights, stored.key, *stored.value);
    } catch (const Failure& failure) {
      fail("Cannot load '", stored.value->name, "'. ", failure.what());
    }
  };
  for (const Graph::Stored& constant : graph_.constants) {
    constant.value->storage = find(constant);
    constant.value->is_constant = true;
  }
  for (const Graph::Stored& state : graph_.state) {
    const Storage* initial = state.key.empty() ? nullptr : find(state);
    state.value->storage = memory_.allocate(state.value->max_bytes());
    if (initial) std::memcpy(state.value->data(), initial->data, initial->bytes);
    mark_in_use(state.value);
  }
}

void Plan::take_as_state(const runtime_core::LoadContext& context) {
  auto take = [&](size_t place, bool is_input) {
    const size_t index = std::find(places_.begin(), places_.end(), place) - places_.begin();
    require(index < places_.size() && is_input == (index < graph_.inputs.size()), kMisfit);
    places_.erase(places_.begin() + index);
    Tensors& list = is_input ? graph_.inputs : graph_.outputs;
    const auto found = list.begin() + (is_input ? index : index - graph_.inputs.size());
    Tensor* tensor = *found;
    list.erase(found);
    require(!tensor->dynamic && !tensor->is_scalar, kMisfit);
    return tensor;
  };
  context.for_each_shared_update([&](size_t input, size_t output) {
    Tensor *old = shared_[input] = take(input, true), *update = take(output, false);
    require(update->dtype == old->dtype && update->bound == old->bound, kMisfit);
    old->storage = memory_.allocate(0);
    old->storage->bytes = old->max_bytes();
    mark_in_use(old);
    graph_.state.push_back({old, {}});
    graph_.updates.push_back(update);
  });
}

void Plan::lower_nodes(Lower lower) {
  for (const Node& node : graph_.nodes) {
    if (absorbed_.count(&node)) continue;
    node_ = &node;
    try {
      node_reads_number_ = false;
      for (Tensor* input : node.inputs()) {
        require(input->storage, "nothing computes '", input->name, "'");
        node_reads_number_ |= input->is_scalar;
      }
      lower(*this, node);
    } catch (const IncompatibleBlobFailure&) {
      throw;
    } catch (const Failure& failure) {
      fail("The C++ runtime cannot load ", node.op, " at '", node.label, "': ", failure.what(),
           ". If the program is not damaged, lower it again with this operator in exclude=.");
    }
  }
  node_ = nullptr;
}

void Plan::plan_results() {
  std::set<Storage*> state, taken;
  for (const Graph::Stored& buffer : graph_.state) state.insert(buffer.value->storage);
  for (Tensor* input : graph_.inputs) taken.insert(input->storage);
  for (const Tensors* results : {&graph_.outputs, &graph_.updates}) {
    for (Tensor* result : *results) {
      require(result->storage && !result->is_scalar, "This blob is damaged: nothing computes '",
              result->name, "'. Copy or export the program again.");
    }
  }
  // All the buffers change at once, so one that takes another's value needs a snapshot of it.
  for (size_t i = 0; i < graph_.state.size(); ++i) {
    Tensor*& update = graph_.updates[i];
    if (!state.count(update->storage) || updated_in_place_.count(graph_.state[i].value)) continue;
    Tensor *source = update, *snapshot = temporary_like(update, update->dtype);
    step_every_call({source}, {snapshot}, [=] { copy(*snapshot, *source); });
    update = snapshot;
  }
  for (Tensor* update : graph_.updates) mark_in_use(update);
  for (Tensor* output : graph_.outputs) {
    mark_in_use(output);
    Storage* storage = output->storage;
    const bool fills_it = storage->bytes == output->max_bytes();
    writes_in_place_.push_back(storage->in_arena && fills_it && taken.insert(storage).second);
  }
}

void Plan::mark_in_use(Tensor* tensor) {
  Storage& storage = *tensor->storage;
  if (storage.first_step < 0) storage.first_step = steps_.size();
  storage.last_step = std::max<int64_t>(storage.last_step, steps_.size());
}

void Plan::step(Tensors reads, Tensors writes, Run run) {
  auto varies = [](Tensor* tensor) { return tensor && !tensor->is_constant; };
  if (node_reads_number_ || std::any_of(reads.begin(), reads.end(), varies)) {
    return step_every_call(std::move(reads), std::move(writes), std::move(run));
  }
  for (Tensor* tensor : writes) {
    if (!tensor) continue;
    if (!tensor->storage) tensor->storage = memory_.allocate(tensor->max_bytes());
    tensor->is_constant = true;
  }
  run();
}

void Plan::step_every_call(Tensors reads, Tensors writes, Run run) {
  for (Tensor* tensor : reads) {
    if (tensor) mark_in_use(tensor);
  }
  for (Tensor* tensor : writes) {
    if (!tensor) continue;
    if (!tensor->storage) tensor->storage = memory_.reserve(tensor->max_bytes());
    mark_in_use(tensor);
  }
  steps_.push_back({node_, std::move(run)});
}

void Plan::alias(Tensor* source, Tensor* view, std::function<Dims()> shape) {
  require(view->dtype == source->dtype, "a view cannot change the dtype");
  view->storage = source->storage;
  step({source}, {view}, [=] {
    view->resize(shape());
    require(view->numel() == source->numel(), source->sizes, " cannot be viewed as ", view->sizes);
  });
}

bool Plan::can_update_in_place(const Tensor* state, const Tensor* update) const {
  for (size_t i = 0; i < graph_.state.size(); ++i) {
    if (graph_.state[i].value == state) return graph_.updates[i] == update && state->readers == 1;
  }
  return false;
}

void Plan::update_in_place(Tensor* state, Tensor* update, Tensors reads, Run run, Run undo) {
  require(can_update_in_place(state, update), "'", state->name, "' cannot be updated in place");
  updated_in_place_.insert(state);
  update->storage = state->storage;
  undos_.push_back(std::move(undo));
  step_every_call(std::move(reads), {update}, [this, run] {
    run();
    ++updates_made_;
  });
}

Tensor* Plan::temporary(DType dtype, const Dims& bound) {
  Tensor& tensor = temporaries_.emplace_back();
  tensor.name = "a temporary";
  tensor.dtype = dtype;
  tensor.set_bound(bound);
  tensor.dynamic = (1u << bound.size()) - 1;
  return &tensor;
}

Tensor* Plan::temporary_like(const Tensor* model, DType dtype) {
  Tensor* tensor = temporary(dtype, model->bound);
  tensor->name = model->name;
  tensor->order = model->order;
  tensor->dynamic = model->dynamic;
  return tensor;
}

Tensor* Plan::lasting(DType dtype, const Dims& bound) {
  Tensor* tensor = temporary(dtype, bound);
  tensor->storage = memory_.reserve(tensor->max_bytes());
  tensor->storage->first_step = 0;
  tensor->storage->last_step = INT64_MAX;
  return tensor;
}

Tensor* Plan::derived(Tensor* source, const std::string& form,
                      const std::function<Tensor*()>& make) {
  Tensor*& result = derived_[{source, form}];
  if (!result) result = make();
  return result;
}

Tensor* Plan::in_order(Tensor* source, const Dims& order) {
  if (!source || source->order == order) return source;
  require(order.size() == source->rank(), "'", source->name, "' must have rank ", order.size());
  std::string form;
  append(form, order);
  return derived(source, form, [&] {
    Tensor* result = temporary_like(source, source->dtype);
    result->order = order;
    step({source}, {result}, [=] { copy(*result, *source); });
    return result;
  });
}

Tensor* Plan::row_major(Tensor* source) {
  return source ? in_order(source, Dims::iota(source->rank())) : nullptr;
}

Tensor* Plan::as_tensor(const Argument& argument, DType dtype) {
  if (argument.is_tensor()) return argument.tensor();
  Tensor* result = temporary(dtype, {});
  step({}, {result}, [=] {
    switch (dtype) {
      case DType::Bool: *result->data<bool>() = argument.flag(); break;
      case DType::Int64: *result->data<int64_t>() = argument.integer(INT64_MIN, INT64_MAX); break;
      case DType::Float32: *result->data<float>() = argument.real(); break;
      case DType::Float64: *result->data<double>() = argument.real(); break;
      default: fail("a number cannot be a ", dtype);
    }
  });
  return result;
}

const Node* Plan::sole_reader(const Tensor* value) const {
  const bool is_free = fuses_ && value->readers == 1 && !absorbed_.count(value->last_reader);
  return is_free ? value->last_reader : nullptr;
}

}  // namespace etbackend
