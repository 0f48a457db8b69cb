// Linear layers and lookups with weights of 4 or 8 bits. The weights stay in the file's own memory.

#include <cstring>

#include "indices.h"
#include "lines.h"
#include "matrix.h"

namespace sample {
namespace {

constexpr int64_t kPanelRows = PackedMatrix::kPanel;

// The arguments that describe the weight, from the second on, with their shapes checked.
struct PackedWeight {
  explicit PackedWeight(const Node& node)
      : words(node[1].tensor()),
        scales(node[2].tensor()),
        zero_points(node[3].optional_tensor()),
        rows(node[4].integer(1)),
        bits(node[5].integer(4, 8)),
        block(node[6].integer(1)),
        padded_block(divide_up(block, 8) * 8),
        blocks(scales->bound[1]),
        factor(node[7].real()) {
    const int64_t panels = divide_up(rows, kPanelRows);
    const Dims per_block = {panels, blocks, kPanelRows};
    auto is = [](const Tensor* tensor, DType dtype, const Dims& shape) {
      return tensor->is_constant && tensor->dtype == dtype && tensor->sizes == shape &&
             tensor->order == Dims::iota(3);
    };
    require(bits % 4 == 0 && blocks > 0 &&
                is(words, DType::Int32, {panels, padded_depth() / 8 * bits / 4, kPanelRows}) &&
                (is(scales, DType::Float32, per_block) || is(scales, DType::Int16, per_block)) &&
                (!zero_points || is(zero_points, DType::Int8, per_block)),
            "its packed weight does not have the shape that it states");
  }

  int64_t depth() const { return blocks * block; }
  int64_t padded_depth() const { return blocks * padded_block; }

  PackedMatrix matrix() const {
    return {words->data<uint32_t>(),
            scales->data(),
            data_or_null<int8_t>(zero_points),
            scales->dtype == DType::Int16,
            float(factor),
            int(bits),
            padded_depth(),
            padded_block};
  }

  void dequantize_row(int64_t row, float* out) const {
    const int64_t panel = row / kPanelRows, lane = row % kPanelRows;
    const uint32_t* own = words->data<uint32_t>() + panel * words->sizes[1] * kPanelRows + lane;
    for (int64_t number = 0; number < blocks; ++number) {
      const int64_t at = (panel * blocks + number) * kPanelRows + lane;
      const uint32_t scale_bits = scales->dtype == DType::Int16
                                      ? uint32_t(scales->data<uint16_t>()[at]) << 16
                                      : scales->data<uint32_t>()[at];
      float scale;
      std::memcpy(&scale, &scale_bits, sizeof scale);
      scale *= factor;
      const int zero = (1 << (bits - 1)) + (zero_points ? zero_points->data<int8_t>()[at] : 0);
      for (int64_t k = number * padded_block, end = k + block; k < end; ++k) {
        const uint32_t word = own[k * bits / 32 * kPanelRows];
        *out++ = (int(word >> PackedMatrix::shift(bits, k) & ((1 << bits) - 1)) - zero) * scale;
      }
    }
  }

