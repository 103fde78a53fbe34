// The indices of the k largest values, rising. Ties go to the lower index, and NaN counts as minus infinity.
// TensorRT's own TopK stops at k = 3,840.

// An unsigned number that sorts as the float does.
__device__ inline unsigned sort_key(float value) {
    if (value != value) value = minus_infinity();
    if (value == 0.0f) return 0x80000000u;  // -0 ties with +0
    const unsigned bits = __float_as_uint(value);
    return bits & 0x80000000u ? ~bits : bits | 0x80000000u;
}

// The sum of `value` over the threads before this one.
__device__ int sum_before(int value) {
    __shared__ int sums[MAX_THREADS];
    sums[threadIdx.x] = value;
    __syncthreads();
    for (unsigned distance = 1; distance < blockDim.x; distance *= 2) {
        const int earlier = threadIdx.x >= distance ? sums[threadIdx.x - distance] : 0;
        __syncthreads();
        sums[threadIdx.x] += earlier;
        __syncthreads();
    }
    return sums[threadIdx.x] - value;
}

// One block. A radix select finds the k-th largest key, a byte at a time; then the winners are written in order.
extern "C" __global__ void __launch_bounds__(MAX_THREADS) top_k(const float* values, Index* chosen, int count, int k) {
    __shared__ int histogram[256];
    __shared__ unsigned threshold;  // the bytes of the k-th largest key found so far
    __shared__ int wanted;          // how many of the keys that start with those bytes are winners

    if (threadIdx.x == 0) {
        threshold = 0;
        wanted = k;
    }
    unsigned known_bytes = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        for (int bin = threadIdx.x; bin < 256; bin += blockDim.x) histogram[bin] = 0;
        __syncthreads();
        for (int index = threadIdx.x; index < count; index += blockDim.x) {
            const unsigned key = sort_key(values[index]);
            if ((key & known_bytes) == threshold) atomicAdd(&histogram[key >> shift & 255], 1);
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            unsigned bin = 255;
            while (bin > 0 && histogram[bin] < wanted) wanted -= histogram[bin--];
            threshold |= bin << shift;
        }
        __syncthreads();
        known_bytes |= 255u << shift;
    }

    // Each thread owns one run of indices, so the order of threads is the order of positions.
    const int run = (count + blockDim.x - 1) / blockDim.x;
    const int start = threadIdx.x * run, stop = min(start + run, count);
    int above = 0, tied = 0;
    for (int index = start; index < stop; ++index) {
        const unsigned key = sort_key(values[index]);
        above += key > threshold;
        tied += key == threshold;
    }
    int earlier_ties = sum_before(tied);
    int place = sum_before(above) + min(earlier_ties, wanted);
    for (int index = start; index < stop; ++index) {
        const unsigned key = sort_key(values[index]);
        if (key > threshold || (key == threshold && earlier_ties++ < wanted)) chosen[place++] = index;
    }
}
