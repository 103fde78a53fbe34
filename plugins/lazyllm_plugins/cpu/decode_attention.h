// Attention for a few queries, where reading the cache is the cost. Threads share out its keys in parts.
#pragma once
#include "attention_call.h"

namespace attention {

constexpr int FEW_QUERIES = 16, PART = 256, HEAD_VECTORS = HEAD_SIZE / LANES;

// One query's, over one part: the top score, the sum of 2^(score - top), and the values weighed likewise.
struct Partial {
  float top, total;
  Floats context[HEAD_VECTORS];
};

// The processor's own prefetching stops at the end of each page.
inline void prefetch_strip(const float* strip, int64_t query, int64_t queries) {
  constexpr int LINE = 16;
  for (int64_t at = query * LINE; at < LANES * HEAD_SIZE; at += queries * LINE) __builtin_prefetch(strip + at, 0, 2);
}

// Writes one for each of the group's queries.
inline void attend_to_part(const Group& group, int64_t first_slot, Partial* partials) {
  const Call& call = group.call;
  const int count = std::min<int64_t>(PART, group.segment.filled() - first_slot), queries = group.queries();
  const float *keys = call.key_cache + group.cached(first_slot), *values = call.value_cache + group.cached(first_slot);
  const int strips = (count + LANES - 1) / LANES;
  Floats scores[FEW_QUERIES][PART / LANES], key_positions[PART / LANES];
  std::fill_n(key_positions, strips, broadcast(INFINITY));
  std::memcpy(key_positions, group.key_positions(first_slot), count * sizeof(float));
  const float* rows[FEW_QUERIES];
  for (int query = 0; query < queries; ++query) rows[query] = call.queries + group.place(query);

  for (int strip = 0; strip < strips; ++strip)
    for (int query = 0; query < queries; ++query) {
      prefetch_strip(values + strip * LANES * HEAD_SIZE, query, queries);
      prefetch_strip(keys + (strip + 1) * LANES * HEAD_SIZE, query, queries);
      Floats products[LANES] = {};
      for (int lane = 0; lane < LANES; ++lane) {
        const float* key = keys + std::min(strip * LANES + lane, count - 1) * HEAD_SIZE;
        for (int at = 0; at < HEAD_SIZE; at += LANES) products[lane] += load(rows[query] + at) * load(key + at);
      }
      scores[query][strip] = totals(products) * group.score_scale();
    }

  for (int query = 0; query < queries; ++query) {
    const Floats position = broadcast(call.positions[group.row(query)]);
    Floats *own = scores[query], tops = broadcast(HIDDEN_SCORE), sums{}, context[HEAD_VECTORS] = {};
    for (int strip = 0; strip < strips; ++strip)
      tops = larger(tops, own[strip] = group.hiding(own[strip], position, key_positions[strip]));
    const float top = largest(tops);
    for (int strip = 0; strip < strips; ++strip) sums += own[strip] = power_of_two(own[strip] - top);
    for (int key = 0; key < count; ++key)
      for (int at = 0; at < HEAD_VECTORS; ++at)
        context[at] += own[key / LANES][key % LANES] * load(values + key * HEAD_SIZE + at * LANES);
    partials[query].top = top, partials[query].total = total(sums);
    std::copy_n(context, HEAD_VECTORS, partials[query].context);
  }
}

// `partials` is [parts, queries].
inline void join_parts(const Group& group, const Partial* partials) {
  const int64_t queries = group.queries(), end = (group.segment.filled() + PART - 1) / PART * queries;
  for (int64_t query = 0; query < queries; ++query) {
    float top = group.sink(query);
    Floats sums{}, context[HEAD_VECTORS] = {};
    for (int64_t part = query; part < end; part += queries) top = std::max(top, partials[part].top);
    if (group.call.sinks) sums = power_of_two(broadcast(group.sink(query) - top));
    for (int64_t part = query; part < end; part += queries) {
      const Floats weight = power_of_two(broadcast(partials[part].top - top));
      sums += weight * partials[part].total;
      for (int at = 0; at < HEAD_VECTORS; ++at) context[at] += weight * partials[part].context[at];
    }
    for (int at = 0; at < HEAD_VECTORS; ++at)
      store(group.call.context + group.place(query) + at * LANES, context[at] / sums);
  }
}

}  // namespace attention
