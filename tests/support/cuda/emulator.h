// The subset of CUDA that generated kernels use, implemented on the host with one fiber per thread.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
struct ushort4 { unsigned short x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
static float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
static int min(int a, int b) { return a < b ? a : b; }
static int max(int a, int b) { return a > b ? a : b; }
template <class A, class B> static A bit_cast(B b) { A a = {}; memcpy(&a, &b, sizeof b); return a; }
static float __uint_as_float(unsigned x) { return bit_cast<float>(x); }
static unsigned __float_as_uint(float x) { return bit_cast<unsigned>(x); }
static double __longlong_as_double(long long x) { return bit_cast<double>(x); }
static float from_float16(unsigned short x) { return bit_cast<_Float16>(x); }
static unsigned short to_float16(float x) { return bit_cast<unsigned short>((_Float16)x); }
template <class T> static T __ldg(const T* p) { if ((size_t)p % sizeof(T)) abort(); return *p; }
#define __ldcg __ldg
static void __threadfence() {}
static unsigned atomicInc(unsigned* p, unsigned limit) {
  unsigned old = *p; *p = old >= limit ? 0 : old + 1; return old;
}

enum State { READY, AT_WARP, AT_BLOCK, DONE };
static struct { ucontext_t context; State state; char stack[1 << 16]; } fibers[1024];
static ucontext_t scheduler;
static void wait_at(State state) {
  fibers[threadIdx.x].state = state;
  swapcontext(&fibers[threadIdx.x].context, &scheduler);
}
static void __syncthreads() { wait_at(AT_BLOCK); }
template <class T> static T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  static T lanes[2][1024];
  static unsigned char call_counts[1024];
  T* current = lanes[call_counts[threadIdx.x]++ % 2];
  current[threadIdx.x] = value;
  wait_at(AT_WARP);
  return current[threadIdx.x ^ lane_mask];
}
static void (*body)(const long long*);
static const long long* arguments;
static void run_fiber() { body(arguments); wait_at(DONE); }
static bool release_barrier(int first, int count, State state) {
  int waiting = 0;
  for (int t = first; t < first + count; t++) waiting += fibers[t].state == state;
  if (waiting && waiting < count) abort();
  for (int t = first; t < first + waiting; t++) fibers[t].state = READY;
  return waiting;
}
static void launch_grid(int blocks, int threads, bool synchronizes) {
  blockDim.x = threads;
  for (gridDim.x = blocks, blockIdx.x = blocks; blockIdx.x--;) {
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
      if (!synchronizes) { body(arguments); continue; }
      auto& fiber = fibers[threadIdx.x];
      getcontext(&fiber.context);
      fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
      fiber.state = READY;
      makecontext(&fiber.context, run_fiber, 0);
    }
    if (synchronizes) do
      for (int warp = 0; warp < threads; warp += 32) do
        for (threadIdx.x = warp; threadIdx.x < warp + 32; threadIdx.x++)
          swapcontext(&scheduler, &fibers[threadIdx.x].context);
      while (release_barrier(warp, 32, AT_WARP));
    while (release_barrier(0, threads, AT_BLOCK));
  }
}
