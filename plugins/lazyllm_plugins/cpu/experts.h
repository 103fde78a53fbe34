// Multiply rows by their own experts' matrices, which lie as [experts, outputs, inputs].
//
// A pair is a row and one of its experts. A job takes a strip of the outputs, for every pair, an expert at a time. So a
// matrix is read once and only if a row chose it, no two jobs write to one place, and sums keep their order.
#pragma once
#include <alloca.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "vectors.h"

namespace experts {

constexpr int STRIP = 16, LINE = 64;           // A strip of floats fills a cache line.
constexpr int ROWS = LANES * 3 / 8, QUAD = 4;  // A tile of sums, which the registers hold.
constexpr int64_t MOST_INPUTS = 1 << 15;       // A widened strip lies on the stack.
typedef float Quad __attribute__((vector_size(4 * QUAD)));

struct Pair {
  int64_t source, target;
  float factor;
  bool is_first;  // Of its target's, so it has nothing to add to.
};

struct Group {
  int64_t expert, first_pair, count;
};

struct Routing {
  std::vector<Pair> pairs;
  std::vector<Group> groups;

  // Neighbours in `chosen` may share a source, or a target. `steps` is null, or has a further factor for each source.
  Routing(const int64_t* chosen, const float* factors, const float* steps, int64_t count, int64_t experts,
          int64_t sources, int64_t targets) : pairs(count) {
    std::vector<int64_t> next(experts);
    for (int64_t pair = 0; pair < count; ++pair) ++next[chosen[pair]];
    for (int64_t expert = 0, start = 0; expert < experts; ++expert) {
      if (next[expert]) groups.push_back({expert, start, next[expert]});
      start += std::exchange(next[expert], start);
    }
    for (int64_t pair = 0; pair < count; ++pair) {
      const int64_t source = pair / (count / sources);
      pairs[next[chosen[pair]]++] = {source, pair / (count / targets), factors[pair] * (steps ? steps[source] : 1),
                                     false};
    }
    std::vector<bool> is_written(targets);
    for (Pair& pair : pairs) pair.is_first = !is_written[pair.target], is_written[pair.target] = true;
  }
};

// Each kind of matrix gives a strip's weights from its first row in the stack.
struct InFloats {
  static constexpr bool WIDENS = false;
  const float* stack;
  int64_t inputs;

  const float* strip(int64_t row, int64_t, float*) const { return stack + row * inputs; }
};

// Blocks of 32 weights, each with a scale and a zero point. A strip is widened once for all its rows.
struct InBlocks : InFloats {
  static constexpr bool WIDENS = true;
  static constexpr int BLOCK = 32;
  const uint8_t *codes, *zero_points;
  const float* block_scales;
  int64_t bits;

  const float* strip(int64_t first_row, int64_t next_row, float* wide) const {
    const int64_t blocks = inputs / BLOCK, block_bytes = BLOCK * bits / 8, ahead = (next_row - first_row) * blocks;
    for (int64_t row = first_row; row < first_row + STRIP; ++row) {
      const uint8_t* zeros = zero_points + row * ((blocks * bits + 7) / 8);
      for (int64_t block = 0, at = row * blocks; block < blocks; ++block, ++at) {
        __builtin_prefetch(codes + (at + ahead) * block_bytes, 0, 2);
        __builtin_prefetch(block_scales + at + ahead, 0, 2);
        const int zero = bits == 8 ? zeros[block] : zeros[block / 2] >> block % 2 * 4 & 15;
        widen(codes + at * block_bytes, block_scales[at], zero, wide + (at - first_row * blocks) * BLOCK);
      }
    }
    return wide;
  }

