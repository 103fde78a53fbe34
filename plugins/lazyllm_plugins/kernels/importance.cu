// Attention probabilities of a few query rows on their cached keys, in fp32, for a batch of sequences.

// The rows whose probabilities are averaged. They have the same `filled`.
struct Window {
    int first_row, rows;
    Index first_logit;  // of its [heads, rows, filled]
    Index first_score;  // of its [heads, filled]
};

// A thread a slot, window and KV head: the key is fetched once for its whole group of query heads, and not if hidden.
extern "C" __global__ void attention_logits(
    const Tables* given,
    const Window* windows,
    const Element* queries,  // [rows, heads, head_size]
    float* logits,
    int blocks_a_window, int width, int heads, int head_size,
    float scale, float softcap, float sliding_window
) {
    const Tables tables = *given;
    const Window window = windows[blockIdx.x / blocks_a_window];
    const Row first = tables.rows[window.first_row];
    const int slot = blockIdx.x % blocks_a_window * blockDim.x + threadIdx.x;
    if (slot >= first.filled) return;
    const int kv_head = blockIdx.y, group = heads / gridDim.y;
    const Pack* key = (const Pack*)(keys_of(tables, first, slot, 0, 1, width) + kv_head * head_size);
    const float key_position = tables.key_positions[first.first_key + slot];

    for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        for (int row = 0; row < window.rows; ++row) {
            float logit = minus_infinity();
            if (sees(tables.rows[window.first_row + row].position, key_position, sliding_window)) {
                const Pack* query = (const Pack*)(queries + ((Index)(window.first_row + row) * heads + head) * head_size);
                float product = 0.0f;
                for (int pack = 0; pack < head_size / PACK; ++pack) {
                    const Pack left = query[pack], right = key[pack];
#pragma unroll
                    for (int item = 0; item < PACK; ++item) product += left[item] * right[item];
                }
                logit = capped(product * scale, softcap);
            }
            logits[window.first_logit + ((Index)head * window.rows + row) * first.filled + slot] = logit;
        }
    }
}

template <bool MAXIMUM>
__device__ float reduce_block(float value) {
    __shared__ float partial[MAX_THREADS];
    partial[threadIdx.x] = value;
    __syncthreads();
    for (unsigned stride = blockDim.x / 2; stride > 0; stride /= 2) {
        if (threadIdx.x < stride) {
            const float own = partial[threadIdx.x], other = partial[threadIdx.x + stride];
            partial[threadIdx.x] = MAXIMUM ? fmaxf(own, other) : own + other;
        }
        __syncthreads();
    }
    const float result = partial[0];
    __syncthreads();  // The next call overwrites partial[0].
    return result;
}

// A block a window and head: softmax over each row, then the mean of the rows.
extern "C" __global__ void __launch_bounds__(MAX_THREADS) mean_softmax(
    const Tables* tables,
    const Window* windows,
    const float* logits,
    const float* sinks,  // [heads], or null
    float* scores
) {
    const Window window = windows[blockIdx.x];
    const int head = blockIdx.y, filled = tables->rows[window.first_row].filled;
    const float sink = sinks ? sinks[head] : minus_infinity();
    float* own_scores = scores + window.first_score + (Index)head * filled;
    for (int row = 0; row < window.rows; ++row) {
        const float* own = logits + window.first_logit + ((Index)head * window.rows + row) * filled;
        float largest = sink, total = 0.0f;
        for (int slot = threadIdx.x; slot < filled; slot += blockDim.x) largest = fmaxf(largest, own[slot]);
        largest = reduce_block<true>(largest);
        for (int slot = threadIdx.x; slot < filled; slot += blockDim.x) total += expf(own[slot] - largest);
        const float weight = 1.0f / ((reduce_block<false>(total) + expf(sink - largest)) * window.rows);
        for (int slot = threadIdx.x; slot < filled; slot += blockDim.x) {
            own_scores[slot] = (row ? own_scores[slot] : 0.0f) + expf(own[slot] - largest) * weight;
        }
    }
}
