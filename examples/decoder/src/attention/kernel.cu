// One token's attention. A block serves a query head, and its warps share out the positions. Each
// warp keeps a running softmax over its own, and the block joins those at the end.

constexpr int kWarps = 32;
constexpr int kMaxSize = 128;
constexpr int kPerLane = kMaxSize / 32;

// Value `i` of a head after RoPE, which pairs each value with the one half a head away.
__device__ float rotated(const float* head, int i, int size, float angle) {
  const float partner = i < size / 2 ? -head[i + size / 2] : head[i - size / 2];
  return head[i] * cosf(angle) + partner * sinf(angle);
}

extern "C" __global__ void __launch_bounds__(32 * kWarps)
    attend(const float* qkv, const int* position, const float* frequencies, float* cache,
           float* out, int kv_heads, int size) {
#if __CUDA_ARCH__ >= 900
  // The library's next kernel may start now, and waits for this one before it reads anything.
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  __shared__ float query[kMaxSize], tops[kWarps], totals[kWarps], sums[kWarps][kMaxSize];
  const int lane = threadIdx.x, warp = threadIdx.y, i = 32 * warp + lane;
  const int heads = gridDim.x, head = blockIdx.x, kv_head = head / (heads / kv_heads);
  const int now = *position;
  const auto entry = [&](size_t at) { return cache + (at * kv_heads + kv_head) * 2 * size; };

  // The blocks that share a key head all store the same values, so none waits for another.
  if (i < size) {
    const float angle = now * frequencies[i % (size / 2)];
    const float* key = qkv + (heads + kv_head) * size;
    const float value = key[kv_heads * size + i];
    query[i] = rotated(qkv + head * size, i, size, angle) * rsqrtf(size);
    entry(now)[i] = rotated(key, i, size, angle);
    entry(now)[size + i] = value;
  }
  __syncthreads();

  float top = -INFINITY, total = 0, sum[kPerLane] = {};
#pragma unroll 4
  for (int at = warp; at <= now; at += kWarps) {
    float score = 0, value[kPerLane] = {};
    for (int j = 0, d = lane; j < kPerLane; ++j, d += 32) {
      if (d < size) score += query[d] * entry(at)[d], value[j] = entry(at)[size + d];
    }
    for (int step = 16; step > 0; step /= 2) score += __shfl_xor_sync(~0u, score, step);
    const float new_top = fmaxf(top, score);
    const float decay = __expf(top - new_top), weight = __expf(score - new_top);
    for (int j = 0; j < kPerLane; ++j) sum[j] = sum[j] * decay + weight * value[j];
    top = new_top, total = total * decay + weight;
  }
  for (int j = 0; j < kPerLane; ++j) sums[warp][32 * j + lane] = sum[j];
  if (lane == 0) tops[warp] = top, totals[warp] = total;
  __syncthreads();

  if (i >= size) return;
  float joined = 0, joined_total = 0;
  for (int w = 0; w < kWarps; ++w) top = fmaxf(top, tops[w]);
  for (int w = 0; w < kWarps; ++w) {
    const float decay = __expf(tops[w] - top);
    joined += decay * sums[w][i], joined_total += decay * totals[w];
  }
  out[head * size + i] = joined / joined_total;
}
