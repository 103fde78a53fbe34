// Flash attention for many queries.
//
// Each lane of a vector holds one query, and keys and values are broadcast to all lanes. So the caches are read as they
// lie, softmax needs no sum across lanes, and the heads that share a KV head read it once.
#pragma once
#include <type_traits>

#include "attention_call.h"

namespace attention {

constexpr int BLOCK = 64;  // Keys between two updates of the softmax.
constexpr int VECTORS = 3, TILE = VECTORS * LANES;
constexpr int STRIP = LANES / 2;  // With VECTORS, as many sums as the registers hold.
// No sum overflows 32 bits: a score is at most the product of two norms, and a value has BLOCK terms.
constexpr float NORM = 32000, MOST_CHANCE = 8191, MOST_VALUE = 4095;

// A block's keys and values in 16 bits, paired along the axis that is summed.
struct IntegerBlock {
  int32_t keys[BLOCK][HEAD_SIZE / 2], values[BLOCK / 2][HEAD_SIZE];
  float key_step, value_step;
};

inline void convert(const float* keys, const float* values, int count, IntegerBlock& block) {
  typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
  float square_norm = 1e-30f;
  Floats peaks = broadcast(1e-30f);
  for (int key = 0; key < count; ++key) {
    Floats squares{};
    for (int at = key * HEAD_SIZE; at < (key + 1) * HEAD_SIZE; at += LANES) {
      squares += load(keys + at) * load(keys + at);
      peaks = larger(peaks, magnitude(load(values + at)));
    }
    square_norm = std::max(square_norm, total(squares));
  }
  if (count < BLOCK) block = {};
  block.key_step = std::sqrt(square_norm) / NORM, block.value_step = largest(peaks) / MOST_VALUE;
  const float key_factor = 1 / block.key_step, value_factor = 1 / block.value_step;
  for (int key = 0; key < count; ++key)
    for (int column = 0, at = key * HEAD_SIZE; column < HEAD_SIZE; column += LANES, at += LANES) {
      const Shorts narrow = __builtin_convertvector(rounded(load(keys + at) * key_factor), Shorts);
      std::memcpy(&block.keys[key][column / 2], &narrow, sizeof narrow);
      if (key % 2) continue;
      const Floats next = key + 1 < count ? load(values + at + HEAD_SIZE) : Floats{};
      const Ints pairs = paired(load(values + at) * value_factor, next * value_factor);
      std::memcpy(&block.values[key / 2][column], &pairs, sizeof pairs);
    }
}

// Calls take(row, vector, sums), which are over the steps of
// scalars[row x ROW_STRIDE + step x STEP_STRIDE] x vectors[step][vector].
template <int ROW_STRIDE, int STEP_STRIDE, typename Scalar, typename Vector, typename Take>
inline void multiply(const Scalar* scalars, int rows, int steps, const Vector (*vectors)[VECTORS], Take take) {
  for (int first = 0; first < rows; first += STRIP, scalars += STRIP * ROW_STRIDE) {
    Vector sums[STRIP * VECTORS] = {};
    for (int step = 0; step < steps; ++step)
#pragma GCC unroll 24
      for (int at = 0; at < STRIP * VECTORS; ++at) {
        const Vector scalar = broadcast(scalars[at / VECTORS * ROW_STRIDE + step * STEP_STRIDE]);
        sums[at] = add_products(sums[at], scalar, vectors[step][at % VECTORS]);
      }
#pragma GCC unroll 24
    for (int at = 0; at < STRIP * VECTORS; ++at) take(first + at / VECTORS, at % VECTORS, as_floats(sums[at]));
  }
}

template <bool INTEGERS>
class Tile {
  using Vector = std::conditional_t<INTEGERS, Ints, Floats>;
  static constexpr int PACKED = INTEGERS ? 2 : 1;

  const Group& group;
  const IntegerBlock* integer_blocks;
  Vector queries[HEAD_SIZE / PACKED][VECTORS], chances[BLOCK / PACKED][VECTORS];
  Floats scores[BLOCK][VECTORS], query_steps[VECTORS], positions[VECTORS];
  // Over the keys so far: the top score, the sum of 2^(score - top), and the values weighed likewise.
  Floats top[VECTORS], total[VECTORS] = {}, context[HEAD_SIZE][VECTORS] = {};

 public:
  Tile(const Group& group, const IntegerBlock* integer_blocks) : group(group), integer_blocks(integer_blocks) {}

  void attend(int64_t first_query) {
    for (int vector = 0; vector < VECTORS; ++vector) read_queries(vector, first_query + vector * LANES);
    const float earliest = positions[0][0], latest = positions[VECTORS - 1][LANES - 1], window = group.call.window;
    // Later slots hold later rows, or in a vision encoder rows at the same position.
    const int64_t last_query = std::min(first_query + TILE, group.queries()) - 1;
    int64_t end_slot = group.segment.first_slot + last_query / group.heads() + 1;
    if (*group.key_positions(group.segment.filled() - 1) <= latest) end_slot = group.segment.filled();
    for (int64_t slot = 0; slot < end_slot; slot += BLOCK) {
      const int count = std::min<int64_t>(BLOCK, end_slot - slot);
      const float* key_positions = group.key_positions(slot);
      int some_see = 0, all_see = 0;
      for (int key = 0; key < count; ++key) {
        some_see += (key_positions[key] <= latest) & (key_positions[key] > earliest - window);
        all_see += (key_positions[key] <= earliest) & (key_positions[key] > latest - window);
      }
      if (!some_see) continue;
      score(slot, count);
      if (all_see < BLOCK) hide(key_positions, count);
      add_values(slot, count);
    }
    for (int vector = 0; vector < VECTORS; ++vector) write_context(vector, first_query + vector * LANES);
  }

