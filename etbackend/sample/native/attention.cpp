// scaled_dot_product_attention: for each head, two matrix products around a softmax.

#include <cmath>

#include "lines.h"
#include "matrix.h"

namespace sample {
namespace {

constexpr int64_t kQueryBlock = 48;  // The scores of this many queries exist at one time.

// `step` is 1, or 0 if one element of the mask covers the row.
template <class T>
void apply_mask(const Tensor& mask, int64_t at, int64_t step, T* scores, int64_t count) {
  if (mask.dtype == DType::Bool) {
    const uint8_t* keep = mask.data<uint8_t>() + at;
    for (int64_t i = 0; i < count; ++i) scores[i] += keep[i * step] ? T(0) : T(-kInfinity);
  } else if (mask.dtype == DType::Float32) {
    const float* addend = mask.data<float>() + at;
    for (int64_t i = 0; i < count; ++i) scores[i] += addend[i * step];
  } else {
    for (int64_t i = 0; i < count; ++i) scores[i] += mask.data<double>()[at + i * step];
  }
}

// The keys up to the last that any query sees. Most of a static cache is still empty, and masked.
int64_t keys_in_use(const Tensor& mask, int64_t at, const Dims& strides, int64_t queries,
                    int64_t keys) {
  if (mask.dtype != DType::Bool || strides[-1] != 1) return keys;
  int64_t used = 0;
  for (int64_t row = queries - 1; row >= 0 && used < keys; --row) {
    const uint8_t* keep = mask.data<uint8_t>() + at + row * strides[-2];
    uint8_t sees_more = 0;
    for (int64_t i = used; i < keys; ++i) sees_more |= keep[i];
    if (sees_more) used = keys;
    while (sees_more && !keep[used - 1]) --used;
  }
  return used;
}

Dims leading(const Dims& sizes) { return sizes.slice(0, sizes.size() - 2); }

// Which of an operand's matrices each head reads. With grouped queries, neighbours share one.
struct Heads {
  Heads(const Tensor& operand, const Tensor& query) : own(leading(operand.sizes)) {
    const int64_t wanted = query.rank() > 2 ? query.sizes[-3] : 0;
    if (wanted && own.size() && own[-1] && wanted % own[-1] == 0) group = wanted / own[-1];
  }
  Dims repeated() const {
    Dims result = own;
    if (group > 1) result[-1] *= group;
    return result;
  }
  void broadcast_to(const Dims& all) {
    batch = all;
    if (group > 1) batch[-1] /= group;
    strides = batch_strides(own, batch);
  }
  int64_t operator[](int64_t head) const { return batch_offset(head / group, batch, strides); }

