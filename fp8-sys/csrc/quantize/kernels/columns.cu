// The column kernel: quantizes a matrix of at most kShortTileRows rows, with a scale for each
// column or a given one for the tensor, and optionally transposes it.
//
// Each thread keeps one whole column in registers, so neither the amax nor the transpose needs
// another thread, and the kernel takes little more than one memory latency.

#include "quantize/kernels/access.cuh"
#include "quantize/kernels/scaling.cuh"

namespace fp8::quantize {
namespace {

template <fp8_dtype kDtype, int kRows>
__global__ void quantize_columns(const __grid_constant__ ColumnParams params) {
  using Element = typename VectorAccess<kDtype>::Element;
  constexpr int kChunks = kRows / kChunk;
  const Target& target = params.target;
  const int64_t col = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int rows = col < params.in.cols ? params.in.rows : 0;
  // These scales form a vector, so their index is the same for a transposed output.
  const bool by_column = target.blocks.cols == kOne;
  const int64_t index = by_column ? col : 0;
  const Element* elements[kRows];
  FP8_UNROLL for (int r = 0; r < kRows; ++r) {
    elements[r] =
        r == 0 ? address_of<Element>(params.in, {0, col}) : elements[r - 1] + params.in.stride;
    prefetch_if(r < rows, elements[r]);
  }
  pdl_wait_and_release();

  Element raw[kRows] = {};
  FP8_UNROLL for (int r = 0; r < kRows; ++r) {
    if (r < rows) raw[r] = *elements[r];
  }
  float basis = read_given(target, index, rows > 0);
  Chunk chunks[kChunks];
  FP8_UNROLL for (int r = 0; r < kRows; ++r) chunks[r / kChunk][r % kChunk] =
      load_as_float(raw, r, kDtype);
  if (target.is_dynamic()) {
    basis = 0;
    FP8_UNROLL for (const Chunk& chunk : chunks) basis = abs_max(basis, chunk_amax(chunk));
  }
  const float factor = finalize_scale(target, basis, index, rows > 0 && (by_column || col == 0));

  Codes codes[kChunks];
  VectorAccess<kDtype>::with_encoder(target, [&](auto encode) {
    FP8_UNROLL for (int c = 0; c < kChunks; ++c) {
      FP8_UNROLL for (float& value : chunks[c].values) value *= factor;
      codes[c] = encode(chunks[c]);
    }
  });
  if (params.transposes) {
    FP8_UNROLL for (int c = 0; c < kChunks; ++c) {
      GeneralAccess::store_codes(
          target.codes, make_coord<GeneralAccess>(col, c * kChunk, rows - c * kChunk), codes[c]);
    }
    return;
  }
  uint8_t* code = address_of<uint8_t>(target.codes, {0, col});
  FP8_UNROLL for (int r = 0; r < kRows; ++r, code += target.codes.stride) {
    store_byte_if(r < rows, code, code_at(codes[r / kChunk], r % kChunk));
  }
}

template <fp8_dtype kDtype>
Kernel<ColumnParams> column_kernel_for(int64_t rows) {
  constexpr int kFewerRows = kShortTileRows / 2;
  return rows <= kFewerRows ? quantize_columns<kDtype, kFewerRows>
                            : quantize_columns<kDtype, kShortTileRows>;
}

}  // namespace

Kernel<ColumnParams> column_kernel(fp8_dtype dtype, int64_t rows) {
  if (dtype == FP8_DTYPE_BF16) return column_kernel_for<FP8_DTYPE_BF16>(rows);
  if (dtype == FP8_DTYPE_F16) return column_kernel_for<FP8_DTYPE_F16>(rows);
  return column_kernel_for<FP8_DTYPE_F32>(rows);
}

}  // namespace fp8::quantize
