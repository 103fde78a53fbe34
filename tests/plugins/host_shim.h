// Just enough of CUDA to run the kernels' own source on a CPU. Blocks run one after another. A block's threads are
// fibers that run from barrier to barrier, in an order the caller chooses, so a missing barrier shows.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

struct Dim { unsigned x, y; };
static Dim threadIdx, blockIdx, blockDim, gridDim;

using std::min;
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int atomicAdd(int* target, int value) { return std::exchange(*target, *target + value); }

struct Fiber {
    ucontext_t context;
    bool finished;
    alignas(16) char stack[1 << 15];
};
static Fiber fibers[1024];
static ucontext_t scheduler;
static std::function<void()> kernel_call;

inline void __syncthreads() { swapcontext(&fibers[threadIdx.x].context, &scheduler); }

static void fiber_main() {
    kernel_call();
    fibers[threadIdx.x].finished = true;
}

static void run_block(bool backwards) {
    for (unsigned thread = 0; thread < blockDim.x; ++thread) {
        Fiber& fiber = fibers[thread];
        getcontext(&fiber.context);
        fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
        fiber.context.uc_link = &scheduler;
        fiber.finished = false;
        makecontext(&fiber.context, fiber_main, 0);
        fiber.context.uc_stack = {};  // Or the address sanitizer forgets the stack's red zones at every switch.
    }
    for (unsigned finished = 0; finished < blockDim.x;) {
        for (unsigned turn = 0; turn < blockDim.x; ++turn) {
            threadIdx.x = backwards ? blockDim.x - 1 - turn : turn;
            swapcontext(&scheduler, &fibers[threadIdx.x].context);
            finished += fibers[threadIdx.x].finished;
        }
        if (finished && finished < blockDim.x) abort();  // Some threads wait at a barrier that the others left out.
    }
}

template <typename... Parameters, size_t... Places>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<Places...>) {
    kernel(*static_cast<Parameters*>(arguments[Places])...);
}

// Takes the arguments as cuLaunchKernel does. Returns false if the launch is not one that CUDA would accept.
template <typename... Parameters>
bool launch(void (*kernel)(Parameters...), Dim grid, unsigned threads, void** arguments, const int* sizes, bool backwards) {
    const std::vector<int> expected{sizeof(Parameters)..., 0};
    if (!std::equal(expected.begin(), expected.end(), sizes)) return false;
    if (!grid.x || !grid.y || grid.y > 65535 || !threads || threads > 1024) return false;
    kernel_call = [=] { call(kernel, arguments, std::index_sequence_for<Parameters...>()); };
    gridDim = grid;
    blockDim = {threads, 1};
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
        for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_block(backwards);
    }
    return true;
}

#define EXPORT(kernel)                                                                                               \
    extern "C" bool launch_##kernel(unsigned x, unsigned y, unsigned threads, void** arguments, int* sizes, bool back) { \
        return launch(kernel, {x, y}, threads, arguments, sizes, back);                                              \
    }
