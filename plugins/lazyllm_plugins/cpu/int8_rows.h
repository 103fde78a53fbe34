// What a W8A8 matmul does to its input, in one pass: smooth, rotate in blocks of 64, and round with a step a row.
#pragma once
#include "vectors.h"

namespace int8_rows {

constexpr int BLOCK = 64, VECTORS = BLOCK / LANES;

// The fast Walsh-Hadamard transform. It makes the block 8 times longer.
inline void rotate(const float* row, const float* smoothing, Floats (&block)[VECTORS]) {
  for (int vector = 0; vector < VECTORS; ++vector) {
    block[vector] = load(row + vector * LANES) * load(smoothing + vector * LANES);
    for (int bit = 1; bit < LANES; bit *= 2)
      block[vector] = swapped(block[vector], bit) + block[vector] * as_floats(lane_numbers() & bit ? -1 : broadcast(1));
  }
  for (int bit = 1; bit < VECTORS; bit *= 2)
    for (int vector = 0; vector < VECTORS; ++vector)
      if (vector & bit) {
        const Floats first = block[vector - bit], second = block[vector];
        block[vector - bit] = first + second, block[vector] = first - second;
      }
}

// Writes codes, and returns their step. Rotating twice is cheaper than keeping the row.
inline float quantise(const float* row, const float* smoothing, int64_t columns, uint8_t* codes, int zero_point) {
  Floats block[VECTORS], peaks = broadcast(1e-20f), not_finite{};
  for (int64_t column = 0; column < columns; column += BLOCK) {
    rotate(row + column, smoothing + column, block);
    for (Floats each : block) peaks = larger(peaks, magnitude(each));
    not_finite += *block * 0;  // The maximum would drop a NaN, and hide an overflow.
  }
  const float peak = largest(peaks) + total(not_finite), factor = 127 / peak;
  for (int64_t column = 0; column < columns; column += BLOCK) {
    rotate(row + column, smoothing + column, block);
    for (int vector = 0; vector < VECTORS; ++vector)
      store_low_bytes(codes + column + vector * LANES, rounded(block[vector] * factor) + zero_point);
  }
  return peak / (127 * 8);
}

}  // namespace int8_rows
