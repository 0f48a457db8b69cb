// The two transforms of winograd.h, across the channels of one tile. Part of simd_loops.h.

// From 4 by 4 pixels to 16 rows of `channels`, one after another.
void spread_tile(const float* const* pixels, float* out, int64_t channels) {
  auto transform = [](Vector* x, int step) {
    const Vector a = x[0], b = x[step], c = x[2 * step], d = x[3 * step];
    x[0] = a - c, x[step] = b + c, x[2 * step] = c - b, x[3 * step] = b - d;
  };
  for (int64_t i = 0; i < channels; i += kLanes) {
    Vector x[16];
    for (int n = 0; n < 16; ++n) x[n] = pixels[n] ? load(pixels[n] + i) : Vector{};
    for (int n = 0; n < 4; ++n) transform(x + n, 4);
    for (int n = 0; n < 4; ++n) transform(x + 4 * n, 1);
    for (int n = 0; n < 16; ++n) store(out + n * channels + i, x[n]);
  }
}

// From 16 such rows to 2 by 2 pixels, with their bias.
bool collect_tile(const float* in, const float* bias, float* const* pixels, int64_t channels) {
  auto transform = [](Vector* x, int step) {
    const Vector a = x[0], b = x[step], c = x[2 * step], d = x[3 * step];
    x[0] = a + b + c, x[step] = b - c - d;
  };
  Vector zeros{};  // An infinity or a NaN, times zero, makes it NaN.
  for (int64_t i = 0; i < channels; i += kLanes) {
    Vector x[16];
    for (int n = 0; n < 16; ++n) x[n] = load(in + n * channels + i);
    for (int n = 0; n < 4; ++n) transform(x + n, 4);
    for (int n = 0; n < 2; ++n) transform(x + 4 * n, 1);
    for (int n = 0; n < 4; ++n) {
      const Vector result = x[n / 2 * 4 + n % 2] + load(bias + i);
      zeros += result * 0.0f;
      if (pixels[n]) store(pixels[n] + i, result);
    }
  }
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += zeros[lane];
  return total == 0;
}
