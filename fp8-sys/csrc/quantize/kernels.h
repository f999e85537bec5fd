// The kernels of casts and quantization, as the launcher sees them.
#pragma once

#include "quantize/params.h"

namespace fp8::quantize {

template <class Params>
using Kernel = void (*)(Params);

// A row kernel's thread holds one chunk or several, or else streams any number at any alignment.
enum class Holding { kOneChunk, kManyChunks, kStreamed };

// As many as fit in the 64 registers that a block of kMaxThreads allows.
FP8_HOST_DEVICE constexpr int many_chunks(fp8_dtype dtype) {
  return dtype == FP8_DTYPE_F32 ? 2 : 4;
}

constexpr int kMaxStreamingThreads = 512;

// Stands for all four formats where a kernel is specialized on its input's dtype.
constexpr fp8_dtype kAnyFp8 = FP8_DTYPE_E4M3;

// Each dtype's kernels are compiled in a unit of their own.
template <fp8_dtype kDtype>
Kernel<RowParams> held_row_kernel(fp8_producer producer, Holding holding);
Kernel<RowParams> streamed_row_kernel();

Kernel<TileParams> vector_tile_kernel(fp8_dtype dtype, bool is_short);
Kernel<TileParams> general_tile_kernel();

Kernel<RowParams> dequantize_kernel(Holding holding);
// Its threads have many chunks, at any alignment.
Kernel<CountParams> count_kernel();
Kernel<CountParams> clear_counts_kernel();

constexpr int kFoldWidth = kWarpSize;
Kernel<FoldParams> fold_kernel();
Kernel<EmptyParams> empty_kernel();
Kernel<UpdateParams> update_kernel();

}  // namespace fp8::quantize
