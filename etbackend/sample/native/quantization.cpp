// Quantization.
//
// ExecuTorch's quantize kernels abort on an argument that they dislike. These report it, and a
// weight that they dequantize is a constant, which is then packed once.

#include <cmath>

#include "kernels.h"

namespace sample {
namespace {

// Calls `visit` with a zero of the C++ type for an integer dtype.
template <class Visit>
void with_integer(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::UInt8: return visit(uint8_t());
    case DType::Int8: return visit(int8_t());
    case DType::Int16: return visit(int16_t());
    case DType::UInt16: return visit(uint16_t());
    case DType::Int32: return visit(int32_t());
    case DType::Int64: return visit(int64_t());
    default: fail("it cannot take ", dtype);
  }
}

// A scale or a zero point: a number, None for zero, or a tensor with one for each channel.
double parameter(const Argument& argument, int64_t channel) {
  if (!argument.is_tensor()) return argument.is_none() ? 0 : argument.real();
  const Tensor& tensor = *argument.tensor();
  require(channel < tensor.numel(), "'", argument.name, "' is too short");
  if (tensor.dtype == DType::Float32) return tensor.data<float>()[channel];
  if (tensor.dtype == DType::Float64) return tensor.data<double>()[channel];
  double result = 0;
  with_integer(tensor.dtype, [&](auto zero) { result = tensor.data<decltype(zero)>()[channel]; });
  return result;
}

struct Grid {
  double scale, zero_point, least, most;
};

// `Real` is the type in which PyTorch does this arithmetic.
template <class Real, class Code>
void quantize(const float* in, Code* out, int64_t count, const Grid& grid) {
  using Limits = std::numeric_limits<Code>;
  require(
      Limits::min() <= grid.least && grid.least <= grid.most && grid.most <= double(Limits::max()),
      "its range does not fit its dtype");
  const Real inverse = 1 / grid.scale, zero_point = grid.zero_point;
  for (int64_t i = 0; i < count; ++i) {
    const double code = std::nearbyint(in[i] * inverse) + zero_point;
    out[i] = code >= grid.least ? std::min(code, grid.most) : grid.least;
  }
}

template <class Real, class Code>
void dequantize(const Code* in, float* out, int64_t count, const Grid& grid) {
  const Real scale = grid.scale, zero_point = grid.zero_point;
  for (int64_t i = 0; i < count; ++i) out[i] = (in[i] - zero_point) * scale;
}

// `axis` is null for one scale. The range of the codes starts at the argument `range`.
bool add_quantization(Plan& plan, const Node& node, const Argument* axis, int range) {
  const bool to_codes = node.op.find("dequantize") == node.op.npos;
  if ((to_codes ? node[0].tensor() : node.output())->dtype != DType::Float32) return false;
  Tensor *in = plan.row_major(node[0].tensor()), *out = node.output();
  const bool in_double = axis && node[1].tensor()->dtype == DType::Float64;
  plan.step({in, node[1].value, node[2].value}, {out}, [=, &node] {
    out->resize(in->sizes);
    const int dim = axis ? in->sizes.position(axis->integer()) : -1;
    const int64_t channels = axis ? in->sizes[dim] : 1, total = in->numel();
    const int64_t run = in->sizes.slice(dim + 1, in->rank()).product();
    with_integer((to_codes ? out : in)->dtype, [&](auto zero) {
      using Code = decltype(zero);
      for (int64_t at = 0; at < total; at += run) {
        const int64_t channel = at / run % channels;
        const Grid grid = {parameter(node[1], channel), parameter(node[2], channel),
                           double(node[range].integer(INT32_MIN)),
                           double(node[range + 1].integer())};
        if (to_codes) {
          auto* function = in_double ? quantize<double, Code> : quantize<float, Code>;
          function(in->data<float>() + at, out->data<Code>() + at, run, grid);
        } else {
          auto* function = in_double ? dequantize<double, Code> : dequantize<float, Code>;
          function(in->data<Code>() + at, out->data<float>() + at, run, grid);
        }
      }
    });
  });
  return true;
}

}  // namespace

bool quantize_per_tensor(Plan& plan, const Node& node) {
  return add_quantization(plan, node, nullptr, 3);
}

bool quantize_per_channel(Plan& plan, const Node& node) {
  return add_quantization(plan, node, &node[3], 4);
}

// The grid covers the input's range and zero, and its step is at least `eps`.
bool choose_qparams(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *scale = node.output(0), *zero_point = node.output(1);
  if (!is_float(in->dtype)) return false;
  Tensor* values = as_dtype(plan, in, DType::Float32);
  plan.step({values}, {scale, zero_point}, [=, &node] {
    const int64_t least = node[1].integer(INT32_MIN), most = node[2].integer(least + 1);
    float low = 0, high = 0;
    for (int64_t i = 0, end = values->numel(); i < end; ++i) {
      low = smaller(low, values->data<float>()[i]);
      high = larger(high, values->data<float>()[i]);
    }
    // PyTorch finds the step in the input's own dtype.
    auto rounded = [&](float number) {
      double narrow;
      convert_elements(DType::Float32, &number, 1, in->dtype, &narrow, 1);
      convert_elements(in->dtype, &narrow, 1, DType::Float32, &number, 1);
      return number;
    };
    const float step = larger<float>(rounded(rounded(high - low) / (most - least)), node[3].real());
    const double zero = std::fmin(least - double(std::nearbyint(low / step)), most);
    for (Tensor* result : {scale, zero_point}) {
      result->resize(Dims::filled(result->rank(), 1));
      store_element<double>(*result, 0, result == scale ? step : zero);
    }
  });
  return true;
}

}  // namespace sample
