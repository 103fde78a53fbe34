// Append the rows of several sequences to their KV caches, and share out their attention among threads.
#pragma once
#include <memory>
#include <vector>

#include "decode_attention.h"
#include "prefill_attention.h"

namespace attention {

constexpr int FEWEST_INTEGER_QUERIES = 128;  // Converting the cache must pay for itself.

struct Job {
  Group group;
  std::unique_ptr<Partial[]> partials;
  std::unique_ptr<IntegerBlock[]> integer_blocks;

  // Allocates, which a thread of the pool must not.
  explicit Job(Group group) : group(group) {
    if (group.queries() <= FEW_QUERIES) partials.reset(new Partial[tasks() * group.queries()]);
    else if (group.call.in_integers && group.queries() >= FEWEST_INTEGER_QUERIES)
      integer_blocks.reset(new IntegerBlock[(group.segment.filled() + BLOCK - 1) / BLOCK]);
  }

  int64_t tasks() const {
    if (group.queries() <= FEW_QUERIES) return (group.segment.filled() + PART - 1) / PART;
    return (group.queries() + TILE - 1) / TILE;
  }

  void append() const {
    const Call& call = group.call;
    const Segment& segment = group.segment;
    const int64_t stride = call.kv_heads * HEAD_SIZE, from = segment.first_row * stride + group.kv_head * HEAD_SIZE;
    write_rows(call.words, call.keys + from, stride, segment.rows, call.key_cache + group.cached(segment.first_slot));
    write_rows(call.words, call.values + from, stride, segment.rows,
               call.value_cache + group.cached(segment.first_slot));
    for (int64_t slot = 0; integer_blocks && slot < segment.filled(); slot += BLOCK) {
      const int count = std::min<int64_t>(BLOCK, segment.filled() - slot);
      float keys[BLOCK * HEAD_SIZE], values[BLOCK * HEAD_SIZE];
      integer_blocks[slot / BLOCK].convert(in_floats(call.words, call.key_cache + group.cached(slot), count, keys),
                                           in_floats(call.words, call.value_cache + group.cached(slot), count, values),
                                           count);
    }
  }

  void run(int64_t task) const {
    if (partials) attend_to_part(group, task * PART, &partials[task * group.queries()]);
    else Tile(group, integer_blocks.get()).attend(task * TILE);
  }
};

// in_parallel(count, task) calls task(0) to task(count - 1).
template <typename InParallel>
void run(const Call& call, const Segment* segments, int64_t segment_count, InParallel in_parallel) {
  std::vector<Job> jobs;
  std::vector<std::pair<size_t, int64_t>> tasks;
  bool prefills = false;
  for (int64_t index = 0; index < segment_count * call.kv_heads; ++index) {
    const Job& job = jobs.emplace_back(Group{call, segments[index / call.kv_heads], index % call.kv_heads});
    for (int64_t task = 0; task < job.tasks(); ++task) tasks.emplace_back(index, task);
    prefills |= !job.partials;
  }
  if (prefills) in_parallel(jobs.size(), [&](size_t index) { jobs[index].append(); });
  else for (const Job& job : jobs) job.append();
  in_parallel(tasks.size(), [&](size_t index) { jobs[tasks[index].first].run(tasks[index].second); });
  for (const Job& job : jobs)
    if (job.partials) join_parts(job.group, job.partials.get());
}

}  // namespace attention