 private:
  void widen(const uint8_t* block, float scale, int zero, float* wide) const {
    __m128i halves[2] = {_mm_loadu_si128((const __m128i*)block)};
    if (bits == 8) {
      halves[1] = _mm_loadu_si128((const __m128i*)block + 1);
    } else {
      const __m128i mask = _mm_set1_epi8(15), low = *halves & mask, high = _mm_srli_epi16(*halves, 4) & mask;
      halves[0] = _mm_unpacklo_epi8(low, high), halves[1] = _mm_unpackhi_epi8(low, high);
    }
#pragma GCC unroll 4
    for (int at = 0; at < BLOCK; at += LANES) {
      const __m128i levels = at % 16 ? _mm_srli_si128(halves[at / 16], 8) : halves[at / 16];
      store(wide + at, as_floats((Ints)WIDEST(cvtepu8_epi32)(levels)) * scale - zero * scale);
    }
  }
};

// The total of each of four vectors.
inline Quad quad_totals(Floats a, Floats b, Floats c, Floats d) {
  const Floats quads = totals_of_fours(a, b, c, d);
  Quad parts[LANES / QUAD], sum{};
  std::memcpy(parts, &quads, sizeof parts);
  for (Quad part : parts) sum += part;
  return sum;
}

// ROWS rows by a strip. It fetches as many weights from `ahead` as it reads.
inline void multiply(const float* const (&rows)[ROWS], const float* weights, const void* ahead, int64_t inputs,
                     Quad (&products)[ROWS][STRIP / QUAD]) {
  const char* line = static_cast<const char*>(ahead);
  for (int quad = 0; quad < STRIP / QUAD; ++quad, weights += QUAD * inputs) {
    Floats sums[ROWS][QUAD] = {};
    for (int64_t at = 0; at < inputs; at += LANES) {
#pragma GCC unroll 4
      for (int fetched = 0; fetched < QUAD * int(sizeof(Register)); fetched += LINE, line += LINE)
        __builtin_prefetch(line, 0, 2);
#pragma GCC unroll 24
      for (int each = 0; each < ROWS * QUAD; ++each) {
        auto& sum = sums[each / QUAD][each % QUAD];
        sum += load(rows[each / QUAD] + at) * load(weights + each % QUAD * inputs + at);
        asm("" : "+v"(sum));  // Or GCC copies every sum in every step.
      }
    }
#pragma GCC unroll 6
    for (int row = 0; row < ROWS; ++row) {
      const auto& [a, b, c, d] = sums[row];
      products[row][quad] = quad_totals(a, b, c, d);
    }
  }
}

template <typename Matrix>
struct Call {
  const Matrix& matrix;
  const Routing& routing;
  const float* rows;
  float* result;
  int64_t outputs;

  void operator()(int64_t job) const {
    float* wide = static_cast<float*>(alloca(Matrix::WIDENS * STRIP * matrix.inputs * sizeof(float) + LINE));
    wide += -reinterpret_cast<uintptr_t>(wide) % LINE / sizeof(float);
    const auto& groups = routing.groups;
    for (size_t index = 0; index < groups.size(); ++index) {
      const bool is_last = index + 1 == groups.size();
      const int64_t next_job = is_last ? (job + 1) % (outputs / STRIP) : job;
      const int64_t next_row = groups[is_last ? 0 : index + 1].expert * outputs + next_job * STRIP;
      run(groups[index], job * STRIP, next_row, wide);
    }
  }

 private:
  void run(const Group& group, int64_t column, int64_t next_row, float* wide) const {
    const int64_t inputs = matrix.inputs, stack_row = group.expert * outputs + column;
    const auto* weights = matrix.strip(stack_row, next_row, wide);
    const auto* ahead = Matrix::WIDENS ? weights : matrix.strip(next_row, 0, wide);
    const Pair* pairs = &routing.pairs[group.first_pair];
    Quad products[ROWS][STRIP / QUAD];
    for (int64_t first = 0; first < group.count; first += ROWS, ahead = weights) {
      const float* own[ROWS];
      for (int64_t row = 0, pair = first; row < ROWS; ++row, ++pair) {
        own[row] = rows + pairs[std::min(pair, group.count - 1)].source * inputs;
        if (pair + ROWS < group.count) prefetch(pairs[pair + ROWS], column);
      }
      multiply(own, weights, ahead, inputs, products);
      for (int64_t row = 0; row < std::min<int64_t>(ROWS, group.count - first); ++row) {
        const Pair& pair = pairs[first + row];
        float* to = result + pair.target * outputs + column;
        for (int quad = 0; quad < STRIP / QUAD; ++quad, to += QUAD)
          _mm_storeu_ps(to, products[row][quad] * pair.factor + (pair.is_first ? Quad{} : (Quad)_mm_loadu_ps(to)));
      }
    }
  }

  void prefetch(const Pair& pair, int64_t column) const {
    __builtin_prefetch(result + pair.target * outputs + column, 1);
    const int64_t count = std::min<int64_t>(matrix.inputs, 16 * LINE / sizeof(float));  // The processor does the rest.
    for (int64_t at = 0; at < count; at += LINE / sizeof(float))
      __builtin_prefetch(rows + pair.source * matrix.inputs + at);
  }
};

}  // namespace experts
