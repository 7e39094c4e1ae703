// The start of every kernel. It includes no header: each would take longer to compile than the kernel does.
typedef long long i64;
typedef unsigned long long u64;
#define DEVICE static __device__ __forceinline__
#ifdef __CUDACC_RTC__
DEVICE float from_float16(unsigned short x) {
  float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y;
}
DEVICE unsigned short to_float16(float x) {
  unsigned short y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
}
#endif
// Round to odd, so that a second rounding to a 16-bit float equals a single direct rounding.
DEVICE float round_to_odd(double x) {
  float y = x;
  unsigned bits = __float_as_uint(y);
  return y == x || y != y ? y : __uint_as_float(bits - (fabs((double)y) > fabs(x)) | 1);
}
DEVICE float from_bfloat16(unsigned short x) { return __uint_as_float((unsigned)x << 16); }
DEVICE unsigned short to_bfloat16(float x) {
  unsigned bits = __float_as_uint(x);
  return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
template <class T> DEVICE T propagating_max(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T propagating_min(T a, T b) { return a < b || a != a ? a : b; }
template <class T> DEVICE bool is_minus_one(T a) { return (T)-1 < (T)1 && a == (T)-1; }
template <class T> DEVICE T int_div(T a, T b) {
  return b == 0 ? (T)0 : is_minus_one(b) ? (T)(0 - (u64)a) : (T)(a / b);
}
template <class T> DEVICE T int_rem(T a, T b) { return b == 0 || is_minus_one(b) ? 0 : a % b; }
template <class T> DEVICE T int_mod(T a, T b) {
  T residue = int_rem(a, b);
  return residue != 0 && (residue > 0) != (b > 0) ? residue + b : residue;
}
template <class T> DEVICE T floor_div(T a, T b) { return int_div<T>(a - int_mod(a, b), b); }
DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }
// Wrap a negative index. If it is out of range, set the error flag, whose address is frame[0].
DEVICE int check_index(i64 index, int size, const i64* frame) {
  if (index < 0) index += size;
  if (index >= 0 && index < size) return index;
  *(volatile int*)frame[0] = 1;
  return 0;
}
// Reduce each aligned group of LANES lanes, and return the result in every lane of the group.
template <int LANES, class T, class F> DEVICE T reduce_lanes(T value, F combine) {
  #pragma unroll
  for (int lane_mask = LANES / 2; lane_mask; lane_mask /= 2)
    value = combine(value, (T)__shfl_xor_sync(0xffffffffu, value + 0, lane_mask));
  return value;
}
template <class T, class F> DEVICE T reduce_block(T value, T identity_value, F combine) {
  __shared__ T warp_results[32];
  value = reduce_lanes<32>(value, combine);
  if (blockDim.x == 32) return value;
  __syncthreads();
  if (threadIdx.x % 32 == 0) warp_results[threadIdx.x / 32] = value;
  __syncthreads();
  value = threadIdx.x % 32 < blockDim.x / 32 ? warp_results[threadIdx.x % 32] : identity_value;
  return reduce_lanes<32>(value, combine);
}
#define SUM_OP [](float a, float b) { return a + b; }
#define MAX_OP [](float a, float b) { return fmaxf(a, b); }
