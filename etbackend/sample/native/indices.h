// Tensors of indices, which may have either of two dtypes.

#pragma once

#include "kernels.h"

namespace sample {

inline bool is_index(DType dtype) { return dtype == DType::Int64 || dtype == DType::Int32; }

inline Tensor* index_tensor(Plan& plan, const Argument& argument) {
  require(is_index(argument.tensor()->dtype), "'", argument.name, "' must be integers");
  return plan.row_major(argument.tensor());
}

inline int64_t index_at(const Tensor& numbers, int64_t i) {
  return numbers.dtype == DType::Int64 ? numbers.data<int64_t>()[i] : numbers.data<int32_t>()[i];
}

inline void require_row(int64_t row, int64_t rows, const Tensor& table) {
  require(row >= 0 && row < rows, "the index ", row, " is out of range for the ", rows,
          " rows of '", table.name, "'");
}

}  // namespace sample
