// Typed access to a node's arguments.

#include "etbackend/graph.h"

namespace etbackend {

DType Argument::number_type() const {
  if (value && value->is_scalar) return value->dtype;
  if (kind == kBool) return DType::Bool;
  if (kind == kInt) return DType::Int64;
  require(kind == kFloat, "the argument '", name, "' must be a real number");
  return DType::Float64;
}

Tensor* Argument::tensor() const {
  require(is_tensor(), "the argument '", name, "' must be a tensor");
  return value;
}

int64_t Argument::integer(int64_t least, int64_t most) const {
  require(number_type() == DType::Int64, "the argument '", name, "' must be an integer");
  const int64_t number = value ? *value->data<int64_t>() : as_int;
  require(least <= number && number <= most, "the argument '", name, "' cannot be ", number);
  return number;
}

Dims Argument::integers(int64_t least) const {
  Dims result;
  for (const Argument& item : list()) result.push_back(item.integer(least));
  return result;
}

double Argument::real() const {
  if (number_type() == DType::Bool) return flag();
  if (number_type() == DType::Int64) return integer(INT64_MIN, INT64_MAX);
  return value ? *value->data<double>() : as_float;
}

bool Argument::flag() const {
  if (number_type() != DType::Bool) return integer(0, 1);
  return value ? *value->data<bool>() : as_int != 0;
}

std::string_view Argument::text() const {
  require(kind == kString, "the argument '", name, "' must be a string");
  return as_text;
}

const std::vector<Argument>& Argument::list() const {
  require(kind == kList, "the argument '", name, "' must be a list");
  return items;
}

const Argument& Node::operator[](size_t index) const {
  require(index < arguments.size(), "it has too few arguments");
  return arguments[index];
}

Tensor* Node::output(size_t index) const {
  require(index < outputs.size(), "it has too few results");
  return outputs[index];
}

std::vector<Tensor*> Node::inputs() const {
  std::vector<Tensor*> found;
  for (const Argument& argument : arguments) {
    if (argument.value) found.push_back(argument.value);
    for (const Argument& item : argument.items) {
      if (item.value) found.push_back(item.value);
    }
  }
  return found;
}

}  // namespace etbackend
