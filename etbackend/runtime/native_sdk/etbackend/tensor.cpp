#include "etbackend/tensor.h"

#include <executorch/runtime/core/exec_aten/util/scalar_type_util.h>

#include <cstring>

namespace etbackend {

namespace et = executorch::runtime;
using executorch::aten::ScalarType;

int64_t item_size(DType dtype) {
  const int code = int(dtype);
  const bool in_format = (code >= 0 && code <= 11) || code == 15 || (code >= 23 && code <= 29);
  return in_format ? et::elementSize(ScalarType(dtype)) : 0;
}

void append(std::string& message, DType dtype) { message += et::toString(ScalarType(dtype)); }

Dims Dims::filled(int count, int64_t item) {
  Dims result;
  while (result.size() < count) result.push_back(item);
  return result;
}

Dims Dims::iota(int count) {
  Dims result;
  while (result.size() < count) result.push_back(result.size());
  return result;
}

Dims Dims::slice(int from, int to) const {
  require(0 <= from && from <= to && to <= size_, "the shape ", *this, " has the wrong rank");
  Dims result;
  for (int dim = from; dim < to; ++dim) result.push_back(items_[dim]);
  return result;
}

Dims Dims::operator+(const Dims& tail) const {
  Dims result = *this;
  for (int64_t item : tail) result.push_back(item);
  return result;
}

int64_t Dims::product() const {
  int64_t result = 1;
  for (int64_t item : *this) {
    require(!__builtin_mul_overflow(result, item, &result), "the shape ", *this, " is too large");
  }
  return result;
}

void append(std::string& message, const Dims& dims) {
  message += '[';
  for (int dim = 0; dim < dims.size(); ++dim) {
    message += (dim ? ", " : "") + std::to_string(dims[dim]);
  }
  message += ']';
}

Dims broadcast(const Dims& one, const Dims& other) {
  if (one.size() < other.size()) return broadcast(other, one);
  Dims result = one;
  for (int dim = -other.size(); dim < 0; ++dim) {
    if (result[dim] == 1) result[dim] = other[dim];
    require(other[dim] == 1 || other[dim] == result[dim], one, " does not broadcast with ", other);
  }
  return result;
}

Dims broadcast_strides(const Dims& sizes, const Dims& strides, const Dims& target) {
  require(broadcast(sizes, target) == target, sizes, " does not broadcast to ", target);
  Dims result = Dims::filled(target.size(), 0);
  for (int dim = -sizes.size(); dim < 0; ++dim) result[dim] = sizes[dim] == 1 ? 0 : strides[dim];
  return result;
}

void Tensor::set_bound(const Dims& largest) {
  int64_t count = 1;  // A size of zero must not hide huge ones, which kernels would loop over.
  for (int64_t size : largest) {
    require(size >= 0 && size <= kMaxElements / count, "'", name, "' has the shape ", largest,
            ", beyond the limit of ", kMaxElements, " elements");
    count *= std::max<int64_t>(size, 1);
  }
  bound = sizes = largest;
  order = Dims::iota(rank());
}

void Tensor::resize(const Dims& shape) {
  bool fits = shape.size() == rank();
  for (int dim = 0; fits && dim < rank(); ++dim) {
    const int64_t least = dynamic >> dim & 1 ? 0 : bound[dim];
    fits = least <= shape[dim] && shape[dim] <= bound[dim];
  }
  require(fits, "'", name, "' must be ", dynamic ? "at most " : "", bound, ", not ", shape);
  sizes = shape;
}

Dims Tensor::strides() const {
  Dims result = sizes;
  int64_t stride = 1;
  for (int place = rank() - 1; place >= 0; --place) {
    result[order[place]] = stride;
    stride *= std::max<int64_t>(sizes[order[place]], 1);
  }
  return result;
}

Walk::Walk(const Dims& sizes, const Dims& order, std::initializer_list<Dims> strides) {
  if (sizes.product() == 0) return;
  for (int place = sizes.size() - 1; place >= 0; --place) {
    const int64_t dim = order[place];
    if (sizes[dim] == 1) continue;
    Offsets steps = {};
    bool continues = rank_ > 0;
    for (size_t i = 0; i < strides.size(); ++i) {
      steps[i] = strides.begin()[i][dim];
      continues = continues && steps[i] == strides_[rank_ - 1][i] * sizes_[rank_ - 1];
    }
    if (continues) {
      sizes_[rank_ - 1] *= sizes[dim];
    } else {
      sizes_[rank_] = sizes[dim];
      strides_[rank_++] = steps;
    }
  }
  runs_ = sizes.product() / length();
}

namespace {

template <int kBytes>
void copy_runs(const Walk& walk, char* to, const char* from) {
  const int64_t length = walk.length(), to_step = walk.steps()[0], from_step = walk.steps()[1];
  walk.each_run([=](const Walk::Offsets& at) {
    char* target = to + at[0] * kBytes;
    const char* source = from + at[1] * kBytes;
    if (to_step == 1 && from_step == 1) {
      std::memmove(target, source, length * kBytes);
      return;
    }
    for (int64_t i = 0; i < length; ++i) {
      std::memmove(target + i * to_step * kBytes, source + i * from_step * kBytes, kBytes);
    }
  });
}

}  // namespace

void copy_strided(const Tensor& like, void* to, const Dims& to_strides, const void* from,
                  const Dims& from_strides) {
  const Walk walk(like.sizes, like.order, {to_strides, from_strides});
  auto* target = static_cast<char*>(to);
  auto* source = static_cast<const char*>(from);
  switch (item_size(like.dtype)) {
    case 1: return copy_runs<1>(walk, target, source);
    case 2: return copy_runs<2>(walk, target, source);
    case 4: return copy_runs<4>(walk, target, source);
    case 8: return copy_runs<8>(walk, target, source);
    default: return copy_runs<16>(walk, target, source);
  }
}

void copy(Tensor& to, const Tensor& from) {
  require(to.dtype == from.dtype, "'", to.name, "' must be ", from.dtype, ", not ", to.dtype);
  to.resize(from.sizes);
  copy_strided(to, to.data(), to.strides(), from.data(), from.strides());
}

}  // namespace etbackend