 private:
  // Spare lanes repeat the last query.
  void read_queries(int vector, int64_t first_query) {
    const float* rows[LANES];
    for (int lane = 0; lane < LANES; ++lane) {
      const int64_t query = std::min(first_query + lane, group.queries() - 1);
      rows[lane] = group.call.queries + group.place(query);
      positions[vector][lane] = group.call.positions[group.row(query)];
    }
    Floats columns[HEAD_SIZE / LANES][LANES], squares = broadcast(1e-30f);
    for (int at = 0; at < HEAD_SIZE / LANES; ++at) {
      for (int lane = 0; lane < LANES; ++lane) columns[at][lane] = load(rows[lane] + at * LANES);
      transpose(columns[at]);
      for (Floats column : columns[at]) squares += column * column;
    }
    const Floats step = INTEGERS ? WIDEST(sqrt_ps)(squares) / NORM : broadcast(1.0f), factor = 1 / step;
    for (int at = 0; at < HEAD_SIZE; at += PACKED) {
      const Floats* column = &columns[at / LANES][at % LANES];
      if constexpr (INTEGERS) queries[at / 2][vector] = paired(column[0] * factor, column[1] * factor);
      else queries[at][vector] = *column;
    }
    query_steps[vector] = step * group.score_scale();
    top[vector] = broadcast(HIDDEN_SCORE);
  }

  void write_context(int vector, int64_t first_query) const {
    const int count = std::clamp<int64_t>(group.queries() - first_query, 0, LANES);
    const Floats factor = 1 / total[vector];
    float* rows[LANES];
    for (int lane = 0; lane < count; ++lane) rows[lane] = group.call.context + group.place(first_query + lane);
    for (int column = 0; column < HEAD_SIZE; column += LANES) {
      Floats square[LANES];
      for (int at = 0; at < LANES; ++at) square[at] = context[column + at][vector] * factor;
      transpose(square);
      for (int lane = 0; lane < count; ++lane) store(rows[lane] + column, square[lane]);
    }
  }

  void score(int64_t slot, int count) {
    Floats steps[VECTORS];
    for (int vector = 0; vector < VECTORS; ++vector)
      steps[vector] = query_steps[vector] * (INTEGERS ? integer_blocks[slot / BLOCK].key_step : 1);
    const auto take = [&](int key, int vector, Floats sums) { scores[key][vector] = sums * steps[vector]; };
    if constexpr (INTEGERS) {
      multiply<HEAD_SIZE / 2, 1>(*integer_blocks[slot / BLOCK].keys, count, HEAD_SIZE / 2, queries, take);
    } else {
      const float* keys = group.call.key_cache + group.cached(slot);
      float padded[BLOCK * HEAD_SIZE];
      if (count % STRIP) {  // A whole strip is read, and the cache may end within it.
        std::fill_n(std::copy_n(keys, count * HEAD_SIZE, padded), (STRIP - count % STRIP) * HEAD_SIZE, 0.0f);
        keys = padded;
      }
      multiply<HEAD_SIZE, 1>(keys, count, HEAD_SIZE, queries, take);
    }
  }

  void hide(const float* key_positions, int count) {
    for (int key = 0; key < BLOCK; ++key) {
      const Floats key_position = broadcast(key < count ? key_positions[key] : INFINITY);
      for (int vector = 0; vector < VECTORS; ++vector)
        scores[key][vector] = group.hiding(scores[key][vector], positions[vector], key_position);
    }
  }

  // Chances are relative to the block's own top score, or in 16 bits an attention sink would round the rest to 0.
  void add_values(int64_t slot, int count) {
    Floats tops[VECTORS], totals[VECTORS] = {};
    std::copy_n(scores[0], VECTORS, tops);
    for (int key = 1; key < count; ++key)
      for (int vector = 0; vector < VECTORS; ++vector) tops[vector] = larger(tops[vector], scores[key][vector]);
    for (int key = 0; key < count; key += PACKED)
      for (int vector = 0; vector < VECTORS; ++vector) {
        const Floats chance = power_of_two(scores[key][vector] - tops[vector]);
        if constexpr (INTEGERS) {
          const Floats next = power_of_two(scores[key + 1][vector] - tops[vector]);
          totals[vector] += chance + next, chances[key / 2][vector] = paired(chance * MOST_CHANCE, next * MOST_CHANCE);
        } else {
          totals[vector] += chance, chances[key][vector] = chance;
        }
      }

    Floats earlier[VECTORS], later[VECTORS];
    for (int vector = 0; vector < VECTORS; ++vector) {
      const Floats new_top = larger(top[vector], tops[vector]);
      earlier[vector] = power_of_two(top[vector] - new_top), later[vector] = power_of_two(tops[vector] - new_top);
      top[vector] = new_top, total[vector] = total[vector] * earlier[vector] + totals[vector] * later[vector];
      if constexpr (INTEGERS) later[vector] *= integer_blocks[slot / BLOCK].value_step / MOST_CHANCE;
    }
    const auto take = [&](int column, int vector, Floats sums) {
      context[column][vector] = context[column][vector] * earlier[vector] + sums * later[vector];
    };
    if constexpr (INTEGERS)
      multiply<1, HEAD_SIZE>(*integer_blocks[slot / BLOCK].values, HEAD_SIZE, (count + 1) / 2, chances, take);
    else
      multiply<1, HEAD_SIZE>(group.call.value_cache + group.cached(slot), HEAD_SIZE, count, chances, take);
  }
};

}  // namespace attention
