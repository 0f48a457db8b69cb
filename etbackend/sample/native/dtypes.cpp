// Conversions: widening for the kernels that compute in one dtype, and quantization.
//
// ExecuTorch's quantize kernels abort on an argument that they dislike. These report it, and a
// weight that they dequantize is a constant, which is then packed once.

#include <executorch/runtime/core/portable_type/bfloat16.h>
#include <executorch/runtime/core/portable_type/half.h>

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

template <class Narrow, class Wide>
void convert_elements(const Tensor& from, Tensor& to) {
  if (item_size(from.dtype) == sizeof(Narrow)) {
    std::copy_n(from.data<Narrow>(), from.numel(), to.data<Wide>());
  } else {
    std::copy_n(from.data<Wide>(), from.numel(), to.data<Narrow>());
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

DType widened(DType dtype) {
  switch (dtype) {
    case DType::Float16:
    case DType::BFloat16: return DType::Float32;
    case DType::UInt8:
    case DType::Int8:
    case DType::Int16:
    case DType::Int32: return DType::Int64;
    default: return dtype;
  }
}

void convert(Plan& plan, Tensor* from, Tensor* to) {
  require(from->storage && from->rank() == to->rank(), "its results are not what it computes");
  to->order = from->order;
  const DType narrow = widened(from->dtype) == to->dtype ? from->dtype : to->dtype;
  plan.step({from}, {to}, [=] {
    to->resize(from->sizes);
    if (narrow == DType::Float16) return convert_elements<c10::Half, float>(*from, *to);
    if (narrow == DType::BFloat16) return convert_elements<c10::BFloat16, float>(*from, *to);
    with_integer(narrow, [&](auto zero) { convert_elements<decltype(zero), int64_t>(*from, *to); });
  });
}

bool quantize_per_tensor(Plan& plan, const Node& node) {
  return add_quantization(plan, node, nullptr, 3);
}

bool quantize_per_channel(Plan& plan, const Node& node) {
  return add_quantization(plan, node, &node[3], 4);
}

}  // namespace sample
