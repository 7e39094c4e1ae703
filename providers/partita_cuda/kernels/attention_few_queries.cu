// The body of FewQueriesKernel. attention.py defines WARPS, and the constants and lambdas of _write_accessors.
constexpr int DS = (D + 31) / 32, ES = (E + 31) / 32;
__shared__ float warp_maxima[WARPS], warp_sums[WARPS], partial_outputs[WARPS][E];
const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
for (int task = blockIdx.x; task < B * QUERIES; task += gridDim.x) {
  const int b = task / QUERIES, i = task % QUERIES;
  float q[DS], sums[ES] = {}, running_max = LOWEST, running_sum = 0;
  #pragma unroll
  for (int s = 0; s < DS; s++) q[s] = 32 * s + lane < D ? query(b, i, 32 * s + lane) : 0;
  #pragma unroll 4
  for (int j = warp; j < KEYS; j += WARPS) {
    float dot = 0, v[ES];
    #pragma unroll
    for (int s = 0; s < ES; s++) v[s] = 32 * s + lane < E ? value(b, j, 32 * s + lane) : 0;
    #pragma unroll
    for (int s = 0; s < DS; s++)
      if (32 * s + lane < D) dot = fmaf(q[s], key(b, j, 32 * s + lane), dot);
    const float x = score(b, i, j, reduce_lanes<32>(dot, SUM_OP)), new_max = fmaxf(running_max, x);
    const float rescale_factor = expf(running_max - new_max), weight = expf(x - new_max);
    running_max = new_max, running_sum = fmaf(running_sum, rescale_factor, weight);
    #pragma unroll
    for (int s = 0; s < ES; s++) sums[s] = fmaf(sums[s], rescale_factor, weight * v[s]);
  }
  __syncthreads();
  if (lane == 0) warp_maxima[warp] = running_max;
  __syncthreads();
  const float rescale_factor = expf(running_max - reduce_lanes<WARPS>(warp_maxima[lane % WARPS], MAX_OP));
  if (lane == 0) warp_sums[warp] = running_sum * rescale_factor;
  #pragma unroll
  for (int s = 0; s < ES; s++) if (32 * s + lane < E) partial_outputs[warp][32 * s + lane] = sums[s] * rescale_factor;
  __syncthreads();
  for (int e = threadIdx.x; e < E; e += 32 * WARPS) {
    float sum = 0, denominator = 0;
    #pragma unroll
    for (int other = 0; other < WARPS; other++) sum += partial_outputs[other][e], denominator += warp_sums[other];
    epilogue(b, i, e, sum, denominator);
  }
}
