// Dtypes: how PyTorch combines them, and conversions between them.
//
// A kernel computes in one of four wide dtypes: Float32, Float64, Int64 or Complex128.

#pragma once

#include <complex>

#include "etbackend/plan.h"

namespace sample {

using namespace etbackend;

using Complex = std::complex<double>;

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, float>     ? DType::Float32
                           : std::is_same_v<T, double>  ? DType::Float64
                           : std::is_same_v<T, Complex> ? DType::Complex128
                                                        : DType::Int64;

// The wide dtype that holds every value of `dtype`. A rare one, such as a float8, stays as it is.
DType widened(DType dtype);

inline bool is_float(DType dtype) {
  return widened(dtype) == DType::Float32 || dtype == DType::Float64;
}
inline bool is_integral(DType dtype) { return widened(dtype) == DType::Int64; }  // Bool is too.
inline bool is_complex(DType dtype) { return widened(dtype) == DType::Complex128; }
// Whether the conversions below take it.
inline bool is_convertible(DType dtype) {
  return is_float(dtype) || is_integral(dtype) || is_complex(dtype);
}

// The dtype in which PyTorch compares two operands, each a tensor or a number.
DType common_dtype(const Argument& left, const Argument& right);

// Converts `count` elements that lie `step` apart in `from`, and stores them densely in `to`.
void convert_elements(DType from_dtype, const void* from, int64_t step, DType to_dtype, void* to,
                      int64_t count);
// Adds a step that converts a tensor.
void convert(Plan& plan, Tensor* from, Tensor* to);
// `source`, or a converted copy of it. Null stays null.
Tensor* as_dtype(Plan& plan, Tensor* source, DType dtype);
// The same for an argument that is a tensor or a number.
Tensor* as_dtype(Plan& plan, const Argument& argument, DType dtype);

// The address of one element, for code that takes any dtype.
inline char* address(const Tensor& tensor, int64_t index) {
  return tensor.data<char>() + index * item_size(tensor.dtype);
}

// Stores a wide value as one element of a tensor of any dtype.
template <class T>
void store_element(const Tensor& tensor, int64_t index, T value) {
  convert_elements(kDTypeOf<T>, &value, 1, tensor.dtype, address(tensor, index), 1);
}

// Arithmetic in which integers wrap around, as PyTorch's do. Signed overflow is undefined in C++.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
template <class T>
T plus(T x, T y) {
  return Wrapping<T>(x) + Wrapping<T>(y);
}
template <class T>
T minus(T x, T y) {
  return Wrapping<T>(x) - Wrapping<T>(y);
}
template <class T>
T times(T x, T y) {
  return Wrapping<T>(x) * Wrapping<T>(y);
}

// Unlike std::max and std::min, these give NaN if either operand is NaN.
template <class T>
T larger(T x, T y) {
  return x > y || x != x ? x : y;
}
template <class T>
T smaller(T x, T y) {
  return x < y || x != x ? x : y;
}

}  // namespace sample
