// A recurrent layer's convolution and scan, as docs/architecture.md defines them. Each reads one copy of a sequence's
// state, and writes the other.
#pragma once
#include <algorithm>
#include <cmath>
#include <type_traits>

#include "vectors.h"

namespace recurrence {

constexpr int COLUMNS = 16, MOST_TAPS = 16, MOST_KEY_SIZE = 512;

struct Segment {
  int64_t first_row, rows, source, target;  // The last two are rows of the state pool.
};

struct Convolution {
  const float* taps;  // [count + 1, channels], with the bias last.
  int64_t count, channels;
  bool has_silu;

  // Of a sequence. Its history comes before row 0.
  const float* input(const float* rows, const float* history, int64_t row) const {
    return row < 0 ? history + (row + count - 1) * channels : rows + row * channels;
  }

  void convolve(const float* rows, const float* history, int64_t row, float* result) const {
    const float* window[MOST_TAPS];
    for (int tap = 0; tap < count; ++tap) window[tap] = input(rows, history, row + tap - count + 1);
    for (int64_t channel = 0; channel < channels; channel += LANES) {
      Floats sum = load(taps + count * channels + channel);
      for (int tap = 0; tap < count; ++tap) sum += load(taps + tap * channels + channel) * load(window[tap] + channel);
      store(result + channel, has_silu ? silu(sum) : sum);
    }
  }

  void remember(const float* rows, const float* history, int64_t row_count, float* next) const {
    for (int64_t place = 0; place < count - 1; ++place)
      std::copy_n(input(rows, history, row_count - count + 1 + place), channels, next + place * channels);
  }
};

struct ScanSettings {
  int64_t column, is_delta, key_heads, key_size, value_size, first_query, first_key, first_value;
};

// One head of one sequence, a chunk of rows at a time. A chunk reads the state once for its keys and once for its
// queries, and then updates it once: three matmuls, as in Gated Delta Networks (Yang et al., 2025).
class Scan {
  static constexpr int CHUNK = 12, VECTORS = COLUMNS / LANES, TILE = 6;
  using Strip = Floats[VECTORS];  // COLUMNS of a row.

 public:
  Scan(const ScanSettings& settings, int64_t heads, int64_t channels, int64_t head)
      : settings(settings), heads(heads), channels(channels), head(head),
        key_column(head / (heads / settings.key_heads) * settings.key_size) {}

  // All start at the sequence's first row, or at its head's state, [key_size, value_size].
  void run(const float* inputs, const float* gates, int64_t rows, const float* state, float* next, float* result) {
    const int64_t width = heads * settings.value_size;
    for (int64_t start = 0; start < rows; start += CHUNK, state = next) {
      count = std::min<int64_t>(CHUNK, rows - start);
      prepare(inputs + start * channels, gates + start * 3 * heads + head);
      for (int64_t column = 0; column < settings.value_size; column += COLUMNS) {
        const int64_t own = head * settings.value_size + column;
        const int64_t key = key_column + column % settings.key_size;
        // The next chunk's rows lie too far apart for the processor to foresee.
        for (int64_t row = start + CHUNK; row < std::min(rows, start + 2 * CHUNK); ++row) {
          for (int64_t at : {settings.first_query + key, settings.first_key + key, settings.first_value + own})
            __builtin_prefetch(inputs + row * channels + at, 0, 2);
          __builtin_prefetch(result + row * width + own, 1, 2);
        }
        strip(inputs + start * channels + settings.first_value + own, state + column, next + column,
              result + start * width + own);
      }
    }
  }

 private:
  const ScanSettings& settings;
  const int64_t heads, channels, head, key_column;
  int count;
  // Rows are not a power of two apart, which would put them in one set of the cache.
  static constexpr int ROOM = MOST_KEY_SIZE + COLUMNS;
  alignas(64) float keys[CHUNK][ROOM], queries[CHUNK][ROOM];
  float rates[CHUNK], skips[CHUNK], since_start[CHUNK], until_end[CHUNK];
  float key_overlaps[CHUNK][CHUNK], query_overlaps[CHUNK][CHUNK];  // With an earlier row's key, times the decay since.

  float dot(const float* one, const float* other) const {
    Floats sums[2] = {};
    for (int64_t at = 0; at < settings.key_size; at += 2 * LANES)
      for (int half = 0; half < 2; ++half)
        sums[half] += load(one + at + half * LANES) * load(other + at + half * LANES);
    return total(sums[0] + sums[1]);
  }

  void copy(const float* from, float scale, float* to) const {
    std::copy_n(from, settings.key_size, to);
    std::fill_n(to + settings.key_size, -settings.key_size & (2 * LANES - 1), 0);
    if (!settings.is_delta) return;
    scale /= std::sqrt(dot(to, to) + 1e-6f);
    for (int64_t at = 0; at < settings.key_size; at += LANES) store(to + at, load(to + at) * scale);
  }

