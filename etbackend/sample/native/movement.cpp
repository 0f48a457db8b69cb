// Operators that move elements of any dtype. A new shape costs nothing; the rest are strided
// copies.

#include "kernels.h"

namespace sample {
namespace {

// Copies the elements of `in` that start at `offset` and lie `strides` apart.
void extract(const Tensor& in, int64_t offset, const Dims& sizes, const Dims& strides,
             Tensor& out) {
  require(out.dtype == in.dtype, "its result must be ", in.dtype);
  out.resize(sizes);
  if (!out.numel()) return;
  copy_strided(out, out.data(), out.strides(), in.data<char>() + offset * item_size(in.dtype),
               strides);
}

void extract_range(const Tensor& in, int dim, int64_t first, int64_t count, int64_t step,
                   Tensor& out) {
  Dims sizes = in.sizes, strides = in.strides();
  const int64_t offset = first * strides[dim];
  sizes[dim] = count;
  strides[dim] *= step;
  extract(in, offset, sizes, strides, out);
}

}  // namespace

bool same(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *out = node.output();
  if (in->dtype != out->dtype) {
    if (!is_convertible(in->dtype) || !is_convertible(out->dtype)) return false;
    convert(plan, in, out);
    return true;
  }
  keep_layout(in, out);
  plan.alias(in, out, [=] { return in->sizes; });
  return true;
}

bool copy_into(Plan& plan, const Node& node) {
  Tensor *target = node[0].tensor(), *out = node.output();
  if (!is_convertible(out->dtype) || !is_convertible(node[1].tensor()->dtype)) return false;
  Tensor* source = as_dtype(plan, node[1], out->dtype);
  plan.step({target, source}, {out}, [=] {
    out->resize(target->sizes);
    fill_with(*out, *source);
  });
  return true;
}

bool view_as_real(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *out = node.output();
  require(2 * item_size(out->dtype) == item_size(in->dtype) && out->rank() == in->rank() + 1,
          "its result must have two parts for each element");
  out->order = in->order + Dims{in->rank()};
  out->storage = in->storage;
  plan.step({in}, {out}, [=] { out->resize(in->sizes + Dims{2}); });
  return true;
}

bool view(Plan& plan, const Node& node) {
  Tensor* in = plan.row_major(node[0].tensor());
  plan.alias(in, node.output(), [=, &node] {
    Dims shape = node[1].integers(-1);
    const int64_t free = std::find(shape.begin(), shape.end(), -1) - shape.begin();
    if (free < shape.size()) {
      shape[free] = 1;
      shape[free] = in->numel() / std::max<int64_t>(shape.product(), 1);
    }
    return shape;
  });
  return true;
}

bool squeeze(Plan& plan, const Node& node) {
  Tensor* in = plan.row_major(node[0].tensor());
  uint32_t dropped = 0;
  for (int64_t dim : in->rank() ? node[1].integers() : Dims()) {
    dropped |= uint32_t(in->bound[dim] == 1) << in->bound.position(dim);
  }
  plan.alias(in, node.output(), [=] {
    Dims shape;
    for (int dim = 0; dim < in->rank(); ++dim) {
      if (!(dropped >> dim & 1)) shape.push_back(in->sizes[dim]);
    }
    return shape;
  });
  return true;
}

bool unsqueeze(Plan& plan, const Node& node) {
  Tensor* in = plan.row_major(node[0].tensor());
  const int dim = node.output()->bound.position(node[1].integer());
  plan.alias(in, node.output(),
             [=] { return in->sizes.slice(0, dim) + Dims{1} + in->sizes.slice(dim, in->rank()); });
  return true;
}

// A permutation only renames the dimensions. A reader that wants another layout makes the copy.
bool permute(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *out = node.output();
  Dims dims = node[1].integers();
  for (int dim = 0; dim < dims.size(); ++dim) dims[dim] = in->bound.position(dims[dim]);
  require(out->rank() == in->rank() &&
              std::is_permutation(dims.begin(), dims.end(), in->order.begin(), in->order.end()),
          dims, " is not an order of its dimensions");
  for (int place = 0; place < in->rank(); ++place) {
    out->order[place] = std::find(dims.begin(), dims.end(), in->order[place]) - dims.begin();
  }
  plan.alias(in, out, [=] {
    Dims shape;
    for (int64_t dim : dims) shape.push_back(in->sizes[dim]);
    return shape;
  });
  return true;
}

bool expand(Plan& plan, const Node& node) {
  if (repeat_heads(plan, node)) return true;
  Tensor *in = node[0].tensor(), *out = node.output();
  plan.step({in}, {out}, [=, &node] {
    Dims shape = node[1].integers(-1);
    for (int dim = -in->rank(); dim < 0; ++dim) {
      if (shape[dim] == -1) shape[dim] = in->sizes[dim];
    }
    extract(*in, 0, shape, broadcast_strides(in->sizes, in->strides(), shape), *out);
  });
  return true;
}

bool slice(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *out = node.output();
  plan.step({in}, {out}, [=, &node] {
    const int dim = in->sizes.position(node[1].integer());
    const int64_t size = in->sizes[dim];
    auto position = [&](const Argument& given, int64_t otherwise) {
      const int64_t at = given.is_none() ? otherwise : given.integer(INT64_MIN, INT64_MAX);
      return std::clamp<int64_t>(at < 0 ? at + size : at, 0, size);
    };
    const int64_t first = position(node[2], 0), end = std::max(first, position(node[3], size));
    const int64_t step = std::min(node[4].integer(1, INT64_MAX), size + 1);
    extract_range(*in, dim, first, divide_up(end - first, step), step, *out);
  });
  return true;
}

bool select_one(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *out = node.output();
  plan.step({in}, {out}, [=, &node] {
    const int dim = in->sizes.position(node[1].integer());
    const int64_t size = in->sizes[dim], index = node[2].integer(-size, size - 1);
    auto without = [=](const Dims& dims) {
      return dims.slice(0, dim) + dims.slice(dim + 1, dims.size());
    };
    const Dims strides = in->strides();
    extract(*in, (index < 0 ? index + size : index) * strides[dim], without(in->sizes),
            without(strides), *out);
  });
  return true;
}

bool split(Plan& plan, const Node& node) {
  Tensor* in = node[0].tensor();
  require(node[1].list().size() == node.outputs.size(), "it needs one size for each result");
  plan.step({in}, node.outputs, [=, &node] {
    const int dim = in->sizes.position(node[2].integer());
    int64_t first = 0;
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const int64_t count = node[1].list()[i].integer(0, in->sizes[dim] - first);
      extract_range(*in, dim, first, count, 1, *node.outputs[i]);
      first += count;
    }
  });
  return true;
}

