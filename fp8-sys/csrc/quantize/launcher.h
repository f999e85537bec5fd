// Picks one kernel for one pass over a matrix, and spreads it over the GPU.
#pragma once

#include <cuda_runtime_api.h>

#include "quantize/params.h"

namespace fp8::quantize {

// Optional room for the amax of each block of threads. It also limits how many there are.
struct BlockAmaxes {
  float* data = nullptr;
  int64_t capacity = INT32_MAX;
};

// The functions that return a number return how many blocks of threads they started.
class Launcher {
 public:
  explicit Launcher(cudaStream_t stream) : stream_(stream) {}

  int rows(const Source& source, const Target& target, BlockAmaxes amaxes);
  int tiles(const Source& source, const Target (&targets)[2], BlockAmaxes amaxes);
  void fold(const Fold& first, const Fold& second = {});
  void settle_empty(const Target& target, int64_t count);

  void dequantize(const Source& source, const fp8_matrix& out);
  void count_codes(const fp8_matrix& codes, uint64_t* counts, int sm_count);
  void update_scales(const fp8_update_scales_args& args, const Rule& rule);

 private:
  // Successive passes run in opposite directions, so each starts on what is still in L2.
  bool turn_around() { return passes_++ % 2 == 1; }

  cudaStream_t stream_;
  int passes_ = 0;
};

}  // namespace fp8::quantize
