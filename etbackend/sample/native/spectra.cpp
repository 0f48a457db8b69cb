// Complex tensors: operators that act on each part alone, and the full spectrum of a real signal.

#include "etbackend/fallback.h"
#include "kernels.h"

namespace sample {
namespace {

DType part_dtype(DType dtype) {
  return dtype == DType::Complex64 ? DType::Float32 : DType::Float64;
}

// Where the real (0) or the imaginary (1) parts start, and their strides.
std::pair<char*, Dims> parts_in(const Tensor& whole, int which) {
  Dims strides = whole.strides();
  for (int dim = 0; dim < strides.size(); ++dim) strides[dim] *= 2;
  return {whole.data<char>() + (whole.numel() ? which * item_size(whole.dtype) / 2 : 0), strides};
}

Tensor* part_of(Plan& plan, Tensor* whole, int which) {
  Tensor* part = plan.temporary_like(whole, part_dtype(whole->dtype));
  plan.step({whole}, {part}, [=] {
    part->resize(whole->sizes);
    const auto [start, strides] = parts_in(*whole, which);
    copy_strided(*part, part->data(), part->strides(), start, strides);
  });
  return part;
}

// Copies `half` into `out`, and fills the rest: each frequency is the conjugate of its negative.
void mirror(const Tensor& half, const Dims& dims, Tensor& out) {
  const Dims strides = half.strides();
  const int halved = out.sizes.position(dims[-1]);
  Dims kept = out.sizes;
  kept[halved] = kept[halved] / 2 + 1;
  require(half.sizes == kept, "its spectrum must have the shape ", kept);
  for (int64_t i = 0, end = out.numel(); i < end; ++i) {
    Dims at = out.sizes;
    for (int64_t dim = out.rank() - 1, rest = i; dim >= 0; rest /= out.sizes[dim--]) {
      at[dim] = rest % out.sizes[dim];
    }
    const bool is_mirrored = at[halved] >= kept[halved];
    if (is_mirrored) {
      for (int64_t dim : dims) at[dim] = (out.sizes[dim] - at[dim]) % out.sizes[dim];
    }
    require(at[halved] < kept[halved], "it names a dimension twice");
    int64_t from = 0;
    for (int dim = 0; dim < out.rank(); ++dim) from += at[dim] * strides[dim];
    Complex value;
    convert_elements(half.dtype, address(half, from), 1, DType::Complex128, &value, 1);
    store_element(out, i, is_mirrored ? std::conj(value) : value);
  }
}

}  // namespace

void lower_by_parts(Plan& plan, const Node& node, Plan::Lower lower) {
  const Node* parts[2];
  for (int which : {0, 1}) {
    Node& part = plan.variant(node);
    for (Argument& argument : part.arguments) {
      if (!argument.is_tensor() || !is_complex(argument.value->dtype)) continue;
      argument.value = part_of(plan, argument.value, which);
    }
    for (Tensor*& output : part.outputs) {
      require(is_complex(output->dtype), "its results must be complex");
      output = plan.temporary_like(output, part_dtype(output->dtype));
      output->readers = 1;
    }
    lower(plan, part);
    parts[which] = &part;
  }
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    Tensor *real = parts[0]->outputs[i], *imaginary = parts[1]->outputs[i], *out = node.outputs[i];
    require(real->storage && imaginary->storage, "its results are not what it computes");
    plan.step({real, imaginary}, {out}, [=] {
      out->resize(real->sizes);
      for (const Tensor* part : {real, imaginary}) {
        const auto [start, strides] = parts_in(*out, part == imaginary);
        copy_strided(*real, start, strides, part->data(), part->strides());
      }
    });
  }
}

// ExecuTorch's kernel computes only the frequencies that are not negative.
bool two_sided_spectrum(Plan& plan, const Node& node) {
  if (node[3].flag()) return false;
  Tensor *in = node[0].tensor(), *out = node.output();
  const Dims dims = node[1].integers();
  Dims bound = out->bound;
  bound[dims[-1]] = bound[dims[-1]] / 2 + 1;
  Tensor* half = plan.temporary(out->dtype, bound);
  Node& one_sided = plan.variant(node);
  one_sided.arguments[3].as_int = true;
  one_sided.outputs = {half};
  fall_back(plan, one_sided);
  plan.step({in, half}, {out}, [=] {
    out->resize(in->sizes);
    mirror(*half, dims, *out);
  });
  return true;
}

}  // namespace sample
