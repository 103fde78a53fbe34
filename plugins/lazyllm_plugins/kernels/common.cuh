// Shared by every kernel. No CUDA header is included, because NVRTC's wheel ships none.
// The compiler is given one of LAZY_FLOAT32, LAZY_FLOAT16 and LAZY_BFLOAT16, the type of the model's states.

typedef long long Index;

#if defined(LAZY_FLOAT32)
typedef float Element;
__device__ inline float to_float(Element value) { return value; }
#elif defined(LAZY_BFLOAT16)
typedef unsigned short Element;
__device__ inline float to_float(Element bits) { return __uint_as_float((unsigned)bits << 16); }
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
#endif

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000u); }

// The most threads in a block. Blocks that share memory have a power of two of them.
constexpr int MAX_THREADS = 1024;
