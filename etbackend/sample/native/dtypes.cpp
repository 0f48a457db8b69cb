#include "dtypes.h"

#include <executorch/runtime/core/exec_aten/util/scalar_type_util.h>

namespace sample {
namespace {

// A bool in memory. A damaged weight may hold any byte, which a C++ bool must not.
struct Flag {
  uint8_t byte;
};

// Calls `visit` with a zero of the C++ type for `dtype`, and a zero of its wide type.
template <class Visit>
void with_element_type(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::Bool: return visit(Flag(), int64_t());
    case DType::UInt8: return visit(uint8_t(), int64_t());
    case DType::Int8: return visit(int8_t(), int64_t());
    case DType::Int16: return visit(int16_t(), int64_t());
    case DType::UInt16: return visit(uint16_t(), int64_t());
    case DType::Int32: return visit(int32_t(), int64_t());
    case DType::Int64: return visit(int64_t(), int64_t());
    case DType::Float16: return visit(c10::Half(), float());
    case DType::BFloat16: return visit(c10::BFloat16(), float());
    case DType::Float32: return visit(float(), float());
    case DType::Float64: return visit(double(), double());
    case DType::Complex64: return visit(std::complex<float>(), Complex());
    case DType::Complex128: return visit(Complex(), Complex());
    default: fail("it cannot convert ", dtype);
  }
}

template <class T>
constexpr bool kIsComplex = std::is_same_v<T, Complex> || std::is_same_v<T, std::complex<float>>;

template <class To, class From>
To cast_element(From x) {
  if constexpr (std::is_same_v<From, Flag>) {
    return x.byte != 0;
  } else if constexpr (std::is_same_v<To, Flag>) {
    return Flag{x != From(0)};
  } else if constexpr (kIsComplex<From> && !kIsComplex<To>) {
    return cast_element<To>(x.real());
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    return To(std::abs(x) < From(0x1p63) ? int64_t(x) : INT64_MIN);  // C++ leaves the rest open.
  } else {
    return To(x);
  }
}

template <class From, class To>
void cast_elements(const void* from, int64_t step, void* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    static_cast<To*>(to)[i] = cast_element<To>(static_cast<const From*>(from)[i * step]);
  }
}

// Bools are below integers, which are below floats, which are below complex numbers.
int category(DType dtype) {
  return is_complex(dtype) ? 3 : is_float(dtype) ? 2 : dtype != DType::Bool;
}

// A tensor with dimensions has more say than one with none, which has more than a number.
int priority(const Argument& operand) {
  return operand.is_tensor() ? 1 + (operand.tensor()->rank() > 0) : 0;
}

DType own_dtype(const Argument& operand) {
  if (operand.is_tensor()) return operand.tensor()->dtype;
  if (operand.is_complex()) return DType::Complex64;
  return operand.number_type() == DType::Float64 ? DType::Float32 : operand.number_type();
}

}  // namespace

DType widened(DType dtype) {
  switch (dtype) {
    case DType::Float16:
    case DType::BFloat16: return DType::Float32;
    case DType::Bool:
    case DType::UInt8:
    case DType::Int8:
    case DType::Int16:
    case DType::UInt16:
    case DType::Int32: return DType::Int64;
    case DType::Complex64: return DType::Complex128;
    default: return dtype;
  }
}

DType common_dtype(const Argument& left, const Argument& right) {
  if (priority(left) < priority(right)) return common_dtype(right, left);
  const DType first = own_dtype(left), second = own_dtype(right);
  if (first == second) return first;
  if (priority(left) > priority(right) && category(first) >= category(second)) return first;
  if (category(first) != category(second) && !is_complex(first) && !is_complex(second)) {
    return category(first) > category(second) ? first : second;
  }
  // ExecuTorch's table has no row for UInt16.
  if (first == DType::UInt16 || second == DType::UInt16) return widened(first);
  using executorch::aten::ScalarType;
  return DType(et::promoteTypes(ScalarType(first), ScalarType(second)));
}

// Each dtype has a loop to its wide dtype, and each wide dtype has a loop to every other.
void convert_elements(DType from_dtype, const void* from, int64_t step, DType to_dtype, void* to,
                      int64_t count) {
  with_element_type(from_dtype, [&](auto from_zero, auto wide_zero) {
    using From = decltype(from_zero);
    using Wide = decltype(wide_zero);
    if constexpr (std::is_same_v<From, Wide>) {
      with_element_type(to_dtype, [&](auto to_zero, auto) {
        cast_elements<Wide, decltype(to_zero)>(from, step, to, count);
      });
    } else if (to_dtype == kDTypeOf<Wide>) {
      cast_elements<From, Wide>(from, step, to, count);
    } else {
      constexpr int64_t kPiece = 128;
      Wide wide[kPiece];
      for (int64_t first = 0; first < count; first += kPiece) {
        const int64_t length = std::min(kPiece, count - first);
        cast_elements<From, Wide>(static_cast<const From*>(from) + first * step, step, wide,
                                  length);
        convert_elements(kDTypeOf<Wide>, wide, 1, to_dtype,
                         static_cast<char*>(to) + first * item_size(to_dtype), length);
      }
    }
  });
}

void convert(Plan& plan, Tensor* from, Tensor* to) {
  require(from->storage && from->rank() == to->rank(), "its results are not what it computes");
  to->order = from->order;
  plan.step({from}, {to}, [=] {
    to->resize(from->sizes);
    convert_elements(from->dtype, from->data(), 1, to->dtype, to->data(), from->numel());
  });
}

Tensor* as_dtype(Plan& plan, Tensor* source, DType dtype) {
  if (!source || source->dtype == dtype) return source;
  std::string form;
  append(form, dtype);
  return plan.derived(source, form, [&] {
    Tensor* result = plan.temporary_like(source, dtype);
    convert(plan, source, result);
    return result;
  });
}

Tensor* as_dtype(Plan& plan, const Argument& argument, DType dtype) {
  if (argument.is_tensor()) return as_dtype(plan, argument.tensor(), dtype);
  if (!argument.is_complex()) {
    return as_dtype(plan, plan.as_tensor(argument, argument.number_type()), dtype);
  }
  const Complex number(argument.items[0].real(), argument.items[1].real());
  Tensor* result = plan.temporary(dtype, {});
  plan.step({}, {result}, [=] { store_element(*result, 0, number); });
  return result;
}

}  // namespace sample