bool unfold(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *out = node.output();
  plan.step({in}, {out}, [=, &node] {
    if (!in->rank()) return extract(*in, 0, {node[2].integer(0, 1)}, {1}, *out);
    Dims sizes = in->sizes, strides = in->strides();
    const int dim = sizes.position(node[1].integer());
    const int64_t window = node[2].integer(0, sizes[dim]), stride = strides[dim];
    const int64_t step = std::min(node[3].integer(1, INT64_MAX), sizes[dim] + 1);
    sizes[dim] = (sizes[dim] - window) / step + 1;
    strides[dim] *= step;
    extract(*in, 0, sizes + Dims{window}, strides + Dims{stride}, *out);
  });
  return true;
}

bool flip(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *out = node.output();
  keep_layout(in, out);
  plan.step({in}, {out}, [=, &node] {
    Dims strides = in->strides();
    int64_t last = 0;
    for (int64_t dim : in->rank() ? node[1].integers() : Dims()) {
      last += (in->sizes[dim] - 1) * strides[dim];
      strides[dim] = -strides[dim];
    }
    extract(*in, last, in->sizes, strides, *out);
  });
  return true;
}

// The amounts come in pairs, from the last dimension back. A negative one cuts elements off.
bool pad(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *out = node.output();
  if (!is_convertible(in->dtype)) return false;
  Tensor* filler = as_dtype(plan, node[2], out->dtype);
  const std::vector<Argument>& amounts = node[1].list();
  require(out->dtype == in->dtype && !filler->rank() && amounts.size() % 2 == 0,
          "its arguments do not fit its result");
  keep_layout(in, out);
  plan.step({in, filler}, {out}, [=, &amounts] {
    Dims shape = in->sizes;
    for (size_t i = 0; i < amounts.size(); ++i) shape[-1 - i / 2] += amounts[i].integer();
    out->resize(shape);
    const Dims in_strides = in->strides(), out_strides = out->strides();
    fill_with(*out, *filler);
    Tensor kept = *in;  // The part of the input that is not cut off.
    int64_t from = 0, to = 0;
    for (size_t i = 0; i < amounts.size(); i += 2) {
      const int64_t dim = -1 - i / 2, before = amounts[i].integer();
      kept.sizes[dim] +=
          std::min<int64_t>(before, 0) + std::min<int64_t>(amounts[i + 1].integer(), 0);
      if (kept.sizes[dim] <= 0) return;
      from += std::max<int64_t>(-before, 0) * in_strides[dim];
      to += std::max<int64_t>(before, 0) * out_strides[dim];
    }
    if (kept.numel())
      copy_strided(kept, address(*out, to), out_strides, address(*in, from), in_strides);
  });
  return true;
}

}  // namespace sample
