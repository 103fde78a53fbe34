// Flash attention for many queries.
//
// Each lane of a vector holds one query, and keys and values are broadcast to all lanes. So the caches are read as they
// lie, softmax needs no sum across lanes, and the heads that share a KV head read it once.
#pragma once
#include <type_traits>

#include "integer_block.h"

namespace attention {

constexpr int VECTORS = 3, TILE = VECTORS * LANES;
constexpr int STRIP = LANES / 2;  // With VECTORS, as many sums as the registers hold.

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

// With `integer_blocks`, each of a block's two products is in integers where that is precise enough.
class Tile {
  const Group& group;
  const IntegerBlock* integer_blocks;
  Floats queries[HEAD_SIZE][VECTORS], scores[BLOCK][VECTORS], query_steps[VECTORS], positions[VECTORS];
  Ints integer_queries[HEAD_SIZE / 2][VECTORS];
  float largest_query_step = 0;
  // Over the keys so far: the top score, the sum of 2^(score - top), and the values weighed likewise.
  Floats top[VECTORS], total[VECTORS], context[HEAD_SIZE][VECTORS] = {};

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
      const IntegerBlock* block = integer_blocks ? &integer_blocks[slot / BLOCK] : nullptr;
      if (block && block->scores_precisely(largest_query_step)) score_in_integers(*block, count);
      else score(slot, count);
      if (all_see < BLOCK) hide(key_positions, count);
      if (block && block->has_precise_values) add_values<true>(slot, count);
      else add_values<false>(slot, count);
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
      top[vector][lane] = group.sink(query);
    }
    Floats columns[HEAD_SIZE / LANES][LANES], squares = broadcast(1e-30f);
    for (int at = 0; at < HEAD_SIZE / LANES; ++at) {
      for (int lane = 0; lane < LANES; ++lane) columns[at][lane] = load(rows[lane] + at * LANES);
      transpose(columns[at]);
      for (Floats column : columns[at]) squares += column * column;
    }
    for (int at = 0; at < HEAD_SIZE; ++at) queries[at][vector] = columns[at / LANES][at % LANES];
    total[vector] = broadcast(group.call.sinks ? 1.0f : 0.0f);
    if (!integer_blocks) return;
    const Floats step = WIDEST(sqrt_ps)(squares) / NORM, factor = 1 / step;
    for (int at = 0; at < HEAD_SIZE; at += 2)
      integer_queries[at / 2][vector] = paired(queries[at][vector] * factor, queries[at + 1][vector] * factor);
    query_steps[vector] = step * group.score_scale();
    largest_query_step = std::max(largest_query_step, largest(query_steps[vector]));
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
    const float* keys = group.call.key_cache + group.cached(slot);
    float room[BLOCK * HEAD_SIZE];
    // A whole strip is read, and the cache may end within it.
    if (count % STRIP || group.call.words != InFloats::WORDS) {
      read_rows(group.call.words, keys, count, room), keys = room;
      std::fill_n(room + count * HEAD_SIZE, (STRIP - count % STRIP) % STRIP * HEAD_SIZE, 0.0f);
    }
    const float scale = group.score_scale();
    const auto take = [&](int key, int vector, Floats sums) { scores[key][vector] = sums * scale; };
    multiply<HEAD_SIZE, 1>(keys, count, HEAD_SIZE, queries, take);
  }

  void score_in_integers(const IntegerBlock& block, int count) {
    Floats steps[VECTORS];
    for (int vector = 0; vector < VECTORS; ++vector) steps[vector] = query_steps[vector] * block.key_step;
    const auto take = [&](int key, int vector, Floats sums) { scores[key][vector] = sums * steps[vector]; };
    multiply<HEAD_SIZE / 2, 1>(*block.keys, count, HEAD_SIZE / 2, integer_queries, take);
  }

  void hide(const float* key_positions, int count) {
    for (int key = 0; key < BLOCK; ++key) {
      const Floats key_position = broadcast(key < count ? key_positions[key] : INFINITY);
      for (int vector = 0; vector < VECTORS; ++vector)
        scores[key][vector] = group.hiding(scores[key][vector], positions[vector], key_position);
    }
  }

  // Chances are relative to the block's own top score, or in 16 bits an attention sink would round the rest to 0.
  template <bool INTEGERS>
  void add_values(int64_t slot, int count) {
    constexpr int PACKED = INTEGERS ? 2 : 1;
    std::conditional_t<INTEGERS, Ints, Floats> chances[BLOCK / PACKED][VECTORS];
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
      if constexpr (INTEGERS) later[vector] *= 1 / MOST_CHANCE;
    }
    const auto take = [&](int column, int vector, Floats sums) {
      if constexpr (INTEGERS) sums *= integer_blocks[slot / BLOCK].value_steps[column];
      context[column][vector] = context[column][vector] * earlier[vector] + sums * later[vector];
    };
    if constexpr (INTEGERS) {
      multiply<1, HEAD_SIZE>(*integer_blocks[slot / BLOCK].values, HEAD_SIZE, (count + 1) / 2, chances, take);
    } else {
      float room[BLOCK * HEAD_SIZE];
      const float* values = in_floats(group.call.words, group.call.value_cache + group.cached(slot), count, room);
      multiply<1, HEAD_SIZE>(values, HEAD_SIZE, count, chances, take);
    }
  }
};

}  // namespace attention
