// Shapes, tensors, and loops over strided memory. Nothing here allocates.

#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>

#include "etbackend/error.h"

namespace etbackend {

constexpr int kMaxRank = 16;                 // ExecuTorch's own limit.
constexpr int64_t kMaxElements = INT32_MAX;  // ExecuTorch's sizes and strides have 32 bits.

// The numbers are those of ExecuTorch's ScalarType. Rarer dtypes have no name here.
enum class DType : int8_t {
  UInt8 = 0,
  Int8 = 1,
  Int16 = 2,
  Int32 = 3,
  Int64 = 4,
  Float16 = 5,
  Float32 = 6,
  Float64 = 7,
  Complex64 = 9,
  Complex128 = 10,
  Bool = 11,
  BFloat16 = 15,
  UInt16 = 27,
};

// Zero for a number that is no dtype.
int64_t item_size(DType dtype);
void append(std::string& message, DType dtype);

// One number for each dimension. Indices are checked, so a wrong rank is an error.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<int64_t> items) {
    for (int64_t item : items) push_back(item);
  }
  static Dims filled(int count, int64_t item);
  static Dims iota(int count);

  int size() const { return size_; }
  const int64_t* begin() const { return items_; }
  const int64_t* end() const { return items_ + size_; }
  // A negative index counts from the end.
  int64_t& operator[](int64_t index) { return items_[position(index)]; }
  int64_t operator[](int64_t index) const { return items_[position(index)]; }
  int position(int64_t index) const {
    require(-size_ <= index && index < size_, "there is no dimension ", index, " in rank ", size_);
    return index < 0 ? index + size_ : index;
  }
  void push_back(int64_t item) {
    require(size_ < kMaxRank, "a rank is above the limit of ", kMaxRank);
    items_[size_++] = item;
  }
  Dims slice(int from, int to) const;
  Dims operator+(const Dims& tail) const;
  int64_t product() const;
  bool operator==(const Dims& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }
  bool operator!=(const Dims& other) const { return !(*this == other); }

 private:
  int64_t items_[kMaxRank] = {};
  int size_ = 0;
};

void append(std::string& message, const Dims& dims);
Dims broadcast(const Dims& one, const Dims& other);
// The strides that repeat a tensor to fill the shape `target`.
Dims broadcast_strides(const Dims& sizes, const Dims& strides, const Dims& target);

// Where a tensor's elements are. A view shares the storage of its source.
struct Storage {
  void* data = nullptr;
  int64_t bytes = 0;
  bool in_arena = false;
  int64_t first_step = -1, last_step = -1;  // When it is in use.
};

struct Node;

// A value of the graph, or a temporary. Its elements are dense, in the dimension order `order`.
struct Tensor {
  std::string_view name;
  DType dtype = DType::Float32;
  Dims bound;            // The largest shape.
  Dims sizes;            // The shape in this call.
  Dims order;            // From outermost to innermost. The step that writes it chooses.
  uint32_t dynamic = 0;  // One bit for each dimension that may be below its bound.
  bool is_scalar = false;
  bool is_constant = false;
  int64_t readers = 0;  // Being an output counts, and so does updating state.
  const Node* last_reader = nullptr;
  Storage* storage = nullptr;  // Null until a step has been added to write it.

  // Makes it a row-major tensor of this shape. The shape must be within the limits.
  void set_bound(const Dims& largest);
  // A kernel calls this before it writes, which is what keeps it inside the tensor's memory.
  void resize(const Dims& shape);

  int rank() const { return bound.size(); }
  int64_t numel() const { return sizes.product(); }
  int64_t max_bytes() const { return bound.product() * item_size(dtype); }
  Dims strides() const;
  template <class T = void>
  T* data() const {
    return static_cast<T*>(storage->data);
  }
};

// Visits up to three strided operands of one shape, in runs that are as long as possible.
class Walk {
 public:
  using Offsets = std::array<int64_t, 3>;

  Walk(const Dims& sizes, const Dims& order, std::initializer_list<Dims> strides);

  int64_t length() const { return sizes_[0]; }
  const Offsets& steps() const { return strides_[0]; }

  // Calls `visit` with each operand's offset to the start of each run.
  template <class Visit>
  void each_run(Visit visit) const {
    int64_t index[kMaxRank] = {};
    Offsets offsets = {};
    for (int64_t run = 0; run < runs_; ++run) {
      visit(offsets);
      for (int dim = 1; dim < rank_; ++dim) {
        const bool wraps = ++index[dim] == sizes_[dim];
        for (int i = 0; i < 3; ++i) offsets[i] += strides_[dim][i] * (wraps ? 1 - sizes_[dim] : 1);
        if (!wraps) break;
        index[dim] = 0;
      }
    }
  }

 private:
  int rank_ = 0;
  int64_t runs_ = 0;
  int64_t sizes_[kMaxRank] = {1};  // Innermost first.
  Offsets strides_[kMaxRank] = {};
};

// Copies elements in the shape and dtype of `like`. Strides count elements.
void copy_strided(const Tensor& like, void* to, const Dims& to_strides, const void* from,
                  const Dims& from_strides);
// Resizes `to` and copies into it, whatever the two layouts are.
void copy(Tensor& to, const Tensor& from);

}  // namespace etbackend
