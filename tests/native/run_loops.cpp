// Runs the vector loops with no ExecuTorch, so that an emulator can test another processor's.
//
// run_loops ROWS COLUMNS DEPTH reads a, a packed b, a bias and a residual as float32. It writes the
// product under each activation, and then the softmax and the layer norm of the residual's rows.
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
}
