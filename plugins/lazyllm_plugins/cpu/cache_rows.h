// How a KV cache holds one head's key or value for one token: a row of 32-bit words. The compiler is given HEAD_SIZE.
// The kernels know a form by its number of words. A row depends on no other, so rows can be copied.
#pragma once
#include <algorithm>
#include <cmath>

#include "vectors.h"

namespace attention {

constexpr int HEAD_VECTORS = HEAD_SIZE / LANES;

struct InFloats {
  static constexpr int WORDS = HEAD_SIZE;
  static void write(const float* from, float* row) { std::copy_n(from, HEAD_SIZE, row); }
  static Floats read(const float* row, int column) { return load(row + column); }
};

struct InHalves {
  static constexpr int WORDS = HEAD_SIZE / 2;
  typedef long long Halves __attribute__((vector_size(2 * LANES), aligned(4), may_alias));

  static void write(const float* from, float* row) {
    for (int column = 0; column < HEAD_SIZE; column += LANES)
      *reinterpret_cast<Halves*>(row + column / 2) = WIDEST(cvtps_ph)(load(from + column), _MM_FROUND_TO_NEAREST_INT);
  }
  static Floats read(const float* row, int column) {
    return WIDEST(cvtph_ps)(*reinterpret_cast<const Halves*>(row + column / 2));
  }
};

// A code for each channel, then a bit for each that says if it is loud, then a step for the loud and one for the quiet.
// So any number of loud channels cost the rest nothing. The steps are bfloat16, and the loud one is the upper half.
struct InBytes {
  static constexpr int FLAGS = HEAD_SIZE / 4, STEPS = FLAGS + (HEAD_SIZE + 31) / 32, WORDS = STEPS + 1;

  static void write(const float* from, float* row) {
    Floats not_finite{};
    for (int column = 0; column < HEAD_SIZE; column += LANES) not_finite += load(from + column) * 0;
    const float peak = split(from, INFINITY).quiet_peak, quiet_peak = best_quiet_peak(from, peak);
    const uint32_t loud_bits = step_bits(peak), quiet_bits = step_bits(quiet_peak);
    uint32_t words[WORDS - FLAGS] = {};
    for (int column = 0; column < HEAD_SIZE; column += LANES) {
      const Floats values = load(from + column);
      const Ints is_loud = magnitude(values) > quiet_peak;
      const Floats steps = (Floats)(is_loud ? broadcast(int32_t(loud_bits)) : broadcast(int32_t(quiet_bits)));
      store_low_bytes(row + column / 4, rounded(values / steps));
      words[column / 32] |= sign_bits(is_loud) << column % 32;
    }
    words[STEPS - FLAGS] = total(not_finite) == 0 ? loud_bits | quiet_bits >> 16 : UINT32_MAX;  // Or both are NaN.
    std::memcpy(row + FLAGS, words, sizeof words);
  }

  static Floats read(const float* row, int column) {
    const Ints flags = (Ints)broadcast(row[FLAGS + column / 32]), steps = (Ints)broadcast(row[STEPS]);
    const Ints signs = flags << (31 - column % 32 - lane_numbers());
    return as_floats(load_bytes(row + column / 4)) * by_sign(signs, (Floats)(steps & ~0xffff), (Floats)(steps << 16));
  }

 private:
  struct Split {
    float quiet_peak, quiet_count;
  };

  // The quiet channels are those under `limit`.
  static Split split(const float* from, float limit) {
    Floats peaks{}, counts{};
    for (int column = 0; column < HEAD_SIZE; column += LANES) {
      const Floats sizes = magnitude(load(from + column));
      peaks = larger(peaks, sizes < limit ? sizes : 0), counts += sizes < limit ? 1.0f : 0.0f;
    }
    return {largest(peaks), total(counts)};
  }

  // Of a few splits, each at half the last, the one with the least squared error, unless a later one has a wider gap.
  // A loud channel that happens to be small would otherwise set the step of the quiet ones, which matter as much.
  static float best_quiet_peak(const float* from, float peak) {
    float best = peak, least = HEAD_SIZE, widest = 4, above = peak;
    for (int attempt = 0; attempt < 6; ++attempt) {
      const Split each = split(from, above / 2);
      if (each.quiet_peak == 0 || (attempt && each.quiet_count < HEAD_SIZE / 2)) break;
      const float share = each.quiet_peak / peak, gap = above / each.quiet_peak;
      const float error = HEAD_SIZE - each.quiet_count + each.quiet_count * share * share;
      if (error < least || gap > widest) best = each.quiet_peak, least = error, widest = std::max(widest, gap);
      above = each.quiet_peak;
    }
    return best;
  }

  // Rounded up, so that no code passes 127.
  static uint32_t step_bits(float peak) {
    const float step = std::max(peak / 127, 1e-30f);
    uint32_t bits;
    std::memcpy(&bits, &step, sizeof bits);
    return (bits + 0xffff) & ~0xffffu;
  }
};

inline bool is_a_form(int64_t words) {
  return words == InFloats::WORDS || words == InHalves::WORDS || words == InBytes::WORDS;
}

template <typename Use>
inline void with_form(int64_t words, Use use) {
  if (words == InFloats::WORDS) use(InFloats{});
  else if (words == InHalves::WORDS) use(InHalves{});
  else use(InBytes{});
}

// `stride` is from one token to the next in `from`.
__attribute__((noinline)) inline void write_rows(int64_t words, const float* from, int64_t stride, int64_t count,
                                                 float* rows) {
  with_form(words, [&](auto form) {
    for (int64_t row = 0; row < count; ++row) form.write(from + row * stride, rows + row * words);
  });
}

__attribute__((noinline)) inline void read_rows(int64_t words, const float* rows, int64_t count, float* to) {
  with_form(words, [&](auto form) {
    for (int64_t row = 0; row < count; ++row)
      for (int column = 0; column < HEAD_SIZE; column += LANES)
        store(to + row * HEAD_SIZE + column, form.read(rows + row * words, column));
  });
}

// The rows themselves if they are floats, and otherwise a copy in `room`.
inline const float* in_floats(int64_t words, const float* rows, int64_t count, float* room) {
  return words == InFloats::WORDS ? rows : (read_rows(words, rows, count, room), room);
}

}  // namespace attention
