// Decode attention for a whole batch, on a pool of token slots: store, attend in parts, and join the parts.

// A block a row.
extern "C" __global__ void store_keys(
    const Tables* given,
    const Element* keys,    // [rows, used]
    const Element* values,  // [rows, used]
    int layer, int layers, int width, int used
) {
    const Tables tables = *given;
    const Row row = tables.rows[blockIdx.x];
    Element* target = keys_of(tables, row, row.filled - 1, layer, layers, width);
    const Index source = (Index)blockIdx.x * used;
    for (int column = threadIdx.x * PACK; column < used; column += blockDim.x * PACK) {
        *(Pack*)(target + column) = *(const Pack*)(keys + source + column);
        *(Pack*)(target + width + column) = *(const Pack*)(values + source + column);
    }
}

constexpr int ATTENTION_THREADS = 128;
constexpr unsigned WHOLE_WARP = 0xffffffffu;
// A softmax starts from here. Unlike minus infinity, it can be taken from itself.
constexpr float LOWEST = -1e30f;

// A block takes one part of a row's keys, for HEADS query heads that share a KV head, so those read each key once.
// `lanes` neighbouring threads form a team, which reads a slot in one sweep: each has PACKS packs of the head.
// Each team keeps a running softmax of its own, in float32, and has several slots in flight to hide memory's latency.
// Parts take turns along the keys, so that they share the work evenly even if only a window is visible.
template <int HEADS, int PACKS>
__device__ inline void attend(
    const Tables* given,
    const Element* queries,  // [rows, heads, head_size]
    float* parts,            // [parts, heads, head_size + 2]: weighted values, the largest logit, the sum of weights
    int layer, int layers, int width, int heads, int kv_heads, int head_size, int lanes,
    float scale, float softcap, float sliding_window
) {
    constexpr int IN_FLIGHT = 4 / PACKS;
    const Tables tables = *given;
    // Heads are the fastest index of the grid, so blocks that run together read the same pages.
    const int group = heads / kv_heads, blocks_a_group = (group + HEADS - 1) / HEADS;
    const int part = blockIdx.y, row_index = tables.row_of_part[part];
    if (row_index < 0) return;
    const Row row = tables.rows[row_index];
    const int kv_head = blockIdx.x / blocks_a_group, in_group = blockIdx.x % blocks_a_group * HEADS;
    const int first_head = kv_head * group + in_group, own_heads = min(HEADS, group - in_group);
    const int lane = threadIdx.x % lanes, team = threadIdx.x / lanes, teams = ATTENTION_THREADS / lanes;

    float query[HEADS][PACKS * PACK], weighted[HEADS][PACKS * PACK], largest[HEADS], total[HEADS];
#pragma unroll
    for (int head = 0; head < HEADS; ++head) {
        largest[head] = LOWEST;
        total[head] = 0.0f;
#pragma unroll
        for (int pack = 0; pack < PACKS; ++pack) {
            const int column = (pack * lanes + lane) * PACK;
            Pack loaded = {};
            if (head < own_heads && column < head_size) {
                loaded = *(const Pack*)(queries + ((Index)row_index * heads + first_head + head) * head_size + column);
            }
#pragma unroll
            for (int item = 0; item < PACK; ++item) {
                query[head][pack * PACK + item] = loaded[item] * scale;
                weighted[head][pack * PACK + item] = 0.0f;
            }
        }
    }

    const int turn = teams * IN_FLIGHT;
    for (int start = (part - row.first_part) * turn; start < row.filled; start += row.parts * turn) {
        // These loads wait for no branch and no other load. A slot past the end repeats the last, and is not visible.
        const Element* source[IN_FLIGHT];
        bool visible[IN_FLIGHT], any_visible = false;
#pragma unroll
        for (int each = 0; each < IN_FLIGHT; ++each) {
            const int wanted = start + each * teams + team, slot = min(wanted, row.filled - 1);
            source[each] = keys_of(tables, row, slot, layer, layers, width) + kv_head * head_size;
            const float key_position = tables.key_positions[row.first_key + slot];
            visible[each] = (wanted == slot) & sees(row.position, key_position, sliding_window);
            any_visible |= visible[each];
        }
        if (!__any_sync(WHOLE_WARP, any_visible)) continue;

        Pack keys[IN_FLIGHT][PACKS] = {}, values[IN_FLIGHT][PACKS] = {};
#pragma unroll
        for (int each = 0; each < IN_FLIGHT; ++each) {
#pragma unroll
            for (int pack = 0; pack < PACKS; ++pack) {
                const int column = (pack * lanes + lane) * PACK;
                if (visible[each] && column < head_size) {
                    keys[each][pack] = *(const Pack*)(source[each] + column);
                    values[each][pack] = *(const Pack*)(source[each] + width + column);
                }
            }
        }

        float logits[HEADS][IN_FLIGHT] = {};
#pragma unroll
        for (int each = 0; each < IN_FLIGHT; ++each) {
#pragma unroll
            for (int item = 0; item < PACKS * PACK; ++item) {
                const float key = keys[each][item / PACK][item % PACK];
#pragma unroll
                for (int head = 0; head < HEADS; ++head) logits[head][each] += query[head][item] * key;
            }
        }
        for (int distance = lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
            for (int index = 0; index < HEADS * IN_FLIGHT; ++index) {
                float& logit = logits[index / IN_FLIGHT][index % IN_FLIGHT];
                logit += __shfl_xor_sync(WHOLE_WARP, logit, distance);
            }
        }

#pragma unroll
        for (int head = 0; head < HEADS; ++head) {
            float peak = largest[head];
#pragma unroll
            for (int each = 0; each < IN_FLIGHT; ++each) {
                logits[head][each] = visible[each] ? capped(logits[head][each], softcap) : minus_infinity();
                peak = fmaxf(peak, logits[head][each]);
            }
            const float fading = __expf(largest[head] - peak);
            largest[head] = peak;
            total[head] *= fading;
#pragma unroll
            for (int item = 0; item < PACKS * PACK; ++item) weighted[head][item] *= fading;
#pragma unroll
            for (int each = 0; each < IN_FLIGHT; ++each) {
                const float weight = __expf(logits[head][each] - peak);
                total[head] += weight;
#pragma unroll
                for (int item = 0; item < PACKS * PACK; ++item) {
                    weighted[head][item] += weight * values[each][item / PACK][item % PACK];
                }
            }
        }
    }

    // Join the teams, a head at a time.
    __shared__ float team_largest[ATTENTION_THREADS], team_total[ATTENTION_THREADS];
    __shared__ float team_weighted[ATTENTION_THREADS * PACKS * PACK];
    const int stride = lanes * PACKS * PACK;
#pragma unroll
    for (int head = 0; head < HEADS; ++head) {
        if (head >= own_heads) break;
        if (lane == 0) team_largest[team] = largest[head];
        __syncthreads();
        float peak = LOWEST;
        for (int other = 0; other < teams; ++other) peak = fmaxf(peak, team_largest[other]);
        const float fading = __expf(largest[head] - peak);
        if (lane == 0) team_total[team] = total[head] * fading;
#pragma unroll
        for (int item = 0; item < PACKS * PACK; ++item) {
            const int column = (item / PACK * lanes + lane) * PACK + item % PACK;
            team_weighted[team * stride + column] = weighted[head][item] * fading;
        }
        __syncthreads();
        float* result = parts + ((Index)part * heads + first_head + head) * (head_size + 2);
        for (int column = threadIdx.x; column < head_size; column += ATTENTION_THREADS) {
            float sum = 0.0f;
            for (int other = 0; other < teams; ++other) sum += team_weighted[other * stride + column];
            result[column] = sum;
        }
        if (threadIdx.x == 0) {
            float sum = 0.0f;
            for (int other = 0; other < teams; ++other) sum += team_total[other];
            result[head_size] = peak;
            result[head_size + 1] = sum;
        }
        // No barrier here: the next head writes only team_largest before its first one.
    }
}

