// What the attention kernels work on.
#pragma once
#include "cache_rows.h"

namespace attention {

constexpr float HIDDEN_SCORE = -1e30f;  // Finite, because a whole block of keys can be hidden from a query.

struct Segment {
  int64_t lane, first_row, rows, first_slot, first_key_position;
  int64_t filled() const { return first_slot + rows; }
};

struct Call {
  const float *queries, *keys, *values;  // [rows, heads or kv_heads, HEAD_SIZE]
  float *key_cache, *value_cache;        // [lanes, kv_heads, capacity, words]
  const float *positions, *key_positions;
  float* context;  // As the queries.
  int64_t heads, kv_heads, capacity, words;
  float scale, window;  // The window is infinite if there is none.
  bool in_integers;
  const float* sinks;  // [heads], or null.
};

// One sequence's queries that share one KV head. They are numbered by row, then by head.
struct Group {
  const Call& call;
  const Segment& segment;
  int64_t kv_head;

  int64_t heads() const { return call.heads / call.kv_heads; }
  int64_t queries() const { return segment.rows * heads(); }
  int64_t row(int64_t query) const { return segment.first_row + query / heads(); }
  int64_t place(int64_t query) const {
    return (row(query) * call.heads + kv_head * heads() + query % heads()) * HEAD_SIZE;
  }
  int64_t cached(int64_t slot) const {
    return ((segment.lane * call.kv_heads + kv_head) * call.capacity + slot) * call.words;
  }
  const float* key_positions(int64_t slot) const { return call.key_positions + segment.first_key_position + slot; }

  // In base 2, which is what the softmax raises.
  float score_scale() const { return call.scale * float(M_LOG2E); }

  // The score of a key with no value, which every query of the head sees.
  float sink(int64_t query) const {
    return call.sinks ? call.sinks[kv_head * heads() + query % heads()] * float(M_LOG2E) : HIDDEN_SCORE;
  }

  Floats hiding(Floats scores, Floats positions, Floats key_positions) const {
    return (key_positions <= positions) & (key_positions > positions - call.window) ? scores : broadcast(HIDDEN_SCORE);
  }
};

}  // namespace attention
