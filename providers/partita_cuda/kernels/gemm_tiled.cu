// The body of TiledGemmKernel. gemm.py defines B, M, N, K, TILE_M, TILE_N, SPLIT_K, COUNTERS, workspace, left, right
// and epilogue. A thread accumulates 4x4 sums in each 64x64 part of the tile. Its columns are 16 apart, so that the
// epilogues of adjacent threads access adjacent memory.
constexpr int STEP = 16, TM = TILE_M / 16, TN = TILE_N / 16;
__shared__ __align__(16) float xs[2][STEP][TILE_M + 4];
__shared__ __align__(16) float ys[2][STEP][TILE_N + 4];
__shared__ bool is_last;
const int t = threadIdx.x, tx = t % 16, ty = t / 16, quad = t % 4, tile_row = t / 4;
const int tiles_m = ceil_div(M, TILE_M), tiles_n = ceil_div(N, TILE_N);
const int tiles = B * tiles_m * tiles_n, steps = ceil_div(K, STEP);
const int split_count = SPLIT_K ? max(1, min(min((int)gridDim.x / tiles, steps / 3), 16)) : 1;
for (int task = blockIdx.x; task < tiles * split_count; task += gridDim.x) {
  const int tile = task % tiles, split = task / tiles, b = tile / tiles_n / tiles_m;
  const int m0 = tile / tiles_n % tiles_m * TILE_M, n0 = tile % tiles_n * TILE_N;
  const int first = (i64)split * steps / split_count, end = (i64)(split + 1) * steps / split_count;
  float sums[TM][TN] = {};
  float4 x[TM / 4], y[TN / 4];
  auto load_step = [&](int step) {
    #pragma unroll
    for (int i = 0; i < TM / 4; i++)
      x[i] = left(b, min(m0 + 64 * i + tile_row, M - 1), 4 * step + quad);
    #pragma unroll
    for (int j = 0; j < TN / 4; j++)
      y[j] = right(b, min(n0 + 64 * j + tile_row, N - 1), 4 * step + quad);
  };
  auto store_strided = [](float4 v, float* target, int stride) {
    target[0] = v.x, target[stride] = v.y, target[2 * stride] = v.z, target[3 * stride] = v.w;
  };
  load_step(first);
  __syncthreads();
  for (int step = first; step < end; step++) {
    const int stage = step % 2;
    #pragma unroll
    for (int i = 0; i < TM / 4; i++) store_strided(x[i], &xs[stage][4 * quad][64 * i + tile_row], TILE_M + 4);
    #pragma unroll
    for (int j = 0; j < TN / 4; j++)
      store_strided(y[j], &ys[stage][4 * quad][64 * j + tile_row % 16 * 4 + tile_row / 16], TILE_N + 4);
    __syncthreads();
    if (step + 1 < end) load_step(step + 1);
    #pragma unroll
    for (int k = 0; k < STEP; k++) {
      __align__(16) float a[TM], c[TN];
      #pragma unroll
      for (int i = 0; i < TM; i += 4) *(float4*)&a[i] = *(float4*)&xs[stage][k][16 * i + 4 * ty];
      #pragma unroll
      for (int j = 0; j < TN; j += 4) *(float4*)&c[j] = *(float4*)&ys[stage][k][16 * j + 4 * tx];
      #pragma unroll
      for (int i = 0; i < TM; i++)
        #pragma unroll
        for (int j = 0; j < TN; j++) sums[i][j] = fmaf(a[i], c[j], sums[i][j]);
    }
  }
  if (SPLIT_K && split_count > 1) {
    // The last block to finish adds the partial sums in split order, so the result is deterministic.
    float4* partial_sums = (float4*)(workspace + COUNTERS) + tile * split_count * 1024 + t;
    #pragma unroll
    for (int i = 0; i < 4; i++)
      partial_sums[split * 1024 + i * 256] = make_float4(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
    __threadfence();
    __syncthreads();
    if (t == 0) is_last = atomicInc((unsigned*)workspace + tile, split_count - 1) == split_count - 1;
    __syncthreads();
    if (!is_last) continue;
    __threadfence();
    #pragma unroll
    for (int i = 0; i < 4; i++) sums[i][0] = sums[i][1] = sums[i][2] = sums[i][3] = 0;
    #pragma unroll 4
    for (int other = 0; other < split_count; other++)
      #pragma unroll
      for (int i = 0; i < 4; i++) {
        const float4 partial = __ldcg(partial_sums + other * 1024 + i * 256);
        sums[i][0] += partial.x, sums[i][1] += partial.y, sums[i][2] += partial.z, sums[i][3] += partial.w;
      }
  }
  #pragma unroll
  for (int i = 0; i < TM; i++)
    #pragma unroll
    for (int j = 0; j < TN; j++) {
      const int m = m0 + i / 4 * 64 + 4 * ty + i % 4, n = n0 + 16 * j + tx;
      if (m < M && n < N) epilogue(b, m, n, sums[i][j]);
    }
}
