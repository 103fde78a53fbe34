// Attention for a few queries, where reading the cache is the cost. Threads share out its keys in parts.
#pragma once
#include <type_traits>

#include "attention_call.h"

namespace attention {

constexpr int FEW_QUERIES = 16, PART = 256;
constexpr int TOGETHER = 4;  // Queries that share the widening of a row.

// One query's, over one part: the top score, the sum of 2^(score - top), and the values weighed likewise.
struct Partial {
  float top, total;
  Floats context[HEAD_VECTORS];
};

using PartScores = Floats[PART / LANES];

// Up to PART of a group's keys, for up to TOGETHER of its queries.
struct Part {
  const Group& group;
  int64_t first_slot, first_query;

  int count() const { return std::min<int64_t>(PART, group.segment.filled() - first_slot); }
  int strips() const { return (count() + LANES - 1) / LANES; }

  // In base 2. Past `count` they are hidden.
  void score(PartScores* scores) const {
    dispatch([&](auto form, auto queries) { score_as<decltype(form), queries>(scores); });
    PartScores key_positions;
    key_positions[strips() - 1] = broadcast(INFINITY);
    std::memcpy(key_positions, group.key_positions(first_slot), count() * sizeof(float));
    for (int query = 0; query < queries(); ++query) {
      const Floats position = broadcast(group.call.positions[group.row(first_query + query)]);
      for (int strip = 0; strip < strips(); ++strip)
        scores[query][strip] = group.hiding(scores[query][strip], position, key_positions[strip]);
    }
  }

  void attend(Partial* partials) const {
    PartScores scores[TOGETHER];
    score(scores);
    for (int query = 0; query < queries(); ++query) {
      Floats *own = scores[query], tops = broadcast(HIDDEN_SCORE), sums{};
      for (int strip = 0; strip < strips(); ++strip) tops = larger(tops, own[strip]);
      const float top = largest(tops);
      for (int strip = 0; strip < strips(); ++strip) sums += own[strip] = power_of_two(own[strip] - top);
      partials[query].top = top, partials[query].total = total(sums);
    }
    dispatch([&](auto form, auto queries) { weigh_values<decltype(form), queries>(scores, partials); });
  }

  int queries() const { return std::min<int64_t>(TOGETHER, group.queries() - first_query); }

 private:
  template <int QUERIES = TOGETHER, typename Use>
  void dispatch(Use use) const {
    if (queries() == QUERIES)
      with_form(group.call.words, [&](auto form) { use(form, std::integral_constant<int, QUERIES>{}); });
    else if constexpr (QUERIES > 1) dispatch<QUERIES - 1>(use);
  }

  template <typename Form, int QUERIES>
  void score_as(PartScores* scores) const {
    constexpr int LINE = 16;
    const Call& call = group.call;
    const float *keys = call.key_cache + group.cached(first_slot), *rows[QUERIES];
    const float* values = call.value_cache ? call.value_cache + group.cached(first_slot) : keys;
    for (int query = 0; query < QUERIES; ++query) rows[query] = call.queries + group.place(first_query + query);
    const int last = count() - 1;
    for (int strip = 0; strip < strips(); ++strip) {
      Floats products[QUERIES][LANES];
#pragma GCC unroll 1
      for (int lane = 0, key = strip * LANES; lane < LANES; lane += 2, key += 2) {
        for (int at = 0; at < 2 * Form::WORDS; at += LINE) {  // The processor's own prefetching stops at each page.
          __builtin_prefetch(values + key * Form::WORDS + at, 0, 2);
          __builtin_prefetch(keys + key * Form::WORDS + at + 32 * LINE, 0, 2);
        }
        const float *one = keys + std::min(key, last) * Form::WORDS,
                    *other = keys + std::min(key + 1, last) * Form::WORDS;
        Floats sums[QUERIES][2] = {};
#pragma GCC unroll 8
        for (int column = 0; column < HEAD_SIZE; column += LANES) {
          const Floats first = Form::read(one, column), second = Form::read(other, column);
          for (int query = 0; query < QUERIES; ++query)
            sums[query][0] += load(rows[query] + column) * first, sums[query][1] += load(rows[query] + column) * second;
        }
        for (int query = 0; query < QUERIES; ++query) std::copy_n(sums[query], 2, products[query] + lane);
      }
      for (int query = 0; query < QUERIES; ++query)
        scores[query][strip] = totals(products[query]) * group.score_scale();
    }
  }

  template <typename Form, int QUERIES>
  void weigh_values(const PartScores* chances, Partial* partials) const {
    // As many vectors of channels as the registers hold sums for.
    constexpr int WIDTH = QUERIES <= 2 && HEAD_VECTORS % 4 == 0 ? 4 : HEAD_VECTORS % 2 ? 1 : 2;
    const float* values = group.call.value_cache + group.cached(first_slot);
    const int keys = count();
#pragma GCC unroll 1
    for (int first = 0; first < HEAD_VECTORS; first += WIDTH) {
      Floats context[QUERIES][WIDTH] = {};
      for (int key = 0; key < keys; ++key)
#pragma GCC unroll 4
        for (int at = 0; at < WIDTH; ++at) {
          const Floats value = Form::read(values + key * Form::WORDS, (first + at) * LANES);
          for (int query = 0; query < QUERIES; ++query)
            context[query][at] += reinterpret_cast<const float*>(chances[query])[key] * value;
        }
      for (int query = 0; query < QUERIES; ++query) std::copy_n(context[query], WIDTH, partials[query].context + first);
    }
  }
};

// Writes one for each of the group's queries.
inline void attend_to_part(const Group& group, int64_t first_slot, Partial* partials) {
  for (int64_t query = 0; query < group.queries(); query += TOGETHER)
    Part{group, first_slot, query}.attend(partials + query);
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
