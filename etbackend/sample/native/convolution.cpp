// Convolution in one to three dimensions, as a matrix product with one row for each output pixel.
//
// Images are channels-last, so a row is a few contiguous pieces of the input, and the results are
// channels-last again for the next layer.

#include <cmath>

#include "filter.h"
#include "matrix.h"
#include "winograd.h"

namespace sample {
namespace {

struct Prepared {
  Tensor *packed, *scales, *bias;
};

// Packs the weight. A batch norm that follows becomes part of it and of the bias.
Prepared prepare(Plan& plan, const Simd& simd, const Filter& filter, Tensor* weight, Tensor* bias,
                 const Node* norm, bool in_tiles) {
  Dims shape = packed_shape(simd, filter.groups, filter.depth(), filter.outputs);
  if (filter.is_depthwise()) shape = {filter.taps, filter.groups};
  if (in_tiles) shape = packed_shape(simd, winograd::kPlaces, filter.inputs, filter.outputs);
  Tensor* packed = plan.temporary(DType::Float32, shape);
  Tensor* scales = plan.temporary(DType::Float32, {filter.channels()});
  Tensor* shifts = plan.temporary(DType::Float32, {filter.channels()});
  Plan::Tensors reads = {weight, bias};
  for (int i = 1; norm && i <= 4; ++i) reads.push_back((*norm)[i].optional_tensor());
  plan.step(reads, {packed, scales, shifts}, [=, &simd] {
    float *scale = scales->data<float>(), *shift = shifts->data<float>();
    for (int64_t channel = 0; channel < filter.channels(); ++channel) {
      auto at = [&](const Tensor* tensor, double otherwise) {
        return tensor ? tensor->data<float>()[channel] : otherwise;
      };
      auto statistic = [&](int i, double otherwise) {
        return norm ? at((*norm)[i].optional_tensor(), otherwise) : otherwise;
      };
      const double epsilon = norm ? (*norm)[6].real() : 0;
      scale[channel] = statistic(1, 1) / std::sqrt(statistic(4, 1) + epsilon);
      shift[channel] = (at(bias, 0) - statistic(3, 0)) * scale[channel] + statistic(2, 0);
    }
    if (filter.is_depthwise()) {
      return pack(packed->data<float>(), filter.taps, filter.groups, filter.groups,
                  [&](int64_t tap, int64_t group) {
                    return weight->data<float>()[filter.index(group, 0, 0, tap)] * scale[group];
                  });
    }
    // There is a matrix for each group, or for each place in a tile.
    for (int64_t matrix = 0; matrix < shape[0]; ++matrix) {
      auto of_place = [&](int64_t input, int64_t output) {
        const float* taps = weight->data<float>() + filter.index(0, output, input, 0);
        return winograd::filter_at(taps, matrix) * scale[output];
      };
      auto of_group = [&](int64_t k, int64_t output) {
        const int64_t index = filter.index(matrix, output, k % filter.inputs, k / filter.inputs);
        return weight->data<float>()[index] * scale[matrix * filter.outputs + output];
      };
      pack(packed->data<float>() + matrix * packed->strides()[0], shape[2], filter.outputs,
           simd.panel_width, [&](int64_t k, int64_t output) {
             return in_tiles ? of_place(k, output) : of_group(k, output);
           });
    }
  });
  return {packed, scales, shifts};
}

// Copies the rows of one block into `rows`.
void gather_rows(const Window& window, const Filter& filter, const Block& block, const float* in,
                 float* rows) {
  const int64_t count = filter.inputs, channels = filter.groups * count;
  in += block.matrix * count;
  for (int64_t pixel = block.row; pixel < block.row + block.rows; ++pixel) {
    // Neighbouring taps are often neighbours in memory, and are then copied as one.
    int64_t start = 0, end = 0;
    each_tap(window, filter.transposed, pixel, [&](int64_t from) {
      if (from * channels != end) {
        rows = std::copy(in + start, in + end, rows);
        start = end = std::max<int64_t>(from, 0) * channels;
      }
      if (from < 0) {
        rows = std::fill_n(rows, count, 0.0f);
      } else {
        end += count;
      }
    });
    rows = std::copy(in + start, in + end, rows);
  }
}

// With one channel in each group there is no matrix, so this works across the channels instead.
void depthwise(const Simd& simd, const Window& window, const Filter& filter, const Block& block,
               const float* in, const Prepared& prepared, const Epilogue& epilogue) {
  const int64_t channels = filter.groups;
  for (int64_t pixel = block.row; pixel < block.row + block.rows; ++pixel) {
    float* sums = epilogue.out->data<float>() + pixel * channels;
    const float* weights = prepared.packed->data<float>();
    std::copy_n(prepared.bias->data<float>(), channels, sums);
    each_tap(window, filter.transposed, pixel, [&](int64_t from) {
      if (from >= 0) simd.add_products(in + from * channels, weights, sums, channels);
      weights += channels;
    });
    epilogue.apply(simd, sums, channels);
  }
}

}  // namespace

bool convolution(Plan& plan, const Node& node) {
  Tensor *in = node[0].tensor(), *weight = node[1].tensor(), *bias = node[2].optional_tensor();
  const int rank = in->rank();
  const bool is_dynamic = weight->dynamic || (bias && bias->dynamic);
  if (is_dynamic || !all_are(DType::Float32, {in, weight, bias, node.output()})) {
    return plain_convolution(plan, node);
  }
  require(rank >= 3 && rank <= 5 && weight->rank() == rank, "its ranks are wrong");
  const Filter filter(weight->bound, node[6].flag(), node[8].integer(1));
  require(!bias || bias->bound == Dims{filter.channels()}, "its bias has another length");
  require(node.output()->bound[1] == filter.channels(), "its result has other channels");

  const Simd& simd = choose_simd();
  const Threads threads;
  const Dims order = channels_last(rank, rank - 2);
  const Node* norm = fuse_batch_norm(plan, node.output());
  const bool in_tiles = winograd::suits(node, filter);
  Tensor* plain = plan.row_major(weight);
  const Prepared prepared = prepare(plan, simd, filter, plain, bias, norm, in_tiles);
  const Epilogue epilogue = fuse_epilogue(plan, (norm ? *norm : node).output(), order);
  in = plan.in_order(in, order);
  Tensor *out = epilogue.out, *residual = epilogue.residual;
  const Dims per_thread = in_tiles ? Dims{winograd::kMostTiles, winograd::tile_stride(filter)}
                                   : Dims{kBlockRows, filter.depth()};
  Tensor* scratch = plan.temporary(DType::Float32, Dims{threads.count()} + per_thread);

  Plan::Tensors reads = {in, prepared.packed, prepared.bias, residual};
  if (in_tiles) reads.insert(reads.end(), {plain, prepared.scales});
  plan.step(reads, {out, scratch}, [=, &simd, &node] {
    const int64_t in_channels = in->sizes[1], channels = filter.channels(), depth = filter.depth();
    require(in_channels == filter.groups * filter.inputs, "its input has other channels");
    const Window window = convolution_window(node, 3, *in, *weight);
    out->resize(Dims{in->sizes[0], channels} + window.get(&Axis::out));
    require(!residual || residual->sizes == out->sizes, "its residual has another shape");
    if (in_tiles) {
      const winograd::Weights weights = {*prepared.packed, plain->data<float>(),
                                         prepared.scales->data<float>(),
                                         prepared.bias->data<float>()};
      return winograd::convolve(simd, threads, window, filter, *in, weights, epilogue,
                                scratch->data<float>());
    }
    const int64_t pixels = out->numel() / channels;
    if (filter.is_depthwise()) {
      return each_block(simd, threads, 1, pixels, 1, channels * depth, [&](int64_t, Block block) {
        depthwise(simd, window, filter, block, in->data<float>(), prepared, epilogue);
      });
    }
    // A plain 1 by 1 convolution can read the image as it is.
    const bool pointwise = std::all_of(window.axes, window.axes + 3, [](const Axis& axis) {
      return axis.kernel == 1 && axis.stride == 1 && axis.padding == 0 && axis.out == axis.in;
    });
    const int64_t packed_size = prepared.packed->strides()[0];
    each_block(simd, threads, filter.groups, pixels, filter.outputs, depth,
               [&](int64_t worker, Block block) {
                 float* rows = scratch->data<float>() + worker * kBlockRows * depth;
                 if (pointwise) {
                   rows =
                       in->data<float>() + block.row * in_channels + block.matrix * filter.inputs;
                 } else {
                   gather_rows(window, filter, block, in->data<float>(), rows);
                 }
                 const int64_t channel = block.matrix * filter.outputs;
                 simd.multiply(block.of(Product<float>{
                     pixels, filter.outputs, depth, rows, pointwise ? in_channels : depth,
                     prepared.packed->data<float>() + block.matrix * packed_size,
                     out->data<float>() + channel, channels, prepared.bias->data<float>() + channel,
                     residual ? residual->data<float>() + channel : nullptr, epilogue.activation}));
               });
  });
  return true;
}

}  // namespace sample