  static float flushed(float decay) { return decay < 1e-18f ? 0 : decay; }  // Subnormals are slow.

  void prepare(const float* inputs, const float* gates) {
    for (int row = 0; row < count; ++row, inputs += channels, gates += 3 * heads) {
      copy(inputs + settings.first_key + key_column, 1, keys[row]);
      copy(inputs + settings.first_query + key_column, 1 / std::sqrt(float(settings.key_size)), queries[row]);
      const float decay = flushed(std::exp(gates[0]));
      rates[row] = gates[heads], skips[row] = gates[2 * heads];
      since_start[row] = flushed(row ? since_start[row - 1] * decay : decay);
      for (int earlier = 0; earlier <= row; ++earlier) {
        const float between = until_end[earlier] = earlier == row ? 1 : flushed(until_end[earlier] * decay);
        query_overlaps[row][earlier] = between * dot(queries[row], keys[earlier]);
        if (settings.is_delta) key_overlaps[row][earlier] = between * dot(keys[row], keys[earlier]);
      }
    }
  }

  // sums[row] += factor(row, step) x strip_at(step), over the steps.
  template <int ROWS, typename Factor, typename StripAt>
  static void accumulate(Strip (&sums)[ROWS], int64_t steps, Factor factor, StripAt strip_at) {
    for (int64_t step = 0; step < steps; ++step) {
      Strip other;
      for (int vector = 0; vector < VECTORS; ++vector) other[vector] = load(strip_at(step) + vector * LANES);
#pragma GCC unroll 8
      for (int row = 0; row < ROWS; ++row)
        for (int vector = 0; vector < VECTORS; ++vector) sums[row][vector] += factor(row, step) * other[vector];
    }
  }

  // Calls tile(first row, a constant number of rows) until all are done.
  template <typename Tile>
  static void in_tiles(int64_t rows, Tile tile) {
    int64_t row = 0;
    for (; row + TILE <= rows; row += TILE) tile(row, std::integral_constant<int, TILE>{});
    for (; row + 2 <= rows; row += 2) tile(row, std::integral_constant<int, 2>{});
    if (row < rows) tile(row, std::integral_constant<int, 1>{});
  }

  void read(const float (*vectors)[ROOM], const float* state, Strip* found) const {
    in_tiles(count, [&](int64_t first, auto rows) {
      Strip sums[rows()] = {};
      accumulate(sums, settings.key_size, [&](int row, int64_t at) { return vectors[first + row][at]; },
                 [&](int64_t at) { return state + at * settings.value_size; });
      for (int row = 0; row < rows(); ++row)
        for (int vector = 0; vector < VECTORS; ++vector)
          found[first + row][vector] = sums[row][vector] * since_start[first + row];
    });
  }

  void strip(const float* values, const float* state, float* next, float* result) const {
    const int64_t stride = settings.value_size;
    Strip writes[CHUNK] = {}, answers[CHUNK];
    if (settings.is_delta) read(keys, state, writes);
    read(queries, state, answers);
    for (int row = 0; row < count; ++row)
      for (int vector = 0; vector < VECTORS; ++vector) {
        const Floats value = load(values + row * channels + vector * LANES);
        Floats known = writes[row][vector], answer = answers[row][vector] + skips[row] * value;
        for (int earlier = 0; earlier < row; ++earlier) {
          if (settings.is_delta) known += key_overlaps[row][earlier] * writes[earlier][vector];
          answer += query_overlaps[row][earlier] * writes[earlier][vector];
        }
        writes[row][vector] = rates[row] * (value - known);
        store(result + row * heads * stride + vector * LANES, answer + query_overlaps[row][row] * writes[row][vector]);
      }
    for (int row = 0; row < count; ++row)
      for (Floats& each : writes[row]) each *= until_end[row];
    const float kept = since_start[count - 1];
    in_tiles(settings.key_size, [&](int64_t first, auto rows) {
      Strip sums[rows()];
      for (int row = 0; row < rows(); ++row)
        for (int vector = 0; vector < VECTORS; ++vector)
          sums[row][vector] = kept * load(state + (first + row) * stride + vector * LANES);
      accumulate(sums, count, [&](int row, int64_t at) { return keys[at][first + row]; },
                 [&](int64_t at) { return reinterpret_cast<const float*>(writes[at]); });
      for (int row = 0; row < rows(); ++row)
        for (int vector = 0; vector < VECTORS; ++vector)
          store(next + (first + row) * stride + vector * LANES, sums[row][vector]);
    });
  }
};

}  // namespace recurrence
