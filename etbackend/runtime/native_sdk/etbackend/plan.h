// Turns a blob into a list of steps over one arena, and runs them.
//
// The plan knows no operator. It asks a `Lower` function about each node in turn, and that adds
// the steps that compute the node's results.

#pragma once

#include <functional>
#include <set>

#include "etbackend/backend.h"
#include "etbackend/graph.h"
#include "etbackend/memory.h"

namespace etbackend {

class Plan final : public Delegate {
 public:
  using Lower = void (*)(Plan& plan, const Node& node);
  using Tensors = std::vector<Tensor*>;
  using Run = std::function<void()>;

  // Without `fuses`, `sole_reader` finds none, and so each node has a result that can be logged.
  // Given a `context`, it treats the buffers that methods share as its own state.
  Plan(std::string_view blob, const Weights& weights, Lower lower, bool fuses = true,
       const runtime_core::LoadContext* context = nullptr);
  bool updates_in_place() const override { return !shared_.empty(); }
  void execute(et::BackendExecutionContext& context, et::Span<et::EValue*> arguments) override;

  // Adds a step. `run` must resize each of `writes` before it writes there. A step that reads
  // only constants runs now, once, and its results are constants. Null tensors are ignored.
  void step(Tensors reads, Tensors writes, Run run);
  // Adds a step that runs in every call, whatever it reads.
  void step_every_call(Tensors reads, Tensors writes, Run run);
  // Makes `view` another shape for the memory of `source`, with no copy.
  void alias(Tensor* source, Tensor* view, std::function<Dims()> shape);

  // Whether `update` is the next value of the buffer `state`, whose old value has no other reader.
  bool can_update_in_place(const Tensor* state, const Tensor* update) const;
  // Adds a step that makes such an update in the buffer's own memory. `run` may fail only before
  // it writes. If the call fails later, `undo` puts the old elements back.
  void update_in_place(Tensor* state, Tensor* update, Tensors reads, Run run, Run undo);

  // A tensor that can take any shape up to `bound`.
  Tensor* temporary(DType dtype, const Dims& bound);
  Tensor* temporary_like(const Tensor* model, DType dtype);
  // The same, but it keeps its contents until the call ends.
  Tensor* lasting(DType dtype, const Dims& bound);
  // Calls `make` only the first time that this `form` of `source` is wanted.
  Tensor* derived(Tensor* source, const std::string& form, const std::function<Tensor*()>& make);
  // `source`, or a copy of it if its layout differs. Null stays null.
  Tensor* in_order(Tensor* source, const Dims& order);
  Tensor* row_major(Tensor* source);
  // A tensor argument, or a number as a tensor of no dimensions.
  Tensor* as_tensor(const Argument& argument, DType dtype_of_number);

  // For fusion: the node that alone reads `value`, or null. A node that is absorbed is not lowered.
  const Node* sole_reader(const Tensor* value) const;
  void absorb(const Node& node) { absorbed_.insert(last_absorbed_[node_] = &node); }
  // A copy of `node` that may be changed, and lives as long as the plan.
  Node& variant(const Node& node) { return variants_.emplace_back(node); }

  // Valid while a step of `step_every_call` runs.
  et::BackendExecutionContext& context() const { return *context_; }

 private:
  struct Step {
    const Node* node;
    Run run;
  };

  void load_stored(const Weights& weights);
  void take_as_state(const runtime_core::LoadContext& context);
  void lower_nodes(Lower lower);
  void plan_results();
  void mark_in_use(Tensor* tensor);
  void run_steps();
  const Node* last_of(const Node* node) const;

  Graph graph_;
  Memory memory_;
  std::deque<Tensor> temporaries_;
  std::deque<Node> variants_;
  std::map<std::pair<Tensor*, std::string>, Tensor*> derived_;
  bool fuses_;
  std::set<const Node*> absorbed_;
  std::map<const Node*, const Node*> last_absorbed_;  // By the node that absorbed it.
  const Node* node_ = nullptr;  // The one being lowered, or run.
  bool node_reads_number_ = false;
  std::vector<Step> steps_;
  std::vector<size_t> places_;        // Of the inputs and then the outputs, among the arguments.
  std::map<size_t, Tensor*> shared_;  // The state that each call brings, by its place there.
  std::set<const Tensor*> updated_in_place_;  // The buffers.
  std::vector<Run> undos_;
  size_t updates_made_ = 0;  // In this call: how many of `undos_` a failure has to run.
  std::vector<void*> homes_;           // Each input's and output's own place in the arena.
  std::vector<bool> writes_in_place_;  // Whether an output may be computed in the caller's memory.
  et::BackendExecutionContext* context_ = nullptr;
};

}  // namespace etbackend
