// Attention's operator, and what Python calls to use a cache's rows.
#pragma once
#include "attention.h"
#include "custom_operator.h"
#include "importance.h"

// It appends to its inputs, the caches. `settings` is the scale, the window, whether to use integers, and any sinks.
void attend(ort::Context context) {
  const auto input = [&](size_t index) { return context.input<float>(index); };
  const auto queries = input(0), keys = input(1), values = input(2), key_cache = input(3), value_cache = input(4);
  const auto positions = input(5), key_positions = input(6), settings = input(7);
  const auto segments = context.input<attention::Segment>(8);
  const ort::Shape& cache = key_cache.shape;
  require(cache.size() == 4 && value_cache.shape == cache && attention::is_a_form(cache[3]) && keys.size() > 0);
  require(keys.size() == positions.size() * cache[1] * HEAD_SIZE && values.size() == keys.size());
  require(queries.size() > 0 && queries.size() % keys.size() == 0);
  const int64_t heads = queries.size() / keys.size() * cache[1];
  require(settings.size() == 3 || settings.size() == 3 + heads);
  require(segments.shape.size() == 2 && segments.shape[1] * sizeof(int64_t) == sizeof(attention::Segment));
  for (int64_t index = 0; index < segments.shape[0]; ++index) {
    const attention::Segment& each = segments.data[index];
    require(std::min({each.lane, each.first_row, each.rows - 1, each.first_slot, each.first_key_position}) >= 0);
    require(each.lane < cache[0] && each.filled() <= cache[2] && each.first_row + each.rows <= positions.size());
    require(each.first_key_position + each.filled() <= key_positions.size());
  }
  const attention::Call call{
      queries.data, keys.data, values.data, key_cache.data, value_cache.data, positions.data, key_positions.data,
      context.output<float>(0, queries.shape), heads, cache[1], cache[2], cache[3],
      settings.data[0], settings.data[1] ? settings.data[1] : INFINITY, settings.data[2] != 0,
      settings.size() > 3 ? settings.data + 3 : nullptr};
  attention::run(call, segments.data, segments.shape[0], context);
}

EXPORTED void write_rows(int64_t words, const float* from, int64_t count, float* rows) {
  attention::write_rows(words, from, HEAD_SIZE, count, rows);
}

EXPORTED void read_rows(int64_t words, const float* rows, int64_t count, float* to) {
  attention::read_rows(words, rows, count, to);
}

// `sizes` are the rows, heads, KV heads, capacity, words and filled slots. `sinks` may be null.
EXPORTED void importance(const int64_t* sizes, const float* queries, const float* positions, float* keys,
                         const float* key_positions, float scale, float window, const float* sinks, float* means) {
  const attention::Call call{queries, nullptr, nullptr, keys, nullptr, positions, key_positions, nullptr, sizes[1],
                             sizes[2], sizes[3], sizes[4], scale, window ? window : INFINITY, false, sinks};
  attention::importance(call, {0, 0, sizes[0], sizes[5] - sizes[0], 0}, means);
}
