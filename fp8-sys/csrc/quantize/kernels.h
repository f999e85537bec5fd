// The kernels of casts and quantization, as the launcher sees them.
#pragma once

#include "quantize/params.h"

namespace fp8::quantize {

template <class Params>
using Kernel = void (*)(Params);

// A row kernel's thread keeps one chunk or several in registers. Otherwise the row is streamed: it
// is read again for each step, and may have any length and alignment.
enum class Storage { kOneChunk, kManyChunks, kStreamed };

// As many chunks as fit in a thread's registers. FP8 chunks have half the bytes of f16 ones, so it
// takes twice as many to amortize a thread's fixed costs.
FP8_HOST_DEVICE constexpr int many_chunks(fp8_dtype dtype) {
  return dtype == FP8_DTYPE_F32 ? 2 : is_fp8(dtype) ? 8 : 4;
}

// The launch bound, which caps a thread's registers at 96 for 8 chunks, and otherwise at 64.
FP8_HOST_DEVICE constexpr int max_threads(int chunks_per_thread) {
  return chunks_per_thread == 8 ? 640 : kMaxThreads;
}

constexpr int kMaxStreamingThreads = 512;

// Stands for all four formats where a kernel is specialized on its input's dtype.
constexpr fp8_dtype kAnyFp8 = FP8_DTYPE_E4M3;

// Each dtype's kernels are compiled in a translation unit of their own.
template <fp8_dtype kDtype>
Kernel<RowParams> register_row_kernel(fp8_producer fused_op, Storage storage);
Kernel<RowParams> streamed_row_kernel();
Kernel<ScatterParams> scatter_kernel(fp8_dtype dtype, Storage storage);

Kernel<TileParams> vector_tile_kernel(fp8_dtype dtype, bool is_short);
Kernel<TileParams> general_tile_kernel();

Kernel<GroupedParams> prepare_groups_kernel();
Kernel<GroupedParams> grouped_kernel(fp8_dtype dtype, bool vectors);

// For f32, f16 or bf16 of at most kShortTileRows rows.
Kernel<ColumnParams> column_kernel(fp8_dtype dtype, int64_t rows);

Kernel<RowParams> dequantize_kernel(Storage storage);

// The counting kernel runs as a single wave of thread blocks.
constexpr int kMaxCountingThreads = 512, kCountingBlocksPerSm = 2, kCountedBytesInFlight = 64;
Kernel<CountParams> count_kernel();
Kernel<CountParams> clear_counts_kernel();

constexpr int kReduceCols = kWarpSize;
Kernel<ReduceParams> reduce_kernel();
Kernel<EmptyParams> empty_kernel();
Kernel<UpdateParams> update_kernel();

}  // namespace fp8::quantize
