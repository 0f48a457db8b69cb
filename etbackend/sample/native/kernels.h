// The sample's own kernels. Each adds the steps for a node and returns true, or adds nothing and
// returns false to leave the node to ExecuTorch's kernel.

#pragma once

#include <optional>

#include "dtypes.h"
#include "etbackend/plan.h"
#include "etbackend/threads.h"
#include "simd.h"

namespace sample {

using namespace etbackend;

using Kernel = bool(Plan& plan, const Node& node);

Kernel linear, matmul, addmm;                         // matmul.cpp
Kernel packed_linear, packed_embedding;               // packed.cpp
Kernel convolution;                                   // convolution.cpp
Kernel plain_convolution, convolution_gradient;       // plain_convolution.cpp
Kernel attention, repeat_heads;                       // attention.cpp
Kernel update_cache;                                  // cache.cpp
Kernel activation, round_decimals, arithmetic;        // elementwise.cpp
Kernel pointwise;                                     // pointwise.cpp
Kernel sum, prod, variance, any, extreme, cumsum;     // reductions.cpp. A mean is a sum.
Kernel softmax, layer_norm;                           // rows.cpp
Kernel normalization, normalization_gradient;         // normalization.cpp
Kernel batch_norm;                                    // normalization.cpp
Kernel max_pool, max_pool_gradient, average_pool;     // pooling.cpp
Kernel same, copy_into, view_as_real;                 // movement.cpp
Kernel view, squeeze, unsqueeze, permute;             // movement.cpp
Kernel expand, slice, split, select_one, flip, pad;   // movement.cpp
Kernel unfold;                                        // movement.cpp
Kernel resize_bilinear;                               // resizing.cpp
Kernel two_sided_spectrum;                            // spectra.cpp
Kernel cdist, pdist;                                  // distances.cpp
Kernel arange, full, randperm, dropout;               // factories.cpp
Kernel gather, scatter, scatter_reduce, col2im;       // scattering.cpp
Kernel embedding, embedding_bag, embedding_gradient;  // embedding.cpp
Kernel sort;                                          // sorting.cpp. It takes medians too.
Kernel quantize_per_tensor, quantize_per_channel;     // quantization.cpp. They dequantize too.
Kernel choose_qparams;                                // quantization.cpp

// Lowers a complex node as two real ones, for the real parts and for the imaginary parts.
void lower_by_parts(Plan& plan, const Node& node, Plan::Lower lower);

// Whether each one that is not null has this dtype.
inline bool all_are(DType dtype, std::initializer_list<const Tensor*> tensors) {
  auto fits = [&](const Tensor* tensor) { return !tensor || tensor->dtype == dtype; };
  return std::all_of(tensors.begin(), tensors.end(), fits);
}

// Calls `visit` with a zero of the one of `Types` that all the tensors have, if there is one.
template <class... Types, class Visit>
bool with_type(std::initializer_list<const Tensor*> tensors, Visit visit) {
  return ((all_are(kDTypeOf<Types>, tensors) && (visit(Types()), true)) || ...);
}

template <class T>
T* data_or_null(const Tensor* tensor) {
  return tensor ? tensor->data<T>() : nullptr;
}

inline int64_t divide_up(int64_t amount, int64_t unit) { return (amount + unit - 1) / unit; }

constexpr int64_t kChunk = 16384;  // Elements in one thread's task.

// Calls `run(first, count)` on pieces of a long row.
template <class Run>
void each_chunk(const Threads& threads, int64_t count, const Run& run) {
  threads.each(divide_up(count, kChunk), 4.0 * count, [&](int64_t, int64_t chunk) {
    run(chunk * kChunk, std::min(kChunk, count - chunk * kChunk));
  });
}

inline void keep_layout(const Tensor* in, Tensor* out) {
  require(in->rank() == out->rank(), "its result must have rank ", in->rank());
  out->order = in->order;
}

// Resizes `tensor`, fills it with zeros, and returns its elements. Null stays null.
template <class T>
T* cleared(Tensor* tensor, const Dims& shape) {
  if (!tensor) return nullptr;
  tensor->resize(shape);
  std::fill_n(tensor->data<T>(), tensor->numel(), T(0));
  return tensor->data<T>();
}

// Repeats `source` to fill `out`, which has its shape already.
inline void fill_with(Tensor& out, const Tensor& source) {
  require(out.dtype == source.dtype, "its result must be ", source.dtype);
  copy_strided(out, out.data(), out.strides(), source.data(),
               broadcast_strides(source.sizes, source.strides(), out.sizes));
}

// A gradient's three results, with null for each that its last argument, the mask, leaves out.
inline std::array<Tensor*, 3> wanted_gradients(const Node& node) {
  const std::vector<Argument>& mask = node[node.arguments.size() - 1].list();
  require(mask.size() == 3, "its mask must have three flags");
  std::array<Tensor*, 3> results = {};
  for (size_t i = 0; i < 3; ++i) {
    if (mask[i].flag()) results[i] = node.output(i);
  }
  return results;
}

// What `node` does, if it is one of the float32 activations.
std::optional<Activation> activation_of(const Node& node);

// What follows a matrix product and can be done as its results are stored.
struct Epilogue {
  Tensor* out;
  Tensor* residual = nullptr;
  Activation activation = {};

  // Finishes some of the elements of `out`, for a kernel that cannot as it stores them.
  void apply(const Simd& simd, float* results, int64_t count) const {
    if (residual) {
      const float* addends = residual->data<float>() + (results - out->data<float>());
      simd.combine(Arithmetic::kAdd, results, 1, addends, 1, results, count);
    }
    simd.activate(activation, results, results, count);
  }
};

// Absorbs an addition and then an activation, where they alone read `out`. The result and the
// residual get the layout `order`.
Epilogue fuse_epilogue(Plan& plan, Tensor* out, const Dims& order);
// Absorbs the batch norm that alone reads `out`, and returns it. Null if there is none.
const Node* fuse_batch_norm(Plan& plan, Tensor* out);

}  // namespace sample