  Tensor *words, *scales, *zero_points;
  int64_t rows, bits, block, padded_block, blocks;
  double factor;
};

Dims with_last(Dims sizes, int64_t last) {
  sizes[-1] = last;
  return sizes;
}

// Adds a step that makes another form of each row of `in`, unless an earlier layer has.
template <class Convert>
Tensor* converted_rows(Plan& plan, Tensor* in, const std::string& form, int64_t width,
                       Convert convert) {
  return plan.derived(in, form, [&] {
    Tensor* out = plan.temporary(DType::Float32, with_last(in->bound, width));
    plan.step({in}, {out}, [=, threads = Threads()] {
      require(in->sizes[-1] == in->bound[-1], "its input has another width");
      out->resize(with_last(in->sizes, width));
      each_row(threads, out->numel() / width, in->sizes[-1], [&](int64_t row) {
        convert(in->data<float>() + row * in->bound[-1], out->data<float>() + row * width);
      });
    });
    return out;
  });
}

Tensor* padded_rows(Plan& plan, Tensor* in, const PackedWeight& weight) {
  if (weight.block == weight.padded_block) return in;
  const std::string form = "blocks of " + std::to_string(weight.block);
  return converted_rows(plan, in, form, weight.padded_depth(), [=](const float* from, float* to) {
    std::fill_n(to, weight.padded_depth(), 0.0f);
    for (int64_t i = 0; i < weight.blocks; ++i) {
      std::copy_n(from + i * weight.block, weight.block, to + i * weight.padded_block);
    }
  });
}

Tensor* quantized_rows(Plan& plan, const Simd& simd, Tensor* in, const PackedMatrix& matrix,
                       DType dtype) {
  Precision precision;
  if (dtype == DType::BFloat16) precision.missing_bits = 16;
  if (dtype == DType::Float16) precision = {13, 0x1p-14f};
  const int64_t depth = matrix.depth, run = matrix.run();
  return converted_rows(
      plan, in, "int8 in runs of " + std::to_string(run), quantized_width(depth, run),
      [=, &simd](const float* from, float* to) {
        simd.quantize_row(from, to, depth, run, precision);
      });
}

// The sum of each row of the weight, which an operand's zero point is multiplied by.
Tensor* row_sums(Plan& plan, const Simd& simd, const PackedWeight& weight) {
  Tensor* ones = plan.temporary(DType::Float32, {weight.padded_depth()});
  Tensor* sums = plan.temporary(DType::Float32, {weight.rows});
  plan.step({weight.words, weight.scales, weight.zero_points}, {ones, sums}, [=, &simd] {
    std::fill_n(ones->data<float>(), ones->numel(), 1.0f);
    simd.multiply_packed(
        {1, 0, weight.rows, ones->data<float>(), 0, weight.matrix(), sums->data<float>(), 0});
  });
  return sums;
}

}  // namespace

bool packed_linear(Plan& plan, const Node& node) {
  const Simd& simd = choose_simd();
  const PackedWeight weight(node);
  Tensor *in = plan.row_major(node[0].tensor()), *bias = node[8].optional_tensor();
  require(all_are(DType::Float32, {in, bias, node.output()}), "it computes in floats");
  require(in->bound[-1] == weight.depth(), "its input has another width");
  Tensor *a = padded_rows(plan, in, weight), *sums = nullptr;
  if (node[9].flag()) {
    a = quantized_rows(plan, simd, a, weight.matrix(), DType(node[10].as_int));
    sums = row_sums(plan, simd, weight);
  }
  const Epilogue epilogue = fuse_epilogue(plan, node.output(), Dims::iota(in->rank()));
  Tensor *out = epilogue.out, *residual = epilogue.residual;
  const bool has_epilogue = out != node.output();

  const Plan::Tensors reads = {a, weight.words, weight.scales, weight.zero_points,
                               sums, bias, residual};
  plan.step(reads, {out}, [=, &simd, threads = Threads()] {
    constexpr int64_t kColumns = 4 * kPanelRows;  // In one task.
    const int64_t columns = weight.rows, a_stride = a->bound[-1];
    require(a->sizes[-1] == a_stride, "its input has another width");
    require(!bias || bias->sizes == Dims{columns}, "its bias has another length");
    out->resize(with_last(a->sizes, columns));
    require(!residual || residual->sizes == out->sizes, "its residual has another shape");
    const int64_t rows = out->numel() / columns, across = divide_up(columns, kColumns);
    const double cost = double(rows) * columns * weight.depth();
    threads.each(divide_up(rows, kBlockRows) * across, cost, [&](int64_t, int64_t task) {
      const int64_t row = task / across * kBlockRows, height = std::min(kBlockRows, rows - row);
      const int64_t first = task % across * kColumns, end = std::min(first + kColumns, columns);
      float* c = out->data<float>() + row * columns;
      simd.multiply_packed({height, first, end, a->data<float>() + row * a_stride, a_stride,
                            weight.matrix(), c, columns, data_or_null<float>(sums),
                            data_or_null<float>(bias)});
      for (int64_t i = 0; has_epilogue && i < height; ++i) {
        epilogue.apply(simd, c + i * columns + first, end - first);
      }
    });
  });
  return true;
}

bool packed_embedding(Plan& plan, const Node& node) {
  const PackedWeight table(node);
  Tensor *indices = index_tensor(plan, node[0]), *out = node.output();
  require(out->dtype == DType::Float32, "its result must be floats");
  plan.step({indices, table.words, table.scales, table.zero_points}, {out}, [=] {
    out->resize(indices->sizes + Dims{table.depth()});
    for (int64_t i = 0, count = indices->numel(); i < count; ++i) {
      const int64_t row = index_at(*indices, i);
      require_row(row, table.rows, *table.words);
      table.dequantize_row(row, out->data<float>() + i * table.depth());
    }
  });
  return true;
}

}  // namespace sample
