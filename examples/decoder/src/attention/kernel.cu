// One token's attention. A block serves a query head, and its warps share out the earlier
// positions. Each warp keeps a running softmax over its own, and the block joins those at the end.
//
// A lane holds four adjacent values of a head. At a short context the time is all latency, so a
// warp asks for several positions at once, and does so before anything else.

constexpr int kWarps = 32, kMaxSize = 128, kBatch = 4;

// What the cache holds for one position.
struct Entry {
  float4 key, value;
};

__device__ float4 mix(float4 a, float4 x, float4 b, float4 y) {
  return {a.x * x.x + b.x * y.x, a.y * x.y + b.y * y.y, a.z * x.z + b.z * y.z,
          a.w * x.w + b.w * y.w};
}

__device__ float4 splat(float value) { return {value, value, value, value}; }

__device__ float warp_sum(float value) {
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

__device__ float warp_max(float value) {
  for (int step = 16; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, step));
  return value;
}

extern "C" __global__ void __launch_bounds__(32 * kWarps)
    attend(const float4* qkv, const int* position, const float4* rotations, Entry* cache,
           float* out, int kv_heads, int size) {
#if __CUDA_ARCH__ >= 900
  // The library's next kernel may start now, and waits for this one before it reads anything.
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  __shared__ float tops[kWarps], totals[kWarps];
  __shared__ float4 sums[kWarps][kMaxSize / 4];
  const int heads = gridDim.x, head = blockIdx.x, group = heads / kv_heads, kv_head = head / group;
  const int warp = threadIdx.y, lanes = size / 4, now = *position;
  // The lanes beyond a small head repeat others, and add nothing to a score.
  const int lane = threadIdx.x % lanes;
  const float scale = threadIdx.x < lanes ? rsqrtf(size) : 0;
  const auto entry = [&](size_t at) { return cache + (at * kv_heads + kv_head) * lanes + lane; };

  Entry batch[kBatch];
  const auto fetch = [&](int first) {
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kWarps < now) batch[i] = *entry(first + i * kWarps);
    }
  };
  fetch(warp);

  // RoPE pairs each value with the one half a head away.
  const float4* rotation = rotations + size_t(now) * 2 * lanes;
  const float4 cos = rotation[lane], sin = rotation[lanes + lane];
  const auto rotated = [&](int index) {
    const float4* values = qkv + index * lanes;
    return mix(values[lane], cos, values[(lane + lanes / 2) % lanes], sin);
  };
  const float4 query = rotated(head);

  float top = -INFINITY, total = 0;
  float4 sum = {};
  const auto add = [&](const Entry& seen) {
    const float4 key = seen.key;
    const float dot = query.x * key.x + query.y * key.y + query.z * key.z + query.w * key.w;
    const float score = warp_sum(dot * scale), new_top = fmaxf(top, score);
    const float decay = __expf(top - new_top), weight = __expf(score - new_top);
    sum = mix(sum, splat(decay), seen.value, splat(weight));
    top = new_top, total = total * decay + weight;
  };
  if (warp == kWarps - 1) {
    const Entry own = {rotated(heads + kv_head), qkv[(heads + kv_heads + kv_head) * lanes + lane]};
    if (head % group == 0 && threadIdx.x < lanes) *entry(now) = own;
    add(own);
  }
  for (int first = warp; first < now; fetch(first += kBatch * kWarps)) {
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kWarps < now) add(batch[i]);
    }
  }
  sums[warp][threadIdx.x] = sum;
  if (threadIdx.x == 0) tops[warp] = top, totals[warp] = total;
  __syncthreads();

  // Lane w finds the share of warp w in the whole softmax, and each thread then joins one value.
  if (32 * warp >= size) return;
  const float decay = __expf(tops[threadIdx.x] - warp_max(tops[threadIdx.x]));
  const float share = decay / warp_sum(decay * totals[threadIdx.x]);
  const int i = 32 * warp + threadIdx.x;
  float joined = 0;
  for (int w = 0; w < kWarps; ++w) {
    joined += __shfl_sync(~0u, share, w) * reinterpret_cast<const float*>(sums[w])[i];
  }
  if (i < size) out[head * size + i] = joined;
}