  Dims own, batch, strides;
  int64_t group = 1;
};

template <class T>
void add_attention(Plan& plan, const Node& node) {
  const Simd& simd = choose_simd();
  const Threads threads;
  Tensor *q = plan.row_major(node[0].tensor()), *k = plan.row_major(node[1].tensor());
  Tensor *v = plan.row_major(node[2].tensor()), *mask = plan.row_major(node[3].optional_tensor());
  Tensor* out = node.output();
  const int64_t most_keys = k->bound[-2];
  Tensor* packed_k =
      plan.temporary(q->dtype, packed_shape(simd, threads.count(), k->bound[-1], most_keys));
  Tensor* packed_v =
      plan.temporary(q->dtype, packed_shape(simd, threads.count(), most_keys, v->bound[-1]));
  Tensor* all_scores = plan.temporary(q->dtype, {threads.count(), kQueryBlock, most_keys});

  plan.step({q, k, v, mask}, {out, packed_k, packed_v, all_scores}, [=, &simd, &node] {
    const int64_t queries = q->sizes[-2], keys = k->sizes[-2];
    const int64_t depth = q->sizes[-1], width = v->sizes[-1];
    require(k->sizes[-1] == depth && v->sizes[-2] == keys, "the query ", q->sizes, ", key ",
            k->sizes, " and value ", v->sizes, " do not match");
    require(node[4].real() == 0, "it has dropout");
    const bool causal = node[5].flag();
    const T scale = node[6].is_none() ? 1 / std::sqrt(double(depth)) : node[6].real();
    Heads q_heads(*q, *q), k_heads(*k, *q), v_heads(*v, *q);
    const Dims batch = broadcast(q_heads.own, broadcast(k_heads.repeated(), v_heads.repeated()));
    for (Heads* heads : {&q_heads, &k_heads, &v_heads}) heads->broadcast_to(batch);
    out->resize(batch + Dims{queries, width});
    const Dims mask_strides =
        mask ? broadcast_strides(mask->sizes, mask->strides(), batch + Dims{queries, keys})
             : Dims();
    auto share = [&](Tensor* scratch, int64_t worker) {
      return scratch->data<T>() + scratch->numel() / threads.count() * worker;
    };

    const double cost = double(out->numel()) * keys * 2;
    threads.each(out->numel() ? batch.product() : 0, cost, [&](int64_t worker, int64_t head) {
      const T* query = q->data<T>() + q_heads[head] * queries * depth;
      const T* key = k->data<T>() + k_heads[head] * keys * depth;
      const T* value = v->data<T>() + v_heads[head] * keys * width;
      T *keys_t = share(packed_k, worker), *values = share(packed_v, worker);
      T *scores = share(all_scores, worker), *result = out->data<T>() + head * queries * width;
      const int64_t mask_at = mask ? batch_offset(head, batch, mask_strides) : 0;
      const int64_t used = mask ? keys_in_use(*mask, mask_at, mask_strides, queries, keys) : keys;
      auto to_weights = [&](int64_t row, T* line) {
        int64_t count = causal ? std::min(used, row + 1) : used;
        if (mask) {
          apply_mask(*mask, mask_at + row * mask_strides[-2], mask_strides[-1], line, count);
        }
        if (!softmax_row(simd, line, line, count)) count = 0;  // A query that sees nothing.
        std::fill(line + count, line + used, T(0));
      };

      if constexpr (std::is_same_v<T, float>) {
        if (queries == 1) {  // Packing would take longer than the products.
          simd.dot_rows(key, query, scores, used, depth);
          simd.combine(Arithmetic::kMultiply, scores, 1, &scale, 0, scores, used);
          to_weights(0, scores);
          return simd.mix_rows(scores, value, result, used, width);
        }
      }
      pack(keys_t, depth, used, simd.panel_width,
           [=](int64_t i, int64_t column) { return key[column * depth + i] * scale; });
      pack(values, used, width, simd.panel_width,
           [=](int64_t i, int64_t column) { return value[i * width + column]; });
      for (int64_t first = 0; first < queries; first += kQueryBlock) {
        const int64_t rows = std::min(kQueryBlock, queries - first);
        const int64_t seen = causal ? std::min(used, first + rows) : used;
        multiply(simd,
                 Product<T>{rows, seen, depth, query + first * depth, depth, keys_t, scores, keys});
        for (int64_t row = 0; row < rows; ++row) to_weights(first + row, scores + row * keys);
        multiply(simd, Product<T>{rows, width, used, scores, keys, values, result + first * width,
                                  width});
      }
    });
  });
}

}  // namespace

bool attention(Plan& plan, const Node& node) {
  const DType dtype = node.output()->dtype;
  if (dtype != DType::Float32 && dtype != DType::Float64) return false;
  if (!all_are(dtype, {node[0].tensor(), node[1].tensor(), node[2].tensor()})) return false;
  const Tensor* mask = node[3].optional_tensor();
  if (!all_are(DType::Bool, {mask}) && !all_are(DType::Float32, {mask}) && mask->dtype != dtype) {
    return false;
  }
  (dtype == DType::Float32 ? add_attention<float> : add_attention<double>)(plan, node);
  return true;
}

// transformers repeats each head of the keys and the values for its group of queries, by an expand,
// a clone and a view. Where only attention reads the result, it is given the heads as they are.
bool repeat_heads(Plan& plan, const Node& node) {
  auto next = [&](const Node* from, std::string_view op) {
    const Node* reader = from ? plan.sole_reader(from->output()) : nullptr;
    return reader && reader->op == op ? reader : nullptr;
  };
  const Node* clone = next(&node, "dim_order_ops._clone_dim_order.default");
  const Node* view = next(clone, "aten.view_copy.default");
  const Node* reader = next(view, "aten.scaled_dot_product_attention.default");
  Tensor* in = node[0].tensor();
  if (!reader || in->rank() != 5 || node.output()->rank() != 5) return false;
  Tensor *out = view->output(), *query = (*reader)[0].tensor();
  const Dims own = in->bound;
  const int64_t group = node.output()->bound[2];
  const bool repeats = node.output()->bound == Dims{own[0], own[1], group, own[3], own[4]} &&
                       out->bound == Dims{own[0], own[1] * group, own[3], own[4]} && own[2] == 1;
  const bool is_operand = (*reader)[1].tensor() == out || (*reader)[2].tensor() == out;
  const bool has_fixed_heads = !((out->dynamic | query->dynamic) & 2);
  // A dimension is dynamic in the result only if it is in the source, and so is not broadcast.
  const bool keeps_sizes = out->dynamic == ((in->dynamic & 1) | (in->dynamic >> 3 << 2));
  if (!repeats || !is_operand || !has_fixed_heads || !keeps_sizes || query->rank() != 4 ||
      query->bound[1] != out->bound[1]) {
    return false;
  }
  plan.absorb(*clone);
  plan.absorb(*view);
  in = plan.row_major(in);
  out->set_bound({own[0], own[1], own[3], own[4]});
  plan.alias(in, out, [=] { return in->sizes.slice(0, 2) + in->sizes.slice(3, 5); });
  return true;
}

}  // namespace sample
