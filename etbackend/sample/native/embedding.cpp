// Table lookups, which name the index that is out of range.

#include <cstring>

#include "kernels.h"

namespace sample {
namespace {

Tensor* integers(Plan& plan, const Argument& argument) {
  const DType dtype = argument.tensor()->dtype;
  require(dtype == DType::Int64 || dtype == DType::Int32, "'", argument.name, "' must be integers");
  return plan.row_major(argument.tensor());
}

int64_t at(const Tensor& numbers, int64_t i) {
  return numbers.dtype == DType::Int64 ? numbers.data<int64_t>()[i] : numbers.data<int32_t>()[i];
}

template <class T>
const T* row_of(const Tensor& table, int64_t row) {
  const int64_t rows = table.sizes[0];
  require(row >= 0 && row < rows, "the index ", row, " is out of range for the ", rows,
          " rows of '", table.name, "'");
  return table.data<T>() + row * table.sizes[1] * item_size(table.dtype) / sizeof(T);
}

}  // namespace

bool embedding(Plan& plan, const Node& node) {
  Tensor *table = plan.row_major(node[0].tensor()), *indices = integers(plan, node[1]);
  Tensor* out = node.output();
  require(table->rank() == 2 && out->dtype == table->dtype, "its table does not fit its result");
  plan.step({table, indices}, {out}, [=] {
    const int64_t bytes = table->sizes[1] * item_size(table->dtype);
    out->resize(indices->sizes + Dims{table->sizes[1]});
    for (int64_t i = 0, count = indices->numel(); i < count; ++i) {
      std::memcpy(out->data<char>() + i * bytes, row_of<char>(*table, at(*indices, i)), bytes);
    }
  });
  return true;
}

// The results after the first serve only the gradient, and are not computed.
bool embedding_bag(Plan& plan, const Node& node) {
  enum Mode { kSum, kMean, kMax };
  Tensor* out = node.output();
  if (!all_are(DType::Float32, {node[0].tensor(), node[6].optional_tensor(), out})) return false;
  if (node.output(1)->readers || node.output(2)->readers || node.output(3)->readers) return false;
  Tensor *table = plan.row_major(node[0].tensor()), *scales = node[6].optional_tensor();
  Tensor *indices = integers(plan, node[1]), *offsets = integers(plan, node[2]);
  require(table->rank() == 2, "its table must be a matrix");
  const int64_t mode = node[4].integer(kSum, kMax), padding = node[8].integer();
  plan.step({table, indices, offsets, scales}, {out}, [=, has_last = node[7].flag()] {
    const int64_t width = table->sizes[1], total = indices->numel(),
                  bags = offsets->numel() - has_last;
    require(!scales || scales->numel() == total, "it needs one weight for each index");
    out->resize({bags, width});
    // PyTorch's own kernels disagree about any other last offset.
    require(!has_last || at(*offsets, bags) == total, "its last offset must be ", total);
    for (int64_t bag = 0; bag < bags; ++bag) {
      const int64_t first = at(*offsets, bag);
      const int64_t end = bag + 1 < offsets->numel() ? at(*offsets, bag + 1) : total;
      require(0 <= first && first <= end && end <= total, "its offsets are out of range");
      float* result = out->data<float>() + bag * width;
      std::fill_n(result, width, 0.0f);
      int64_t count = 0;
      for (int64_t i = first; i < end; ++i) {
        const float* row = row_of<float>(*table, at(*indices, i));
        if (at(*indices, i) == padding) continue;
        const float scale = scales ? scales->data<float>()[i] : 1;
        for (int64_t c = 0; c < width; ++c) {
          result[c] =
              mode == kMax && count ? std::max(result[c], row[c]) : result[c] + scale * row[c];
        }
        count += 1;
      }
      for (int64_t c = 0; mode == kMean && count && c < width; ++c) result[c] /= count;
    }
  });
  return true;
}

}  // namespace sample
