// The body of SkinnyGemmKernel. gemm.py defines B, M, N, K, ROWS, WARPS, left, right and epilogue.
const int lane = threadIdx.x % 32, groups = ceil_div(M, ROWS), task_count = B * N * groups;
for (int task = blockIdx.x * WARPS + threadIdx.x / 32; task < task_count; task += gridDim.x * WARPS) {
  const int first_row = task % groups * ROWS, n = task / groups % N, b = task / groups / N;
  float sums[ROWS] = {};
  #pragma unroll 4
  for (int q = lane; q < ceil_div(K, 4); q += 32) {
    const float4 y = right(b, n, q);
    #pragma unroll
    for (int r = 0; r < ROWS; r++) {
      const float4 x = left(b, min(first_row + r, M - 1), q);
      sums[r] = fmaf(x.w, y.w, fmaf(x.z, y.z, fmaf(x.y, y.y, fmaf(x.x, y.x, sums[r]))));
    }
  }
  float lane_sum = 0;
  #pragma unroll
  for (int r = 0; r < ROWS; r++) {
    const float sum = reduce_lanes<32>(sums[r], SUM_OP);
    if (lane == r) lane_sum = sum;
  }
  if (lane < ROWS && first_row + lane < M) epilogue(b, first_row + lane, n, lane_sum);
}
