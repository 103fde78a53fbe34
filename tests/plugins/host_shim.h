// Just enough of CUDA to run the kernels' own source on a CPU. Blocks run one after another, and so do their warps.
// Threads are fibers that run from barrier to barrier, in an order the caller chooses, so a missing barrier shows.
#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.
#include <setjmp.h>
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
#define __expf expf

struct Dim { unsigned x, y; };
static Dim threadIdx, blockIdx, blockDim, gridDim;

using std::min;
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int atomicAdd(int* target, int value) { return std::exchange(*target, *target + value); }

enum Stop { NOT_STARTED, AT_WARP_BARRIER, AT_BLOCK_BARRIER, FINISHED };
struct Fiber {
    ucontext_t context;
    jmp_buf jump;
    Stop stop;
    float offered[2];  // to its warp, in turns, so that one barrier serves an exchange
    int turn;
    alignas(16) char stack[1 << 15];
};
constexpr unsigned WARP = 32;
static Fiber fibers[1024], scheduler;
static std::function<void()> kernel_call;

// swapcontext makes a system call, but it is the only switch that the address sanitizer follows.
__attribute__((noinline)) static void switch_fiber(Fiber& from, Fiber& to) {
#ifdef __SANITIZE_ADDRESS__
    swapcontext(&from.context, &to.context);
#else
    if (_setjmp(from.jump)) return;
    if (&to != &scheduler && to.stop == NOT_STARTED) setcontext(&to.context);
    _longjmp(to.jump, 1);
#endif
}

static void stop_at(Stop stop) {
    fibers[threadIdx.x].stop = stop;
    switch_fiber(fibers[threadIdx.x], scheduler);
}

inline void __syncthreads() { stop_at(AT_BLOCK_BARRIER); }

static int offer(float value) {
    Fiber& own = fibers[threadIdx.x];
    own.offered[own.turn ^= 1] = value;
    stop_at(AT_WARP_BARRIER);
    return own.turn;
}

inline float __shfl_xor_sync(unsigned, float value, unsigned distance) {
    if (distance >= WARP) abort();
    const int turn = offer(value);
    return fibers[threadIdx.x ^ distance].offered[turn];
}

inline bool __any_sync(unsigned, bool value) {
    const int turn = offer(value);
    const Fiber* warp = fibers + threadIdx.x / WARP * WARP;
    return std::any_of(warp, warp + WARP, [=](const Fiber& each) { return each.offered[turn] != 0; });
}

static void fiber_main() {
    for (;;) {
        kernel_call();
        stop_at(FINISHED);
    }
}

static Stop run_thread(unsigned thread) {
    Fiber& fiber = fibers[threadIdx.x = thread];
    if (fiber.stop == NOT_STARTED) {
        getcontext(&fiber.context);
        fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
        makecontext(&fiber.context, fiber_main, 0);
        fiber.context.uc_stack = {};  // Or the address sanitizer forgets the stack's red zones at every switch.
    }
    switch_fiber(scheduler, fiber);
    return fiber.stop;
}

// Runs each of `count`, again while they stop at `barrier`. If some wait where the others do not, a GPU would hang.
template <typename Run>
static Stop run_together(unsigned count, bool backwards, Stop barrier, Run run) {
    Stop stop;
    do {
        stop = run(backwards ? count - 1 : 0);
        for (unsigned turn = 1; turn < count; ++turn) {
            if (run(backwards ? count - 1 - turn : turn) != stop) abort();
        }
    } while (stop == barrier);
    return stop;
}

static void run_block(bool backwards) {
    run_together(blockDim.x / WARP, backwards, AT_BLOCK_BARRIER, [=](unsigned warp) {
        return run_together(WARP, backwards, AT_WARP_BARRIER, [=](unsigned lane) { return run_thread(warp * WARP + lane); });
    });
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
    if (!grid.x || !grid.y || grid.y > 65535 || !threads || threads > 1024 || threads % WARP) return false;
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