#define ATTEND(HEADS, PACKS)                                                                                     \
    extern "C" __global__ void __launch_bounds__(ATTENTION_THREADS) attend_##HEADS##_##PACKS(                    \
        const Tables* tables, const Element* queries, float* parts, int layer, int layers, int width, int heads, \
        int kv_heads, int head_size, int lanes, float scale, float softcap, float sliding_window                 \
    ) {                                                                                                          \
        attend<HEADS, PACKS>(                                                                                    \
            tables, queries, parts, layer, layers, width, heads, kv_heads, head_size, lanes, scale, softcap,     \
            sliding_window                                                                                       \
        );                                                                                                       \
    }
ATTEND(1, 1)
ATTEND(2, 1)
ATTEND(4, 1)
ATTEND(2, 2)  // for heads wider than 256

// A block a row and head. A sink is one more logit, whose value is zero.
extern "C" __global__ void join_parts(
    const Tables* tables,
    const float* parts,
    const float* sinks,  // [heads], or null
    Element* context,    // [rows, heads, head_size]
    int head_size
) {
    const Row row = tables->rows[blockIdx.x];
    const int head = blockIdx.y, heads = gridDim.y, stride = heads * (head_size + 2);
    const float* own = parts + (Index)row.first_part * stride + head * (head_size + 2);
    const float sink = sinks ? sinks[head] : minus_infinity();
    float peak = sink;
#pragma unroll 8
    for (int part = 0; part < row.parts; ++part) peak = fmaxf(peak, own[part * stride + head_size]);
    for (int column = threadIdx.x; column < head_size; column += blockDim.x) {
        float sum = 0.0f, total = __expf(sink - peak);
#pragma unroll 8
        for (int part = 0; part < row.parts; ++part) {
            const float* result = own + part * stride;
            const float fading = __expf(result[head_size] - peak);
            sum += result[column] * fading;
            total += result[head_size + 1] * fading;
        }
        context[((Index)blockIdx.x * heads + head) * head_size + column] = from_float(sum / total);
    }
}
