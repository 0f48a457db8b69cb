// Pointwise operators in any dtype. Each is a formula on wide values, and one loop runs them all.

#pragma once

#include "kernels.h"

namespace sample {

// A function of up to three operands, for each wide dtype in which PyTorch defines it.
struct Formula {
  using Loop = void (*)(const void* const* operands, void* results, int64_t count);

  struct Version {
    Loop loop = nullptr;
    DType result = DType::Bool;  // A wide dtype, or Bool.
  };

  int operands = 0;
  Version float32, float64, int64, complex128;

  // Its loop is null if there is none for this dtype.
  Version in(DType wide) const {
    switch (wide) {
      case DType::Float32: return float32;
      case DType::Float64: return float64;
      case DType::Int64: return int64;
      case DType::Complex128: return complex128;
      default: return {};
    }
  }
};

// Takes a name without its overload, such as "add". Null if there is no such formula.
const Formula* find_formula(std::string_view name);

}  // namespace sample
