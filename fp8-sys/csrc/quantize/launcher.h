// Chooses the kernel and the grid for one pass over a matrix, and launches it.
#pragma once

#include <cuda_runtime_api.h>

#include "quantize/params.h"

namespace fp8::quantize {

// An optional buffer for one partial amax from each thread block. `capacity` limits the grid.
struct BlockAmaxes {
  float* data = nullptr;
  int64_t capacity = INT32_MAX;
};

// `rows` and `tiles` return the number of thread blocks that they launched.
class Launcher {
 public:
  explicit Launcher(cudaStream_t stream) : stream_(stream) {}

  int rows(const Source& source, const Target& target, BlockAmaxes amaxes);
  int tiles(const Source& source, const Target (&targets)[2], BlockAmaxes amaxes);
  void scatter(const Source& source, const Target& target, const int32_t* indices,
               int64_t indices_per_row);
  // Fills in the fields that describe the grid.
  void groups(GroupedParams params);
  void reduce(const Reduction& first, const Reduction& second = {});
  void empty_scales(const Target& target, int64_t count);

  void dequantize(const Source& source, const fp8_matrix& out);
  void count_codes(const fp8_matrix& codes, uint64_t* counts, int sm_count);
  void update_scales(const fp8_update_scales_args& args, const Rule& rule);

 private:
  // Successive passes run in opposite directions, so each starts on what is still in L2.
  bool next_pass_is_reversed() { return passes_++ % 2 == 1; }

  cudaStream_t stream_;
  int passes_ = 0;
};

}  // namespace fp8::quantize
