#include "etbackend/fallback.h"

#include <executorch/runtime/kernel/kernel_runtime_context.h>
#include <executorch/runtime/kernel/operator_registry.h>

#include <cctype>
#include <optional>

namespace etbackend {
namespace {

namespace aten = executorch::aten;

// One argument as an EValue, with the memory that the EValue points to.
class Box {
 public:
  // `rank` is that of the tensor whose dimensions the argument may name.
  Box(char letter, const Argument& argument, int rank, bool is_result = false)
      : type_(std::toupper(letter)), argument_(argument), rank_(rank), is_result_(is_result) {
    if (letter == '0' || (std::islower(letter) && argument.is_none())) type_ = '0';
    const size_t list_type = std::string_view("LOAPXRM").find(type_);
    if (list_type == std::string_view::npos) return;
    for (const Argument& item : argument.list()) {
      items_.push_back(std::make_unique<Box>("TtINDFB"[list_type], item, rank, is_result));
      pointers_.push_back(&items_.back()->value);
    }
    const size_t room = items_.size() + 1;  // ExecuTorch refuses a null pointer, even to nothing.
    pointers_.resize(room);
    integers_.resize(room);
    reals_.resize(room);
    flags_ = std::make_unique<bool[]>(room);
    tensors_.resize(room, aten::Tensor(nullptr));
    optional_tensors_.resize(room);
  }

  // Checks the argument's type, and gives `value` its shape or number in this call.
  void refresh() {
    for (auto& item : items_) item->refresh();
    value = boxed();
  }

  // Takes over the shapes that the kernel gave its results.
  void read_back() {
    for (auto& item : items_) item->read_back();
    if (!is_result_ || !tensor_) return;
    Dims shape;
    for (int32_t size : tensor_->sizes()) shape.push_back(size);
    argument_.tensor()->resize(shape);
  }

  et::EValue value;

 private:
  et::EValue boxed() {
    const int count = items_.size();
    switch (type_) {
      case 'G':
        require(argument_.tensor()->dtype == DType::Float32, "'", argument_.name,
                "' must be Float");
        return boxed_tensor();
      case '1':
      case '2':
      case '3':
      case '4':
        require(argument_.tensor()->rank() >= type_ - '0', "'", argument_.name,
                "' has too low a rank");
        return boxed_tensor();
      case 'T': return boxed_tensor();
      case 'I': return argument_.integer(INT64_MIN, INT64_MAX);
      case 'N': return argument_.integer(1);
      case 'D': return argument_.integer(-std::max(rank_, 1), std::max(rank_, 1) - 1);
      case 'F': return argument_.real();
      case 'B': return argument_.flag();
      case 'S':
        if (argument_.number_type() == DType::Bool) return argument_.flag();
        if (argument_.number_type() == DType::Float64) return argument_.real();
        return argument_.integer(INT64_MIN, INT64_MAX);
      case 'Y':
        require(argument_.kind == Argument::kDType, "'", argument_.name, "' must be a dtype");
        return argument_.as_int;
      case 'W': return &(text_ = {argument_.text().data(), argument_.text().size()});
      case 'L': return &(tensor_list_ = {pointers_.data(), tensors_.data(), count});
      case 'O': return &(optional_list_ = {pointers_.data(), optional_tensors_.data(), count});
      case 'A':
      case 'P':
      case 'X': return &(integer_list_ = {pointers_.data(), integers_.data(), count});
      case 'R':
        for (int i = 0; i < count; ++i) reals_[i] = items_[i]->value.toDouble();
        return &(real_list_ = {reals_.data(), size_t(count)});
      case 'M':
        for (int i = 0; i < count; ++i) flags_[i] = items_[i]->value.toBool();
        return &(flag_list_ = {flags_.get(), size_t(count)});
      default: return {};
    }
  }

  aten::Tensor boxed_tensor() {
    Tensor& tensor = *argument_.tensor();
    if (is_result_) tensor.resize(tensor.bound);  // The kernel can shrink it from there.
    const Dims strides = tensor.strides();
    for (int dim = 0; dim < std::min(tensor.rank(), kMaxRank); ++dim) {
      sizes_[dim] = tensor.sizes[dim];
      order_[dim] = tensor.order[dim];
      strides_[dim] = strides[dim];
    }
    using Dynamism = et::TensorShapeDynamism;
    return aten::Tensor(&tensor_.emplace(
        aten::ScalarType(tensor.dtype), tensor.rank(), sizes_,
        tensor.storage ? tensor.data() : nullptr, order_, strides_,
        is_result_ && tensor.dynamic ? Dynamism::DYNAMIC_BOUND : Dynamism::STATIC));
  }

