// The kernels of casts and quantization, as the launcher sees them.
#pragma once

#include "quantize/params.h"

namespace fp8::quantize {

template <class Params>
using Kernel = void (*)(Params);

// A row kernel's thread holds one chunk or several, or else streams any number at any alignment.
enum class Holding { kOneChunk, kManyChunks, kStreamed };

// As many as fit in a thread's registers. Codes are so narrow that it takes twice as many to hide a
// thread's fixed costs.
FP8_HOST_DEVICE constexpr int many_chunks(fp8_dtype dtype) {
  return dtype == FP8_DTYPE_F32 ? 2 : is_fp8(dtype) ? 8 : 4;
}

// The largest block, which also caps a thread's registers: at 96 for 8 chunks, or else at 64.
FP8_HOST_DEVICE constexpr int max_threads(int chunks_held) {
  return chunks_held == 8 ? 640 : kMaxThreads;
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

// For f32, f16 or bf16 of at most kShortTileRows rows.
Kernel<ColumnParams> column_kernel(fp8_dtype dtype, int64_t rows);

Kernel<RowParams> dequantize_kernel(Holding holding);

// The counting kernel runs in one wave. Each of its threads has kCountedAtOnce bytes in flight.
constexpr int kMaxCountingThreads = 512, kCountingBlocksPerSm = 2, kCountedAtOnce = 64;
Kernel<CountParams> count_kernel();
Kernel<CountParams> clear_counts_kernel();

constexpr int kFoldWidth = kWarpSize;
Kernel<FoldParams> fold_kernel();
Kernel<EmptyParams> empty_kernel();
Kernel<UpdateParams> update_kernel();

}  // namespace fp8::quantize
