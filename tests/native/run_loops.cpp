// Runs the vector loops with no ExecuTorch, so that an emulator can test another processor's.
//
// run_loops ROWS COLUMNS DEPTH reads a, a packed b, a bias and a residual as float32. It writes the
// product under each activation, and then the softmax and the layer norm of the residual's rows.
// Then it reads a packed weight of 4 bits and one of 8, as words and scales for blocks of 8, and
// writes each one's product with the first columns of a, in floats and in int8.
// With no arguments it prints the instruction set and its panel width.

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "simd.h"

using namespace sample;

std::vector<float> read(size_t count) {
  std::vector<float> numbers(count);
  if (std::fread(numbers.data(), 4, count, stdin) != count) std::exit(1);
  return numbers;
}

int main(int count, char** words) {
  const Simd& simd = choose_simd();
  if (count == 1) return std::printf("%s %d", simd.name, int(simd.panel_width)) < 0;
  const int64_t rows = atoi(words[1]), columns = atoi(words[2]), depth = atoi(words[3]);
  const int64_t padded = (columns + simd.panel_width - 1) / simd.panel_width * simd.panel_width;
  const auto a = read(rows * depth), b = read(padded * depth);
  const auto bias = read(columns), residual = read(rows * columns);
  std::vector<float> c(rows * columns);
  auto write = [&] { std::fwrite(c.data(), 4, c.size(), stdout); };
  for (int kind = Activation::kClamp; kind <= Activation::kTanh; ++kind) {
    const Activation activation = {Activation::Kind(kind),
                                   kind == Activation::kClamp ? 0 : -kInfinity};
    simd.multiply({rows, columns, depth, a.data(), depth, b.data(), c.data(), columns, bias.data(),
                   residual.data(), activation});
    write();
  }
  for (size_t at = 0; at < c.size(); at += columns) simd.softmax(&residual[at], &c[at], columns);
  write();
  for (size_t at = 0; at < c.size(); at += columns) {
    simd.normalize(&residual[at], bias.data(), bias.data(), 1e-5, &c[at], columns);
  }
  write();

  const int64_t used = depth / 8 * 8, width = quantized_width(used, 8);
  std::vector<float> tokens(rows * width), ones(used, 1), sums(columns);
  for (int64_t row = 0; row < rows; ++row) {
    simd.quantize_row(&a[row * depth], &tokens[row * width], used, 8, {});
  }
  for (int bits : {4, 8}) {
    const int64_t in_panels = (columns + 15) / 16 * 16;
    const auto words = read(in_panels * used * bits / 32), scales = read(in_panels * used / 8);
    const auto* integers = reinterpret_cast<const uint32_t*>(words.data());
    const PackedMatrix weight = {integers, scales.data(), nullptr, false, 1, bits, used, 8};
    simd.multiply_packed({rows, 0, columns, a.data(), depth, weight, c.data(), columns});
    write();
    simd.multiply_packed({1, 0, columns, ones.data(), 0, weight, sums.data(), 0});
    simd.multiply_packed(
        {rows, 0, columns, tokens.data(), width, weight, c.data(), columns, sums.data()});
    write();
  }
}