  char type_;
  const Argument& argument_;
  int rank_;
  bool is_result_;

  std::optional<aten::TensorImpl> tensor_;
  int32_t sizes_[kMaxRank], strides_[kMaxRank];
  uint8_t order_[kMaxRank];
  aten::ArrayRef<char> text_;

  std::vector<std::unique_ptr<Box>> items_;
  std::vector<et::EValue*> pointers_;
  std::vector<int64_t> integers_;
  std::vector<double> reals_;
  std::unique_ptr<bool[]> flags_;
  std::vector<aten::Tensor> tensors_;
  std::vector<std::optional<aten::Tensor>> optional_tensors_;
  et::BoxedEvalueList<int64_t> integer_list_;
  aten::ArrayRef<double> real_list_;
  aten::ArrayRef<bool> flag_list_;
  et::BoxedEvalueList<aten::Tensor> tensor_list_;
  et::BoxedEvalueList<std::optional<aten::Tensor>> optional_list_;
};

// A kernel's stack is its arguments, then its results, then a slot for what it returns.
struct Call {
  et::OpFunction kernel;
  Argument results;
  std::deque<Box> boxes;
  et::EValue returned;
  std::vector<et::EValue*> stack;

  void run(et::MemoryAllocator* scratch) {
    for (Box& box : boxes) box.refresh();
    stack.back() = &returned;
    et::KernelRuntimeContext context(nullptr, scratch);
    kernel(context, {stack.data(), stack.size()});
    if (scratch) scratch->reset();
    require(context.failure_state() == et::Error::Ok,
            "ExecuTorch's kernel refused a dtype, a shape "
            "or an index that is out of range, and logged which");
    for (Box& box : boxes) box.read_back();
  }
};

Argument holding(Tensor* tensor) {
  Argument argument;
  argument.kind = Argument::kValue;
  argument.value = tensor;
  return argument;
}

// A copy of `node` as the kernels want it: row-major, and with tensors where the schema has them.
const Node& conform(Plan& plan, const Node& node, std::string_view letters) {
  const Plan::Tensors inputs = node.inputs();
  const bool has_doubles = std::any_of(inputs.begin(), inputs.end(), [](Tensor* input) {
    return input->dtype == DType::Float64 && !input->is_scalar;
  });
  Node& result = plan.variant(node);
  for (size_t i = 0; i < letters.size(); ++i) {
    Argument& argument = result.arguments[i];
    if (std::toupper(letters[i]) == 'T' && !argument.is_none() && !argument.is_tensor()) {
      DType dtype = argument.number_type();
      if (dtype == DType::Float64 && !has_doubles) dtype = DType::Float32;
      argument = holding(plan.as_tensor(argument, dtype));
    }
    argument.value = plan.row_major(argument.value);
    for (Argument& item : argument.items) item.value = plan.row_major(item.value);
  }
  return result;
}

}  // namespace

void fall_back(Plan& plan, const Node& original) {
  const Signature* signature = find_signature(original.op);
  require(signature, "there is no kernel for this operator in ", original.output()->dtype);

  const std::string_view letters = signature->arguments;
  require(original.arguments.size() == letters.size(), "it takes ", letters.size(), " arguments");
  require(!signature->results || original.outputs.size() == size_t(signature->results), "it has ",
          signature->results, " results");

  const Node& node = conform(plan, original, letters);
  const int rank = node[0].is_tensor() ? node[0].tensor()->rank() : 0;
  auto call = std::make_shared<Call>();

  for (size_t i = 0; i < letters.size(); ++i) {
    if (letters[i] != '-') call->boxes.emplace_back(letters[i], node[i], rank);
  }
  call->results.kind = Argument::kList;
  for (Tensor* output : node.outputs) call->results.items.push_back(holding(output));
  if (signature->results) {
    for (const Argument& result : call->results.items)
      call->boxes.emplace_back('T', result, 0, true);
  } else {
    call->boxes.emplace_back('L', call->results, 0, true);
  }
  for (Box& box : call->boxes) {
    box.refresh();
    call->stack.push_back(&box.value);
  }
  call->stack.push_back(nullptr);
  const char* name = signature->kernel.c_str();
  require(et::registry_has_op_function(name), "the kernel ", name,
          " is not linked in. `etbackend inspect` lists those that a selective build needs");
  call->kernel = *et::get_op_function_from_registry(name);
  // Never at load: the kernel may be random, and loading must not depend on its checks.
  plan.step_every_call(node.inputs(), node.outputs,
                       [call, &plan] { call->run(plan.context().get_temp_allocator()); });
}

}  // namespace etbackend
