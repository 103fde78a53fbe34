// Each head's attention on each slot, averaged over a segment's rows. It reads the keys as they lie.
#pragma once
#include <vector>

#include "decode_attention.h"

namespace attention {

// `means` is [heads, filled], and starts as zeros.
inline void importance(const Call& call, const Segment& segment, float* means) {
  const int64_t filled = segment.filled(), strips = (filled + LANES - 1) / LANES;
  std::vector<Floats> scores(TOGETHER * strips);
  for (int64_t kv_head = 0; kv_head < call.kv_heads; ++kv_head) {
    const Group group{call, segment, kv_head};
    for (int64_t first_query = 0; first_query < group.queries(); first_query += TOGETHER) {
      const int queries = Part{group, 0, first_query}.queries();
      for (int64_t slot = 0; slot < filled; slot += PART) {
        const Part part{group, slot, first_query};
        PartScores found[TOGETHER];
        part.score(found);
        for (int query = 0; query < queries; ++query)
          std::copy_n(found[query], part.strips(), &scores[query * strips + slot / LANES]);
      }
      for (int query = 0; query < queries; ++query) {
        const float sink = group.sink(first_query + query);
        Floats *own = &scores[query * strips], tops = broadcast(sink), sums{};
        for (int64_t strip = 0; strip < strips; ++strip) tops = larger(tops, own[strip]);
        const float top = largest(tops);
        for (int64_t strip = 0; strip < strips; ++strip) sums += own[strip] = power_of_two(own[strip] - top);
        const float factor = 1 / ((total(sums) + std::exp2(sink - top)) * segment.rows);
        float* to = means + (kv_head * group.heads() + (first_query + query) % group.heads()) * filled;
        for (int64_t slot = 0; slot < filled; ++slot) to[slot] += reinterpret_cast<const float*>(own)[slot] * factor;
      }
    }
  }
}

}  // namespace attention
