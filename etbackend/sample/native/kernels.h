// The sample's own kernels. Each adds the steps for a node and returns true, or adds nothing and
// returns false to leave the node to ExecuTorch's kernel.

#pragma once

#include <optional>

#include "etbackend/plan.h"
#include "etbackend/threads.h"
#include "simd.h"

namespace sample {

using namespace etbackend;

using Kernel = bool(Plan& plan, const Node& node);

Kernel linear, matmul, addmm;                          // matmul.cpp
Kernel convolution;                                    // convolution.cpp
Kernel attention;                                      // attention.cpp
Kernel activation, silu, round_decimals, arithmetic;   // elementwise.cpp
Kernel softmax, layer_norm, mean;                      // rows.cpp
Kernel max_pool, average_pool, adaptive_average_pool;  // pooling.cpp
Kernel same, view, squeeze, unsqueeze, permute;        // movement.cpp
Kernel expand, slice, split;                           // movement.cpp
Kernel embedding, embedding_bag;                       // embedding.cpp
Kernel sort;                                           // sorting.cpp. It takes medians too.
Kernel quantize_per_tensor, quantize_per_channel;      // dtypes.cpp. They dequantize too.

// Adds a step that converts between a narrow dtype and `widened` of it, in either direction.
void convert(Plan& plan, Tensor* from, Tensor* to);
// Float32 for the 16-bit floats, Int64 for the smaller integers, and otherwise `dtype` itself.
DType widened(DType dtype);

// Whether each one that is not null has this dtype.
inline bool all_are(DType dtype, std::initializer_list<const Tensor*> tensors) {
  auto fits = [&](const Tensor* tensor) { return !tensor || tensor->dtype == dtype; };
  return std::all_of(tensors.begin(), tensors.end(), fits);
}

template <class T>
T* data_or_null(const Tensor* tensor) {
  return tensor ? tensor->data<T>() : nullptr;
}

inline int64_t divide_up(int64_t amount, int64_t unit) { return (amount + unit - 1) / unit; }

// What `node` does, if it is one of the float32 activations.
std::optional<Activation> activation_of(const Node& node);

// What follows a matrix product and can be done as its results are stored.
struct Epilogue {
  Tensor* out;
  Tensor* residual = nullptr;
  Activation activation = {};
};

// Absorbs an addition and then an activation, where they alone read `out`. The result and the
// residual get the layout `order`.
Epilogue fuse_epilogue(Plan& plan, Tensor* out, const Dims& order);
// Absorbs the batch norm that alone reads `out`, and returns it. Null if there is none.
const Node* fuse_batch_norm(Plan& plan, Tensor* out);

}  // namespace sample
