// What each pointwise operator computes. pointwise.cpp chooses the dtype and runs the loop.

#include <cmath>

#include "formula.h"

namespace sample {
namespace {

template <class T, int kOperands, class Function>
Formula::Version version_for(Function function) {
  auto at = [function](const void* const* operands, int64_t i) {
    auto operand = [=](int which) { return static_cast<const T*>(operands[which])[i]; };
    if constexpr (kOperands == 1) return function(operand(0));
    if constexpr (kOperands == 2) return function(operand(0), operand(1));
    if constexpr (kOperands == 3) return function(operand(0), operand(1), operand(2));
  };
  using Result = decltype(at(nullptr, 0));
  static const auto element = at;  // Static, so that the loop is a plain function.
  auto loop = [](const void* const* operands, void* __restrict results, int64_t count) {
    for (int64_t i = 0; i < count; ++i) static_cast<Result*>(results)[i] = element(operands, i);
  };
  return {loop, std::is_same_v<Result, bool> ? DType::Bool : kDTypeOf<Result>};
}

enum Domain {
  kFloats = 1,
  kIntegers = 2,
  kComplex = 4,
  kReals = kFloats | kIntegers,
  kNumbers = kReals | kComplex,
};

// Builds a lambda for each wide dtype of the domain.
template <int kOperands, int kDomain, class Function>
Formula formula(Function function) {
  Formula result;
  result.operands = kOperands;
  if constexpr (kDomain & kFloats) result.float32 = version_for<float, kOperands>(function);
  if constexpr (kDomain & kFloats) result.float64 = version_for<double, kOperands>(function);
  if constexpr (kDomain & kIntegers) result.int64 = version_for<int64_t, kOperands>(function);
  if constexpr (kDomain & kComplex) result.complex128 = version_for<Complex, kOperands>(function);
  return result;
}

template <class T>
constexpr bool kIsInteger = std::is_integral_v<T>;

// The remainder with the sign of `x`.
template <class T>
T truncated_remainder(T x, T y) {
  if constexpr (kIsInteger<T>) {
    require(y != 0, "it divides an integer by zero");
    return y == -1 ? 0 : x % y;  // The least integer over -1 traps the processor.
  } else {
    return std::fmod(x, y);
  }
}

// The remainder with the sign of `y`.
template <class T>
T floored_remainder(T x, T y) {
  const T rest = truncated_remainder(x, y);
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

template <class T>
T truncated_quotient(T x, T y) {
  if constexpr (kIsInteger<T>) {
    require(y != 0, "it divides an integer by zero");
    return y == -1 ? minus(T(0), x) : x / y;
  } else {
    return std::trunc(x / y);
  }
}

// It agrees with the remainder: 1.0 // 0.1 is 9, although 1.0 / 0.1 rounds to 10.
template <class T>
T floored_quotient(T x, T y) {
  const T rest = truncated_remainder(x, y);
  const bool is_too_high = rest != 0 && (rest < 0) != (y < 0);
  if constexpr (kIsInteger<T>) {
    return truncated_quotient(x, y) - is_too_high;
  } else {
    if (y == 0) return x / y;
    const T whole = std::nearbyint((x - rest) / y - is_too_high);
    return whole == 0 ? std::copysign(T(0), x / y) : whole;
  }
}

template <class T>
T power_of(T base, T exponent) {
  if constexpr (kIsInteger<T>) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    T result = 1;
    for (uint64_t bits = exponent; bits; bits >>= 1, base = times(base, base)) {
      if (bits & 1) result = times(result, base);
    }
    return result;
  } else {
    return exponent == 2 ? base * base : std::pow(base, exponent);
  }
}

template <class T>
auto absolute(T x) {
  if constexpr (kIsInteger<T>) {
    return x < 0 ? minus(T(0), x) : x;
  } else {
    return std::abs(x);
  }
}

template <class T>
auto angle_of(T x) {
  if constexpr (std::is_same_v<T, Complex>) {
    return std::arg(x);
  } else {
    return x != x ? x : T(x < 0 ? M_PI : 0);
  }
}

template <class T>
T log_odds(T x) {
  return std::log(x / (1 - x));
}

template <class T>
T normal_cdf(T x) {
  return std::erfc(-x * T(M_SQRT1_2)) / 2;
}

template <class T>
T normal_cdf_by_tanh(T x) {
  return (1 + std::tanh(T(M_SQRT2 * M_2_SQRTPI / 2) * (x + T(0.044715) * x * x * x))) / 2;
}

// An integer is its own floor, ceiling and so on.
#define SAMPLE_ROUNDING(function)          \
  formula<1, kReals>([](auto x) {          \
    if constexpr (kIsInteger<decltype(x)>) \
      return x;                            \
    else                                   \
      return function(x);                  \
  })
#define SAMPLE_OF_X(domain, result) formula<1, domain>([](auto x) { return result; })
#define SAMPLE_OF_XY(domain, result) formula<2, domain>([](auto x, auto y) { return result; })
#define SAMPLE_OF_XYZ(domain, result) \
  formula<3, domain>([](auto x, auto y, auto z) { return result; })

// A name with a colon is a variant, which pointwise.cpp chooses from the operator's arguments.
const std::pair<std::string_view, Formula> kFormulas[] = {
    {"abs", SAMPLE_OF_X(kNumbers, absolute(x))},
    {"angle", SAMPLE_OF_X(kFloats | kComplex, angle_of(x))},
    {"neg", SAMPLE_OF_X(kNumbers, decltype(x)(-Wrapping<decltype(x)>(x)))},
    {"sign", SAMPLE_OF_X(kReals, decltype(x)((x > 0) - (x < 0)))},
    {"ceil", SAMPLE_ROUNDING(std::ceil)},
    {"floor", SAMPLE_ROUNDING(std::floor)},
    {"round", SAMPLE_ROUNDING(std::nearbyint)},
    {"trunc", SAMPLE_ROUNDING(std::trunc)},

    {"add", SAMPLE_OF_XYZ(kNumbers, plus(x, times(y, z)))},
    {"sub", SAMPLE_OF_XYZ(kNumbers, minus(x, times(y, z)))},
    {"mul", SAMPLE_OF_XY(kNumbers, times(x, y))},
    {"div", SAMPLE_OF_XY(kFloats | kComplex, x / y)},
    {"div:floor", SAMPLE_OF_XY(kReals, floored_quotient(x, y))},
    {"div:trunc", SAMPLE_OF_XY(kReals, truncated_quotient(x, y))},
    {"fmod", SAMPLE_OF_XY(kReals, truncated_remainder(x, y))},
    {"remainder", SAMPLE_OF_XY(kReals, floored_remainder(x, y))},
    {"pow", SAMPLE_OF_XY(kReals, power_of(x, y))},
    {"reciprocal", SAMPLE_OF_X(kFloats, 1 / x)},
    {"rsqrt", SAMPLE_OF_X(kFloats, 1 / std::sqrt(x))},
    {"sqrt", SAMPLE_OF_X(kFloats, std::sqrt(x))},
    {"atan2", SAMPLE_OF_XY(kFloats, std::atan2(x, y))},

    {"maximum", SAMPLE_OF_XY(kReals, larger(x, y))},
    {"minimum", SAMPLE_OF_XY(kReals, smaller(x, y))},
    {"clamp", SAMPLE_OF_XYZ(kReals, smaller(larger(x, y), z))},
    {"where", SAMPLE_OF_XYZ(kNumbers, x != decltype(x)(0) ? y : z)},

    {"relu", SAMPLE_OF_X(kReals, x < 0 ? 0 : x)},
    {"leaky_relu", SAMPLE_OF_XY(kFloats, x > 0 ? x : x * y)},
    {"gelu", SAMPLE_OF_X(kFloats, x* normal_cdf(x))},
    {"gelu:tanh", SAMPLE_OF_X(kFloats, x* normal_cdf_by_tanh(x))},
    {"sigmoid", SAMPLE_OF_X(kFloats, 1 / (1 + std::exp(-x)))},
    {"silu", SAMPLE_OF_X(kFloats, x / (1 + std::exp(-x)))},
    {"logit", SAMPLE_OF_X(kFloats, log_odds(x))},
    {"logit:clamped", SAMPLE_OF_XYZ(kFloats, log_odds(x<y ? y : x> z ? z : x))},

    {"eq", SAMPLE_OF_XY(kNumbers, x == y)},
    {"ne", SAMPLE_OF_XY(kNumbers, x != y)},
    {"ge", SAMPLE_OF_XY(kReals, x >= y)},
    {"gt", SAMPLE_OF_XY(kReals, x > y)},
    {"le", SAMPLE_OF_XY(kReals, x <= y)},
    {"lt", SAMPLE_OF_XY(kReals, x < y)},
    {"isinf", SAMPLE_OF_X(kReals, std::isinf(x))},
    {"isnan", SAMPLE_OF_X(kNumbers, x != x)},
    {"logical_not", SAMPLE_OF_X(kReals, x == 0)},
    {"logical_and", SAMPLE_OF_XY(kReals, x != 0 && y != 0)},
    {"logical_or", SAMPLE_OF_XY(kReals, x != 0 || y != 0)},
    {"logical_xor", SAMPLE_OF_XY(kReals, (x != 0) != (y != 0))},

    {"bitwise_not", SAMPLE_OF_X(kIntegers, ~x)},
    {"bitwise_and", SAMPLE_OF_XY(kIntegers, x& y)},
    {"bitwise_or", SAMPLE_OF_XY(kIntegers, x | y)},
    {"bitwise_xor", SAMPLE_OF_XY(kIntegers, x ^ y)},
    // A shift that is negative or too long moves every bit out.
    {"bitwise_left_shift",
     SAMPLE_OF_XY(kIntegers, int64_t(uint64_t(y) < 64 ? uint64_t(x) << y : 0))},
    {"bitwise_right_shift", SAMPLE_OF_XY(kIntegers, x >> std::min<uint64_t>(y, 63))},
};

#undef SAMPLE_ROUNDING
#undef SAMPLE_OF_X
#undef SAMPLE_OF_XY
#undef SAMPLE_OF_XYZ

}  // namespace

const Formula* find_formula(std::string_view name) {
  for (const auto& [known, formula] : kFormulas) {
    if (known == name) return &formula;
  }
  return nullptr;
}

}  // namespace sample
