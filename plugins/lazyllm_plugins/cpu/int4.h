// Four-bit matrices in panels. Each block of 32 inputs has a line of scales, and four lines of two steps each.
//
// A block's zero point takes the last four bits of its scale. Rows are rounded a block at a time, as MatMulNBits does.
#pragma once
#include "panels.h"

namespace panels {

struct Int4 {
  static constexpr int BLOCK = 32, PAIRS = BLOCK / STEP / 2, BLOCK_LINES = 1 + PAIRS;

  struct Stored {
    const uint8_t* codes;  // [outputs, blocks, BLOCK / 2], with the first of two in the low half of a byte
    const float* scales;
    const uint8_t* zero_points;
  };

  // A block. Its sums fit 16 bits: 16 x 127 x 15.
  struct Run {
    Ints negated_totals;
    Floats scales;
  };

  static int64_t lines(int64_t inputs) { return inputs / BLOCK * BLOCK_LINES; }
  static int64_t most_runs(int64_t inputs) { return inputs / BLOCK; }

  // A lane's low halves are the even ones of eight inputs, and its high halves the odd ones, so bytes stay as they are.
  static void pack(const Stored* matrices, Layout layout, int64_t inputs, Line* packed) {
    const int64_t blocks = inputs / BLOCK;
    std::fill_n(packed, layout.panels() * lines(inputs), Line{});
    for (int64_t panel = 0; panel < layout.panels(); ++panel)
      for (int vector = 0; vector < VECTORS; ++vector) {
        const auto [matrix, first, count] = layout.columns(panel, vector);
        const Stored& from = matrices[matrix];
        for (int64_t lane = 0, column = first; lane < count; ++lane, ++column)
          for (int64_t block = 0; block < blocks; ++block) {
            int32_t words[BLOCK_LINES];
            std::memcpy(words, from.scales + column * blocks + block, sizeof(float));
            std::memcpy(words + 1, from.codes + (column * blocks + block) * BLOCK / 2, BLOCK / 2);
            *words = (*words & ~15) | (from.zero_points[column * ((blocks + 1) / 2) + block / 2] >> block % 2 * 4 & 15);
            Line* own = packed + (panel * blocks + block) * BLOCK_LINES;
            for (int line = 0; line < BLOCK_LINES; ++line) own[line].lanes[vector][lane] = words[line];
          }
      }
  }

  static void fill(Tile<Run>& tile, const float* rows, const float*, int64_t inputs) {
    uint8_t* own = static_cast<uint8_t*>(alloca(inputs));
    const Ints evens_first = (lane_numbers() & 8) + (lane_numbers() & 3) * 2 + (lane_numbers() >> 2 & 1);
    for (int row = 0; row < tile.rows; ++row, rows += inputs) {
      for (int64_t first = 0; first < inputs; first += BLOCK) {
        Floats peaks = broadcast(1e-20f), not_finite{};
        for (int64_t at = first; at < first + BLOCK; at += LANES)
          peaks = larger(peaks, magnitude(load(rows + at))), not_finite += load(rows + at) * 0;
        const float peak = largest(peaks) + total(not_finite);  // The maximum would drop a NaN, and hide an overflow.
        tile.runs[first / BLOCK].scales[row] = peak / 127;
        for (int64_t at = first; at < first + BLOCK; at += LANES)
          store_low_bytes(own + at, __builtin_shuffle(rounded(load(rows + at) * (127 / peak)), evens_first));
      }
      tile.set_row(row, own, inputs);
    }
    for (int64_t block = 0; block < inputs / BLOCK; ++block) {
      Sums totals{};
      for (int step = 0; step < BLOCK / STEP; ++step)
        totals = add_codes(totals, tile.codes[block * BLOCK / STEP + step]);
      tile.runs[block].negated_totals = (Ints)-totals;
    }
  }

  // products [WAYS, COUNT, VECTORS]
  template <int COUNT, int WAYS>
  static void multiply(const Tile<Run>& tile, const Line* const* starts, int64_t inputs, Floats* products) {
    std::fill_n(products, WAYS * COUNT * VECTORS, Floats{});
    for (int64_t block = 0; block < inputs / BLOCK; ++block)
      for (int way = 0; way < WAYS; ++way) {
        const Line* own = starts[way] + block * BLOCK_LINES;
        for (int line = 0; line < BLOCK_LINES; ++line) prefetch(own + line + AHEAD<WAYS>);
        for (int vector = 0; vector < VECTORS; ++vector)
          add_block<COUNT>(tile, block, own, vector, products + way * COUNT * VECTORS + vector);
      }
  }

 private:
  template <int COUNT>
  static void add_block(const Tile<Run>& tile, int64_t block, const Line* own, int vector, Floats* products) {
    const Run& run = tile.runs[block];
    const int32_t* codes = reinterpret_cast<const int32_t*>(tile.codes + block * BLOCK / STEP);
    const Sums zero_points = in_every_sum(own->lanes[vector] & 15);
    Sums sums[COUNT];
#pragma GCC unroll 12
    for (int row = 0; row < COUNT; ++row) sums[row] = (Sums)broadcast(run.negated_totals[row]) * zero_points;
#pragma GCC unroll 4
    for (int pair = 0; pair < PAIRS; ++pair, codes += 2 * LANES) {
      const Ints both = own[1 + pair].lanes[vector], even = both & 0x0f0f0f0f, odd = both >> 4 & 0x0f0f0f0f;
#pragma GCC unroll 12
      for (int row = 0; row < COUNT; ++row)
        sums[row] = add(add(sums[row], even, broadcast(codes[row])), odd, broadcast(codes[LANES + row]));
    }
    const Floats scales = (Floats)(own->lanes[vector] & ~15);
#pragma GCC unroll 12
    for (int row = 0; row < COUNT; ++row)
      products[row * VECTORS] += as_floats(widened(sums[row])) * (scales * run.scales[row]);
  }
};

}  // namespace panels
