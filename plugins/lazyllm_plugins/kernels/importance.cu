// Attention probabilities of the last few query rows on the cached keys, in fp32.

// Head sizes are multiples of 16, so a row loads in whole packs.
constexpr int PACK = 8;
struct alignas(16) Pack { Element items[PACK]; };

// A thread a slot and KV head: the key is fetched once for its whole group of query heads, and not at all if hidden.
extern "C" __global__ void attention_logits(
    const Element* queries,      // [window, heads, head_size]
    const float* positions,      // [window]
    const Element* key_cache,    // [kv_heads, capacity, head_size]
    const float* key_positions,  // [filled]
    float* logits,               // [heads, window, filled]
    int window, int heads, int capacity, int head_size, int filled,
    float scale, float softcap, float sliding_window  // 0 for no cap, or no window
) {
    const int slot = blockIdx.x * blockDim.x + threadIdx.x;
    if (slot >= filled) return;
    const int kv_head = blockIdx.y, group = heads / gridDim.y;
    const Pack* key = (const Pack*)(key_cache + ((Index)kv_head * capacity + slot) * head_size);

    for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        for (int row = 0; row < window; ++row) {
            float logit = minus_infinity();
            const float distance = positions[row] - key_positions[slot];
            if (distance >= 0.0f && (sliding_window == 0.0f || distance < sliding_window)) {
                const Pack* query = (const Pack*)(queries + ((Index)row * heads + head) * head_size);
                float product = 0.0f;
                for (int pack = 0; pack < head_size / PACK; ++pack) {
                    const Pack left = query[pack], right = key[pack];
                    for (int item = 0; item < PACK; ++item) {
                        product += to_float(left.items[item]) * to_float(right.items[item]);
                    }
                }
                logit = softcap == 0.0f ? product * scale : softcap * tanhf(product * scale / softcap);
            }
            logits[((Index)head * window + row) * filled + slot] = logit;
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

// A block a head: softmax over each row, then the mean of the rows.
extern "C" __global__ void __launch_bounds__(MAX_THREADS) mean_softmax(
    const float* logits,  // [heads, window, filled]
    float* scores,        // [heads, filled]
    int window, int filled
) {
    float* own_scores = scores + (Index)blockIdx.x * filled;
    for (int row = 0; row < window; ++row) {
        const float* own = logits + ((Index)blockIdx.x * window + row) * filled;
        float largest = minus_infinity(), total = 0.0f;
        for (int slot = threadIdx.x; slot < filled; slot += blockDim.x) largest = fmaxf(largest, own[slot]);
        largest = reduce_block<true>(largest);
        for (int slot = threadIdx.x; slot < filled; slot += blockDim.x) total += expf(own[slot] - largest);
        const float weight = 1.0f / (reduce_block<false>(total) * window);
        for (int slot = threadIdx.x; slot < filled; slot += blockDim.x) {
            own_scores[slot] = (row ? own_scores[slot] : 0.0f) + expf(own[slot] - largest) * weight;
        }
    }
}
