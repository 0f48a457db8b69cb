// Writes new positions into a KV cache where it is, so that a token does not copy the whole cache.

#include "indices.h"

namespace sample {
namespace {

// The places along one dimension of a buffer that a call overwrites, and what they held.
struct Overwritten {
  Tensor *buffer, *places, *saved;
  int dim;

  // Copies between those places and a tensor that has the shape of `saved`.
  void move(const Tensor& other, const Dims& other_strides, bool into_buffer) const {
    Tensor slice = *saved;
    slice.sizes[dim] = 1;
    const Dims strides = buffer->strides();
    for (int64_t i = 0, count = places->numel(); i < count; ++i) {
      char* own = address(*buffer, places->data<int64_t>()[i] * strides[dim]);
      char* theirs = address(other, i * other_strides[dim]);
      if (into_buffer) {
        copy_strided(slice, own, strides, theirs, other_strides);
      } else {
        copy_strided(slice, theirs, other_strides, own, strides);
      }
    }
  }
};

}  // namespace

// Takes `buffer[:, ..., index] = values`, with one vector of indices.
bool update_cache(Plan& plan, const Node& node) {
  Tensor *buffer = node[0].tensor(), *values = node[2].tensor();
  const std::vector<Argument>& indices = node[1].list();
  const auto given =
      std::find_if(indices.begin(), indices.end(), [](auto& each) { return !each.is_none(); });
  if (given == indices.end() || given + 1 != indices.end() || node[3].flag()) return false;
  Tensor* index = given->tensor();
  const int dim = given - indices.begin();
  if (index->rank() != 1 || !is_index(index->dtype) || dim >= buffer->rank() || !buffer->numel() ||
      values->dtype != buffer->dtype || values->rank() > buffer->rank() ||
      !plan.can_update_in_place(buffer, node.output())) {
    return false;
  }
  Dims most = buffer->bound;
  most[dim] = index->bound[0];
  const Overwritten old = {buffer, plan.lasting(DType::Int64, index->bound),
                           plan.lasting(buffer->dtype, most), dim};
  auto run = [=] {
    Dims shape = buffer->sizes;
    const int64_t size = shape[dim], count = shape[dim] = index->numel();
    const Dims strides = broadcast_strides(values->sizes, values->strides(), shape);
    old.places->resize({count});
    old.saved->resize(shape);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t place = index_at(*index, i);
      require(-size <= place && place < size, "the index ", place, " is out of range for the ",
              size, " places of '", buffer->name, "'");
      old.places->data<int64_t>()[i] = place < 0 ? place + size : place;
    }
    old.move(*old.saved, old.saved->strides(), false);
    old.move(*values, strides, true);
  };
  plan.update_in_place(buffer, node.output(), {index, values}, run,
                       [=] { old.move(*old.saved, old.saved->strides(), true); });
  return true;
}

}  // namespace sample
