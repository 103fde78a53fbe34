// W8A8 matrices in panels: a line of weights for each step, and then a line of scales.
//
// Weights are held plus 64, so unsigned, and each sum starts from what takes that away again.
#pragma once
#include "int8_rows.h"
#include "panels.h"

namespace panels {

struct W8A8 {
  static constexpr int BLOCK = int8_rows::BLOCK, MOST_WEIGHT = 64;

  struct Stored {
    const int8_t* codes;  // [inputs, outputs]
    const float* scales;
    const void* no_zero_points;
  };

  // Steps that are summed together. It ends before any weights could make it overflow 16 bits, so sums are exact.
  struct Run {
    Ints start;
    int64_t end;
  };

  static int64_t lines(int64_t inputs) { return inputs / STEP + 1; }
  static int64_t most_runs(int64_t inputs) { return inputs / STEP / 2; }  // Two steps never overflow: 4 x 127 x 64.

  static void pack(const Stored* matrices, Layout layout, int64_t inputs, Line* packed) {
    const int64_t steps = inputs / STEP;
    for (int64_t first_step = 0; first_step < steps; first_step += BLOCK / STEP)  // The reads then stay in the cache.
      for (int64_t panel = 0; panel < layout.panels(); ++panel)
        for (int vector = 0; vector < VECTORS; ++vector) {
          const auto [matrix, first, count] = layout.columns(panel, vector);
          Line* own = packed + panel * lines(inputs);
          for (int64_t step = first_step; step < first_step + BLOCK / STEP; ++step) {
            Ints weights{};
            for (int at = 0; count && at < STEP; ++at) {
              int8_t row[16] = {};
              const int8_t* from = matrices[matrix].codes + (step * STEP + at) * layout.outputs + first;
              count == LANES ? std::memcpy(row, from, LANES) : std::memcpy(row, from, count);
              weights |= (load_bytes(row) + MOST_WEIGHT & 0xff) << 8 * at;
            }
            own[step].lanes[vector] = weights;
          }
          if (first_step) continue;
          own[steps].lanes[vector] = Ints{};
          if (count) std::memcpy(&own[steps].lanes[vector], matrices[matrix].scales + first, count * sizeof(float));
        }
  }

  // Likewise, from an expert's codes, which are [outputs, inputs].
  static void pack_expert(const int8_t* codes, const float* scales, int64_t inputs, int64_t outputs, Line* packed) {
    std::fill_n(packed, Layout{outputs, false}.panels() * lines(inputs), Line{});
    for (int64_t column = 0; column < outputs; ++column, codes += inputs) {
      uint8_t* lane = reinterpret_cast<uint8_t*>(packed + column / PANEL * lines(inputs)) + column % PANEL * STEP;
      for (int64_t step = 0; step < inputs / STEP; ++step, lane += sizeof(Line)) {
        uint32_t four;
        std::memcpy(&four, codes + step * STEP, STEP);
        four = (four ^ 0x80808080) - (128 - MOST_WEIGHT) * 0x01010101u;
        std::memcpy(lane, &four, STEP);
      }
      std::memcpy(lane, scales + column, sizeof(float));
    }
  }

  static void fill(Tile<Run>& tile, const float* rows, const float* smoothing, int64_t inputs) {
    uint8_t* own = static_cast<uint8_t*>(alloca(inputs));
    for (int row = 0; row < tile.rows; ++row) {
      tile.scales[row] = int8_rows::quantise(rows + row * inputs, smoothing, inputs, own, 0);
      tile.set_row(row, own, inputs);
    }
    find_runs(tile, inputs);
  }

  static void find_runs(Tile<Run>& tile, int64_t inputs) {
    Sums totals{}, magnitudes{};
    Run* run = tile.runs;
    for (int64_t step = 0; step < inputs / STEP; ++step) {
      const Sums more = add_codes(Sums{}, (Ints)WIDEST(abs_epi8)((Register)tile.codes[step]));
      if (any_above(magnitudes + more, INT16_MAX / MOST_WEIGHT))
        *run++ = {(Ints)(-totals * MOST_WEIGHT), step}, totals = magnitudes = Sums{};
      totals = add_codes(totals, tile.codes[step]), magnitudes += more;
    }
    *run = {(Ints)(-totals * MOST_WEIGHT), inputs / STEP};
  }

  // products [WAYS, COUNT, VECTORS]
  template <int COUNT, int WAYS>
  static void multiply(const Tile<Run>& tile, const Line* const* starts, int64_t inputs, Floats* products) {
    constexpr int SUMS = WAYS * COUNT * VECTORS;
    Ints totals[SUMS] = {};
    const int32_t* codes = reinterpret_cast<const int32_t*>(tile.codes);
    int64_t step = 0;
    for (const Run* run = tile.runs; step < inputs / STEP; ++run) {
      Sums sums[SUMS];
#pragma GCC unroll 24
      for (int at = 0; at < SUMS; ++at) sums[at] = (Sums)broadcast(run->start[at / VECTORS % COUNT]);
      do {
#pragma GCC unroll 6
        for (int way = 0; way < WAYS; ++way) {
          prefetch(starts[way] + step + AHEAD<WAYS>);
          const Ints left = starts[way][step].lanes[0], right = starts[way][step].lanes[1];
#pragma GCC unroll 12
          for (int row = 0; row < COUNT; ++row) {
            const Ints own = broadcast(codes[row]);
            Sums* pair = sums + (way * COUNT + row) * VECTORS;
            pair[0] = add(pair[0], left, own), pair[1] = add(pair[1], right, own);
          }
        }
        codes += LANES;
      } while (++step < run->end);
#pragma GCC unroll 24
      for (int at = 0; at < SUMS; ++at) {
        totals[at] += widened(sums[at]);
        asm("" : "+m"(totals[at]));  // The registers are for the sums.
      }
    }
    for (int at = 0; at < SUMS; ++at) {
      const Floats scales = (Floats)starts[at / VECTORS / COUNT][step].lanes[at % VECTORS];
      products[at] = as_floats(totals[at]) * scales * tile.scales[at / VECTORS % COUNT];
    }
  }
};

}  // namespace panels
