// Runs a pointwise operator's formula with PyTorch's rules for dtypes.
//
// The operands are first rounded to their common dtype. The loop then widens a short piece of each,
// applies the formula, and narrows the results, so it needs no memory in the arena.

#include "formula.h"

namespace sample {
namespace {

constexpr int64_t kFormulaPiece = 256;  // Elements that are widened at one time.

// One operand's elements along a run.
struct Strided {
  DType dtype;
  const char* first;
  int64_t step;
};

void apply_formula(const Formula::Version& version, DType wide, const Strided* operands, int count,
                   int64_t first, int64_t length, DType out_dtype, char* out) {
  alignas(Complex) char buffers[4][kFormulaPiece * sizeof(Complex)];
  const void* pieces[3] = {};
  for (int64_t at = first; at < first + length; at += kFormulaPiece) {
    const int64_t size = std::min(kFormulaPiece, first + length - at);
    for (int i = 0; i < count; ++i) {
      const auto [dtype, start, step] = operands[i];
      if (step == 0 && at != first) continue;  // Its buffer is still full.
      pieces[i] = start + at * step * item_size(dtype);
      if (step == 1 && dtype == wide) continue;
      convert_elements(dtype, pieces[i], step, wide, buffers[i], size);
      pieces[i] = buffers[i];
    }
    char* results = out + at * item_size(out_dtype);
    version.loop(pieces, version.result == out_dtype ? results : buffers[3], size);
    if (version.result != out_dtype) {
      convert_elements(version.result, buffers[3], 1, out_dtype, results, size);
    }
  }
}

void add_formula(Plan& plan, const Formula::Version& version, DType wide,
                 const Plan::Tensors& operands, Tensor* out) {
  auto is_whole = [&](const Tensor* operand) { return operand->bound == out->bound; };
  const auto model = std::find_if(operands.begin(), operands.end(), is_whole);
  if (model != operands.end()) out->order = (*model)->order;

  plan.step(operands, {out}, [=, threads = Threads()] {
    const int count = operands.size();
    Dims shape, strides[3];
    for (const Tensor* operand : operands) shape = broadcast(shape, operand->sizes);
    out->resize(shape);
    for (int i = 0; i < 3; ++i) {
      const Tensor& operand = *operands[std::min(i, count - 1)];
      strides[i] = broadcast_strides(operand.sizes, operand.strides(), shape);
    }
    const Walk walk(shape, out->order, {strides[0], strides[1], strides[2]});
    int64_t done = 0;
    walk.each_run([&](const Walk::Offsets& at) {
      Strided runs[3];
      for (int i = 0; i < count; ++i) {
        runs[i] = {operands[i]->dtype, address(*operands[i], at[i]), walk.steps()[i]};
      }
      auto apply = [&](int64_t first, int64_t length) {
        apply_formula(version, wide, runs, count, first, length, out->dtype, address(*out, done));
      };
      // An integer formula may fail, which it must not do on another thread.
      wide == DType::Int64 ? apply(0, walk.length()) : each_chunk(threads, walk.length(), apply);
      done += walk.length();
    });
  });
}

// A formula's name, and the arguments that are its operands.
struct Application {
  std::string_view name;
  std::vector<Argument> operands;
};

Application choose_formula(const Node& node) {
  std::string_view name = node.op.substr(node.op.find('.') + 1);
  name = name.substr(0, name.find('.'));
  Application call = {name};
  for (const Argument& argument : node.arguments) {
    if (!argument.is_none() && argument.kind != Argument::kString)
      call.operands.push_back(argument);
  }
  if (name == "hardtanh") call.name = "clamp";
  if (name == "clamp" && call.operands.size() == 2) {
    call.name = node[1].is_none() ? "minimum" : "maximum";
  }
  if (name == "div" && node.arguments.size() > 2 && !node[2].is_none()) {
    call.name = node[2].text() == "floor" ? "div:floor" : "div:trunc";
  }
  if (name == "floor_divide") call.name = "div:floor";
  if (name == "gelu" && node[1].text() == "tanh") call.name = "gelu:tanh";
  if (name == "logit" && !node[1].is_none() && node[1].real() >= 0) {
    call.name = "logit:clamped";
    require(node[1].is_fixed(), "its eps must be a constant");
    call.operands.push_back(Argument{"eps", Argument::kFloat, 0, 1 - node[1].real()});
  }
  if (name == "bitwise_not" && node.output()->dtype == DType::Bool) call.name = "logical_not";
  // PyTorch takes these powers as roots, which differ at minus infinity. Not in float16, though.
  if (node.op == "aten.pow.Tensor_Scalar" && node[1].is_fixed() &&
      node.output()->dtype != DType::Float16 && std::abs(node[1].real()) == 0.5) {
    call.name = node[1].real() > 0 ? "sqrt" : "rsqrt";
  }
  return call;
}

// Whether PyTorch applies this second operand to a 16-bit tensor without rounding it to 16 bits.
bool stays_wide(std::string_view name, const Argument& operand) {
  const bool is_single = !operand.is_tensor() || operand.tensor()->bound.product() == 1;
  return is_single && (name == "mul" || name.substr(0, 3) == "div" || name == "leaky_relu");
}

}  // namespace

bool pointwise(Plan& plan, const Node& node) {
  auto [name, arguments] = choose_formula(node);
  const Formula* formula = find_formula(name);
  Tensor* out = node.output();
  if (!formula || !is_convertible(out->dtype)) return false;
  for (const Tensor* input : node.inputs()) {
    if (!is_convertible(input->dtype)) return false;
  }
  require(arguments.size() >= size_t(formula->operands), "it has too few arguments");
  arguments.resize(formula->operands);

  // The result has the common dtype, unless it is a truth value or a part of a complex number.
  DType common = out->dtype;
  if (formula->float32.loop && formula->float32.result == DType::Bool) {
    common = common_dtype(arguments.front(), arguments.back());
  } else if (formula->operands == 1 && is_complex(arguments[0].tensor()->dtype)) {
    common = arguments[0].tensor()->dtype;
  }
  const DType wide = widened(common);
  if (!formula->in(wide).loop) return false;

  Plan::Tensors operands;
  for (const Argument& argument : arguments) {
    // A bound that the integers cannot hold, such as -1 for unsigned ones, bounds nothing.
    const bool is_bound = node.op == "aten.hardtanh.default" && !argument.is_tensor();
    const bool is_wide =
        is_float(common) ? operands.size() == 1 && stays_wide(name, argument) : is_bound;
    // The loop can widen a condition by itself, since it has nothing to round.
    const bool is_flags = argument.is_tensor() && argument.tensor()->dtype == DType::Bool;
    operands.push_back(is_flags ? argument.tensor()
                                : as_dtype(plan, argument, is_wide ? wide : common));
  }
  // PyTorch rounds a quotient of 16-bit tensors before it truncates, which can reach an integer.
  if (name == "div:trunc" && wide == DType::Float32 && operands[1]->dtype != wide) {
    Tensor* quotient = plan.temporary_like(out, common);
    add_formula(plan, find_formula("div")->float32, wide, operands, quotient);
    add_formula(plan, find_formula("trunc")->float32, wide, {quotient}, out);
    return true;
  }
  add_formula(plan, formula->in(wide), wide, operands, out);
  return true;
}

}  // namespace sample
