// linear, matmul, mm, bmm and addmm.

#include "matrix.h"

namespace sample {
namespace {

// The right operand: `batch` matrices of `depth` by `columns`. A vector is one column.
struct Operand {
  Operand(const Dims& sizes, bool transposed)
      : batch(sizes.slice(0, std::max(sizes.size() - 2, 0))),
        depth(sizes[transposed || sizes.size() == 1 ? -1 : -2]),
        columns(sizes.size() == 1 ? 1 : sizes[transposed ? -2 : -1]) {}

  Dims packed(const Simd& simd) const {
    return packed_shape(simd, batch.product(), depth, columns);
  }

  Dims batch;
  int64_t depth, columns;
};

template <class T>
Tensor* add_packing(Plan& plan, const Simd& simd, Tensor* b, bool transposed) {
  Tensor* packed = plan.temporary(b->dtype, Operand(b->bound, transposed).packed(simd));
  plan.step({b}, {packed}, [=, &simd] {
    const Operand shape(b->sizes, transposed);
    packed->resize(shape.packed(simd));
    const int64_t depth = shape.depth, columns = shape.columns, stride = packed->strides()[0];
    const int64_t down = transposed ? 1 : columns, across = transposed ? depth : 1;
    for (int64_t matrix = 0; matrix < packed->sizes[0]; ++matrix) {
      const T* source = b->data<T>() + matrix * depth * columns;
      pack(packed->data<T>() + (depth && columns ? matrix * stride : 0), depth, columns,
           simd.panel_width,
           [=](int64_t k, int64_t column) { return source[k * down + column * across]; });
    }
  });
  return packed;
}

template <class T>
void add_product(Plan& plan, Tensor* a, Tensor* b, bool transposed, Tensor* bias, Tensor* result) {
  const Simd& simd = choose_simd();
  const Threads threads;
  Tensor* packed = plan.derived(b, transposed ? "packed transpose" : "packed",
                                [&] { return add_packing<T>(plan, simd, b, transposed); });
  // A bias of any other shape is broadcast into the result, and added like a residual.
  const bool bias_is_row = !bias || bias->bound == Dims{Operand(b->bound, transposed).columns};
  const Epilogue epilogue =
      bias_is_row ? fuse_epilogue(plan, result, Dims::iota(result->rank())) : Epilogue{result};
  Tensor *out = epilogue.out, *residual = epilogue.residual;

  plan.step({a, packed, bias, residual}, {out}, [=, &simd] {
    const Operand right(b->sizes, transposed);
    require(a->sizes[-1] == right.depth, a->sizes, " cannot be multiplied by ", b->sizes);
    // With one right operand, all the left ones make one tall matrix.
    const int left_batch_rank = b->rank() > 2 ? std::max(a->rank() - 2, 0) : 0;
    const Dims left_batch = a->sizes.slice(0, left_batch_rank);
    const Dims row_shape = a->sizes.slice(left_batch_rank, a->rank() - 1);
    const Dims batch = broadcast(left_batch, right.batch);
    const int64_t rows = row_shape.product(), columns = right.columns, depth = right.depth;
    out->resize(batch + row_shape + (b->rank() > 1 ? Dims{columns} : Dims{}));
    require(!residual || residual->sizes == out->sizes, "its residual has another shape");
    const T* row_bias = bias_is_row ? data_or_null<T>(bias) : nullptr;
    const T* addend = bias_is_row ? data_or_null<T>(residual) : out->data<T>();
    require(!row_bias || bias->numel() == columns, "its bias has another length");
    if (!bias_is_row) fill_with(*out, *bias);

    const Dims a_strides = batch_strides(left_batch, batch);
    const Dims b_strides = batch_strides(right.batch, batch);
    const int64_t packed_size = packed->sizes.slice(1, 4).product();
    each_block(simd, threads, batch.product(), rows, columns, depth, [&](int64_t, Block block) {
      const int64_t first_row = batch_offset(block.matrix, batch, a_strides) * rows + block.row;
      const int64_t at = block.matrix * rows * columns;
      multiply(simd,
               block.of(Product<T>{
                   rows, columns, depth, a->data<T>() + first_row * depth, depth,
                   packed->data<T>() + batch_offset(block.matrix, batch, b_strides) * packed_size,
                   out->data<T>() + at, columns, row_bias, addend ? addend + at : nullptr,
                   epilogue.activation}));
    });
  });
}

bool product(Plan& plan, Tensor* a, Tensor* b, bool transposed, Tensor* bias, Tensor* out) {
  auto* add = out->dtype == DType::Float32   ? add_product<float>
              : out->dtype == DType::Float64 ? add_product<double>
              : out->dtype == DType::Int64   ? add_product<uint64_t>  // Unsigned, so it may wrap.
                                             : nullptr;
  if (!add || !all_are(out->dtype, {a, b, bias})) return false;
  add(plan, plan.row_major(a), plan.row_major(b), transposed, bias, out);
  return true;
}

}  // namespace

bool linear(Plan& plan, const Node& node) {
  return product(plan, node[0].tensor(), node[1].tensor(), true, node[2].optional_tensor(),
                 node.output());
}

bool matmul(Plan& plan, const Node& node) {
  return product(plan, node[0].tensor(), node[1].tensor(), false, nullptr, node.output());
}

bool addmm(Plan& plan, const Node& node) {
  Tensor *bias = node[0].tensor(), *a = node[1].tensor(), *b = node[2].tensor(),
         *out = node.output();
  if (node[3].real() == 1 && node[4].real() == 1) return product(plan, a, b, false, bias, out);
  return with_type<float, double, int64_t>({bias, a, b, out}, [&](auto zero) {
    using T = decltype(zero);
    Tensor *beta = as_dtype(plan, node[3], out->dtype),
           *alpha = as_dtype(plan, node[4], out->dtype);
    Tensor* unscaled = plan.temporary_like(out, out->dtype);
    product(plan, a, b, false, nullptr, unscaled);
    plan.step({unscaled, bias, beta, alpha}, {out}, [=] {
      out->resize(unscaled->sizes);
      fill_with(*out, *bias);
      // A factor of zero leaves its term out, even if that is NaN.
      auto term = [](T factor, T x) { return factor == 0 ? 0 : times(factor, x); };
      T* results = out->data<T>();
      for (int64_t i = 0, end = out->numel(); i < end; ++i) {
        results[i] = plus(term(*beta->data<T>(), results[i]),
                          term(*alpha->data<T>(), unscaled->data<T>()[i]));
      }
    });
  });
}

}  // namespace sample
