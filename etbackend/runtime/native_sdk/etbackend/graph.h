// A blob from etbackend.serialization.write, read without trusting anything in it.

#pragma once

#include <deque>
#include <utility>
#include <vector>

#include "etbackend/tensor.h"

namespace etbackend {

constexpr uint32_t kFormatVersion = 3;
constexpr size_t kMaxNodes = 1 << 20;

// One argument of an operator. Each accessor fails unless the argument has that type. A number
// may be an input of the delegate, so read it when the step runs unless `is_fixed()`.
struct Argument {
  enum Kind { kNone, kValue, kBool, kInt, kFloat, kString, kList, kDType, kOther };

  std::string_view name;
  Kind kind = kNone;
  int64_t as_int = 0;
  double as_float = 0;
  std::string_view as_text;
  Tensor* value = nullptr;
  std::vector<Argument> items;

  bool is_none() const { return kind == kNone; }
  bool is_tensor() const { return value && !value->is_scalar; }
  bool is_fixed() const { return !value; }
  // Its `items` are then the real part and the imaginary part.
  bool is_complex() const { return kind == kOther && items.size() == 2; }
  // Bool, Int64 or Float64.
  DType number_type() const;

  Tensor* tensor() const;
  Tensor* optional_tensor() const { return is_none() ? nullptr : tensor(); }
  // The default range leaves room to multiply two of them.
  int64_t integer(int64_t least = -INT32_MAX, int64_t most = INT32_MAX) const;
  Dims integers(int64_t least = -INT32_MAX) const;
  double real() const;
  bool flag() const;
  std::string_view text() const;
  const std::vector<Argument>& list() const;
};

struct Node {
  std::string_view op;
  std::string label;  // Node.label in Python, by which the Inspector knows its events.
  std::vector<Argument> arguments;  // In the order of the operator's schema.
  std::vector<Tensor*> outputs;

  const Argument& operator[](size_t index) const;
  Tensor* output(size_t index = 0) const;
  // Every value in its arguments.
  std::vector<Tensor*> inputs() const;
};

// Every index is in range, and every value is defined once, before it is read. The parts of a
// pattern are nodes of their own, under the pattern's label.
struct Graph {
  struct Stored {
    Tensor* value;
    std::string_view key;  // Empty for state that starts at zero.
  };

  explicit Graph(std::string_view blob);
  Graph(const Graph&) = delete;

  std::vector<uint8_t> bytes;  // An aligned copy of the blob. The names point into it.
  std::deque<Tensor> values;
  std::deque<Node> nodes;
  std::vector<Tensor*> inputs, outputs;
  std::vector<Stored> constants, state;
  std::vector<Tensor*> updates;  // What each of `state` holds after a call.
};

}  // namespace etbackend
