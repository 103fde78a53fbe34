// Shared by every kernel. No CUDA header is included, because NVRTC's wheel ships none.
// The compiler is given one of LAZY_FLOAT32, LAZY_FLOAT16 and LAZY_BFLOAT16, the type of the model's states.

typedef long long Index;

#if defined(LAZY_FLOAT32)
typedef float Element;
__device__ inline float to_float(Element value) { return value; }
__device__ inline Element from_float(float value) { return value; }
#elif defined(LAZY_BFLOAT16)
typedef unsigned short Element;
__device__ inline float to_float(Element bits) { return __uint_as_float((unsigned)bits << 16); }
__device__ inline Element from_float(float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;  // to the nearest, or the even
}
#elif defined(LAZY_FLOAT16)
typedef unsigned short Element;
__device__ inline float to_float(Element bits) {
#ifdef __CUDACC__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    return (float)__builtin_bit_cast(_Float16, bits);
#endif
}
__device__ inline Element from_float(float value) {
#ifdef __CUDACC__
    Element bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    return __builtin_bit_cast(Element, (_Float16)value);
#endif
}
#endif

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000u); }

// The most threads in a block. Blocks that share memory have a power of two of them.
constexpr int MAX_THREADS = 1024;

// Head sizes are multiples of 16, so a head loads in whole packs.
constexpr int PACK = 8;
struct alignas(16) Pack {
    // Whole words, which are taken apart only where they are used. So nothing waits for a load until then.
    unsigned words[PACK * sizeof(Element) / 4];

    __device__ float operator[](int item) const {
        if (sizeof(Element) == 4) return __uint_as_float(words[item]);
        return to_float((Element)(item % 2 ? words[item / 2] >> 16 : words[item / 2] & 0xffffu));
    }
};

// A call's tables, as paging.py writes them. They are in device memory, so a CUDA graph fixes none of their values.
constexpr int PAGE_SLOTS = 16;

struct Row {
    int first_page;  // where its sequence starts in `pages`
    int first_key;   // and in `key_positions`
    int filled;      // how many of its sequence's slots it may see; its own is the last
    int first_part;  // Its keys are shared out among blocks. Each gives one part of the result.
    int parts;
    float position;
};

struct Tables {
    Element* pool;  // [slots, 2, width]: a token's keys in one layer, and then its values
    Row* rows;
    int* row_of_part;  // -1 for a part that no row needs
    int* pages;        // [pages, layers]
    float* key_positions;
};

// The keys of a row's `slot` in the call's `layer`.
__device__ inline Element* keys_of(const Tables& tables, const Row& row, int slot, int layer, int layers, int width) {
    const Index page = tables.pages[(Index)(row.first_page + slot / PAGE_SLOTS) * layers + layer];
    return tables.pool + (page * PAGE_SLOTS + slot % PAGE_SLOTS) * 2 * width;
}

// A window or a cap of 0 is none.
__device__ inline bool sees(float position, float key_position, float sliding_window) {
    const float distance = position - key_position;
    return distance >= 0.0f && (sliding_window == 0.0f || distance < sliding_window);
}

__device__ inline float capped(float logit, float softcap) {
    return softcap == 0.0f ? logit : softcap * tanhf(logit / softcap);
}
