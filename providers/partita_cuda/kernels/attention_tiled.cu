// The body of TiledAttentionKernel. attention.py defines the constants and lambdas of _write_accessors.
// A thread holds the scores of 4 queries by 4 keys, then 4 queries by 2 of every 32 output columns.
constexpr int PARTS = (E + 31) / 32;
__shared__ __align__(16) float qs[32][68];
__shared__ __align__(16) float ks[32][68];
__shared__ __align__(16) float ps[64][68];
float (*vs)[32] = (float (*)[32])ks;
const int t = threadIdx.x, tx = t % 16, ty = t / 16, tiles = ceil_div(QUERIES, 64);
for (int task = blockIdx.x; task < B * tiles; task += gridDim.x) {
  const int b = task / tiles, i0 = task % tiles * 64;
  float sums[4][2 * PARTS] = {}, running_sum[4] = {}, running_max[4] = {LOWEST, LOWEST, LOWEST, LOWEST};
  for (int j0 = 0; j0 < KEYS; j0 += 64) {
    float s[4][4] = {};
    for (int d0 = 0; d0 < D; d0 += 32) {
      __syncthreads();
      #pragma unroll
      for (int r = 0; r < 8; r++) {
        const int d = t % 8 + r % 4 * 8, n = t / 8 + r / 4 * 32;
        if (D > 32 || j0 == 0)
          qs[d][n] = d0 + d < D ? query(b, min(i0 + n, QUERIES - 1), d0 + d) : 0;
        ks[d][n % 16 * 4 + n / 16] = d0 + d < D ? key(b, min(j0 + n, KEYS - 1), d0 + d) : 0;
      }
      __syncthreads();
      #pragma unroll
      for (int d = 0; d < 32; d++) {
        __align__(16) float x[4], y[4];
        *(float4*)x = *(float4*)&qs[d][4 * ty], *(float4*)y = *(float4*)&ks[d][4 * tx];
        #pragma unroll
        for (int n = 0; n < 16; n++) s[n / 4][n % 4] = fmaf(x[n / 4], y[n % 4], s[n / 4][n % 4]);
      }
    }
    #pragma unroll
    for (int r = 0; r < 4; r++) {
      float new_max = running_max[r];
      #pragma unroll
      for (int c = 0; c < 4; c++) {
        const int i = min(i0 + 4 * ty + r, QUERIES - 1), j = j0 + 16 * c + tx;
        s[r][c] = j < KEYS ? score(b, i, j, s[r][c]) : __uint_as_float(0xff800000u);
        new_max = fmaxf(new_max, s[r][c]);
      }
      new_max = reduce_lanes<16>(new_max, MAX_OP);
      const float rescale_factor = expf(running_max[r] - new_max);
      running_max[r] = new_max, running_sum[r] *= rescale_factor;
      #pragma unroll
      for (int c = 0; c < 4; c++) running_sum[r] += s[r][c] = expf(s[r][c] - new_max);
      #pragma unroll
      for (int c = 0; c < 2 * PARTS; c++) sums[r][c] *= rescale_factor;
    }
    #pragma unroll
    for (int c = 0; c < 4; c++)
      *(float4*)&ps[16 * c + tx][4 * ty] = make_float4(s[0][c], s[1][c], s[2][c], s[3][c]);
    #pragma unroll
    for (int part = 0; part < PARTS; part++) {
      __syncthreads();
      #pragma unroll
      for (int r = 0; r < 8; r++) {
        const int j = t / 32 + 8 * r, e = 32 * part + t % 32;
        vs[j][t % 32] = j0 + j < KEYS && e < E ? value(b, j0 + j, e) : 0;
      }
      __syncthreads();
      #pragma unroll 16
      for (int j = 0; j < 64; j++) {
        __align__(16) float p[4], v[2];
        *(float4*)p = *(float4*)&ps[j][4 * ty], *(float2*)v = *(float2*)&vs[j][2 * tx];
        #pragma unroll
        for (int n = 0; n < 8; n++)
          sums[n / 2][2 * part + n % 2] = fmaf(p[n / 2], v[n % 2], sums[n / 2][2 * part + n % 2]);
      }
    }
  }
  #pragma unroll
  for (int r = 0; r < 4; r++) {
    const float denominator = reduce_lanes<16>(running_sum[r], SUM_OP);
    #pragma unroll
    for (int c = 0; c < 2 * PARTS; c++) {
      const int i = i0 + 4 * ty + r, e = c / 2 * 32 + 2 * tx + c % 2;
      if (i < QUERIES && e < E) epilogue(b, i, e, sums[r][c], denominator);
    }
  }
}
