// Table lookups and their gradient, which name the index that is out of range.

#include <cstring>

#include "indices.h"

namespace sample {
namespace {

template <class T>
T* row_of(const Tensor& table, int64_t row) {
  require_row(row, table.sizes[0], table);
  return table.data<T>() + row * table.sizes[1] * item_size(table.dtype) / sizeof(T);
}

template <class T>
void add_embedding_bag(Plan& plan, const Node& node) {
  enum Mode { kSum, kMean, kMax };
  Tensor *table = plan.row_major(node[0].tensor()), *scales = node[6].optional_tensor();
  Tensor *indices = index_tensor(plan, node[1]), *offsets = index_tensor(plan, node[2]);
  Tensor* out = node.output();
  require(table->rank() == 2, "its table must be a matrix");
  const int64_t mode = node[4].integer(kSum, kMax), padding = node[8].integer();
  plan.step({table, indices, offsets, scales}, {out}, [=, has_last = node[7].flag()] {
    const int64_t width = table->sizes[1], total = indices->numel(),
                  bags = offsets->numel() - has_last;
    require(!scales || scales->numel() == total, "it needs one weight for each index");
    T* result = cleared<T>(out, {bags, width});
    // PyTorch's own kernels disagree about any other last offset.
    require(!has_last || index_at(*offsets, bags) == total, "its last offset must be ", total);
    for (int64_t bag = 0; bag < bags; ++bag, result += width) {
      const int64_t first = index_at(*offsets, bag);
      const int64_t end = bag + 1 < offsets->numel() ? index_at(*offsets, bag + 1) : total;
      require(0 <= first && first <= end && end <= total, "its offsets are out of range");
      int64_t count = 0;
      for (int64_t i = first; i < end; ++i) {
        const T* row = row_of<T>(*table, index_at(*indices, i));
        if (index_at(*indices, i) == padding) continue;
        const T scale = scales ? scales->data<T>()[i] : 1;
        for (int64_t c = 0; c < width; ++c) {
          result[c] =
              mode == kMax && count ? std::max(result[c], row[c]) : result[c] + scale * row[c];
        }
        count += 1;
      }
      for (int64_t c = 0; mode == kMean && count && c < width; ++c) result[c] /= count;
    }
  });
}

}  // namespace

bool embedding(Plan& plan, const Node& node) {
  Tensor *table = plan.row_major(node[0].tensor()), *indices = index_tensor(plan, node[1]);
  Tensor* out = node.output();
  require(table->rank() == 2 && out->dtype == table->dtype, "its table does not fit its result");
  plan.step({table, indices}, {out}, [=] {
    const int64_t bytes = table->sizes[1] * item_size(table->dtype);
    out->resize(indices->sizes + Dims{table->sizes[1]});
    for (int64_t i = 0, count = indices->numel(); i < count; ++i) {
      const char* row = row_of<char>(*table, index_at(*indices, i));
      std::memcpy(out->data<char>() + i * bytes, row, bytes);
    }
  });
  return true;
}

// The results after the first serve only the gradient, and are not computed.
bool embedding_bag(Plan& plan, const Node& node) {
  if (node.output(1)->readers || node.output(2)->readers || node.output(3)->readers) return false;
  return with_type<float, double>(
      {node[0].tensor(), node[6].optional_tensor(), node.output()},
      [&](auto zero) { add_embedding_bag<decltype(zero)>(plan, node); });
}

bool embedding_gradient(Plan& plan, const Node& node) {
  Tensor *gradient = plan.row_major(node[0].tensor()), *indices = index_tensor(plan, node[1]);
  Tensor* out = node.output();
  // With scale_grad_by_freq, a row gets the mean of its gradients and not their sum.
  Tensor* uses = node[4].flag() ? plan.temporary(DType::Int64, {out->bound[0]}) : nullptr;
  return with_type<float, double>({gradient, out}, [&](auto zero) {
    using T = decltype(zero);
    plan.step({gradient, indices}, {out, uses}, [=, &node] {
      const int64_t rows = node[2].integer(0), padding = node[3].integer();
      const int64_t width = gradient->sizes[-1], count = indices->numel();
      require(gradient->numel() == count * width, "it needs one gradient for each index");
      cleared<T>(out, {rows, width});
      int64_t* counts = cleared<int64_t>(uses, {rows});
      for (int64_t i = 0; i < count; ++i) {
        if (index_at(*indices, i) == padding) continue;
        T* row = row_of<T>(*out, index_at(*indices, i));
        for (int64_t c = 0; c < width; ++c) row[c] += gradient->data<T>()[i * width + c];
        if (counts) counts[index_at(*indices, i)] += 1;
      }
      for (int64_t i = 0; counts && i < rows * width; ++i) {
        out->data<T>()[i] /= std::max<int64_t>(counts[i / width], 1);
      }
    });
  });
}

}  // namespace sample
