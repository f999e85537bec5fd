// The kernels of the GEMM whose operands are not quantized. They are made for few rows of A, where
// the time is that of reading B: values go from global memory straight to registers, and tiles are
// so small that even a router's few rows of B give several SMs work.
//
// The warps of a block share one tile, and divide K among them. They do so in the same way for
// every size of tile, so a row's bits do not depend on M.
#include <algorithm>

#include "common/launch.h"
#include "common/pdl.cuh"
#include "gemm/operands.h"
#include "gemm/sm80/kernel/instructions.cuh"
#include "unquantized/launcher.h"

namespace fp8::unquantized {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
// An MMA multiplies 16 rows of B by 8 of A.
constexpr int kMmaN = 16, kMmaM = 8;
// In one step, each of the four lanes that share a row loads a chunk of 16 bytes.
constexpr int kChunk = 8, kStep = 4 * kChunk;
// A warp takes this many adjacent values of K at a time, which are two cache lines.
constexpr int kSpan = 4 * kStep;

struct Params {
  fp8_matrix a, b;
  gemm::Output out;
  uint32_t tiles, tiles_along_m;
};

// Calls visit(m, n) with the corner of each of this block's tiles. Neighbouring blocks share their
// rows of B, which therefore come from memory once.
template <int kTileM, int kTileN, class Visit>
FP8_DEVICE void for_each_tile(const Params& params, Visit visit) {
  wait_for_previous_kernel();
  release_next_kernel();
  for (uint32_t tile = blockIdx.x; tile < params.tiles; tile += gridDim.x) {
    const uint32_t along_n = tile / params.tiles_along_m;
    visit((tile - along_n * params.tiles_along_m) * kTileM, along_n * kTileN);
  }
}

// Adds up the warps' sums for the results from row m and column n on, and writes them.
template <int kRows, int kCols>
FP8_DEVICE void write_sums(const Params& params, const float (&sums)[kWarps][kRows][kCols], int m,
                           int n) {
  const gemm::Output& out = params.out;
  __syncthreads();
  for (int i = threadIdx.x; i < kRows * kCols; i += kThreads) {
    const int row = i / kCols, col = i % kCols;
    if (m + row >= params.a.rows || n + col >= params.b.rows) continue;
    float value = 0;
    FP8_UNROLL for (const auto& of_warp : sums) value += of_warp[row][col];
    const int64_t index = (m + row) * out.stride + n + col;
    if (out.bias) value += load_as_float(out.bias, n + col, out.bias_dtype);
    if (out.add) value += load_as_float(out.data, index, out.dtype);
    store_from_float(out.data, index, out.dtype, value);
  }
  __syncthreads();
}

// Gives zeros outside the matrix. B is read once, so it is kept out of L1, where A stays.
template <bool kIsB>
FP8_DEVICE uint4 load_chunk(const fp8_matrix& matrix, int row, int col) {
  const uint16_t* address = static_cast<const uint16_t*>(matrix.data) + row * matrix.stride + col;
  const int exists = row < int(matrix.rows) && col < int(matrix.cols);
  uint4 chunk{};
#define FP8_LOAD(hints)                                                     \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global" hints    \
               ".v4.b32 {%0, %1, %2, %3}, [%4];}"                           \
               : "+r"(chunk.x), "+r"(chunk.y), "+r"(chunk.z), "+r"(chunk.w) \
               : "l"(address), "r"(exists)                                  \
               : "memory")
  if constexpr (kIsB) {
    FP8_LOAD(".L1::no_allocate.L2::128B");
  } else {
    FP8_LOAD("");
  }
#undef FP8_LOAD
  return chunk;
}

// The MMAs of a tile along N, given those along M. More would leave registers for only one block on
// an SM, which would then read nothing during its epilogue.
constexpr int mmas_along_n(int along_m) { return std::min(along_m, 2); }

// For f16 or bf16 in aligned chunks. A tile has kAlongM × kAlongN MMAs.
//
// A lane gives two MMAs its chunks as they are. That permutes K, but in the same way for A and B.
template <fp8_dtype kDtype, int kAlongM, int kAlongN = mmas_along_n(kAlongM)>
__global__ void __launch_bounds__(kThreads, kAlongM == 1 ? 3 : 2)
    multiply_chunks(const __grid_constant__ Params params) {
  // The steps whose loads are in flight together.
  constexpr int kSteps = kAlongM == 1 ? 4 : 2;
  __shared__ float shared[kWarps][kAlongM * kMmaM][kMmaN];
  const int warp = threadIdx.x / kWarpSize, row = threadIdx.x % kWarpSize / 4,
            quad = threadIdx.x % 4;
  for_each_tile<kAlongM * kMmaM, kAlongN * kMmaN>(params, [&](int m, int n) {
    float sums[kAlongN][kAlongM][4] = {};
    for (int k = warp * kSpan; k < int(params.b.cols);) {
      uint4 a[kSteps][kAlongM], b[kSteps][2 * kAlongN];
      const int col = k + quad * kChunk;
      FP8_UNROLL for (int i = 0; i < 2 * kAlongN; ++i) {
        FP8_UNROLL for (int step = 0; step < kSteps; ++step) {
          b[step][i] = load_chunk<true>(params.b, n + i * kMmaN / 2 + row, col + step * kStep);
        }
      }
      FP8_UNROLL for (int j = 0; j < kAlongM; ++j) {
        FP8_UNROLL for (int step = 0; step < kSteps; ++step) {
          a[step][j] = load_chunk<false>(params.a, m + j * kMmaM + row, col + step * kStep);
        }
      }
      FP8_UNROLL for (int step = 0; step < kSteps; ++step) {
        FP8_UNROLL for (int i = 0; i < kAlongM * kAlongN; ++i) {
          const uint4 top = b[step][i / kAlongM * 2], bottom = b[step][i / kAlongM * 2 + 1];
          const uint4 x = a[step][i % kAlongM];
          float (&four)[4] = sums[i / kAlongM][i % kAlongM];
          gemm::sm80::mma<kDtype>(four, {top.x, bottom.x, top.y, bottom.y}, {x.x, x.y});
          gemm::sm80::mma<kDtype>(four, {top.z, bottom.z, top.w, bottom.w}, {x.z, x.w});
        }
      }
      k += kSteps * kStep;
      if (k % kSpan == 0) k += (kWarps - 1) * kSpan;
    }
    FP8_UNROLL for (int i = 0; i < kAlongN; ++i) {
      FP8_UNROLL for (int j = 0; j < kAlongM; ++j) {
        FP8_UNROLL for (int e = 0; e < 4; ++e) {
          shared[warp][j * kMmaM + 2 * quad + e % 2][e / 2 * kMmaN / 2 + row] = sums[i][j][e];
        }
      }
      write_sums(params, shared, m, n + i * kMmaN);
    }
  });
}

constexpr int kElementTile = 4;

// For f32, and for any K and alignment. Each thread takes every kThreads-th value of K.
template <fp8_dtype kDtype>
__global__ void __launch_bounds__(kThreads)
    multiply_elements(const __grid_constant__ Params params) {
  __shared__ float shared[kWarps][kElementTile][kElementTile];
  const auto load = [](const fp8_matrix& matrix, int row, int col) {
    return row < int(matrix.rows) ? load_as_float(matrix.data, row * matrix.stride + col, kDtype)
                                  : 0;
  };
  for_each_tile<kElementTile, kElementTile>(params, [&](int m, int n) {
    float sums[kElementTile][kElementTile] = {};
    _Pragma("unroll 4") for (int k = threadIdx.x; k < int(params.b.cols); k += kThreads) {
      float b[kElementTile];
      FP8_UNROLL for (int i = 0; i < kElementTile; ++i) b[i] = load(params.b, n + i, k);
      FP8_UNROLL for (int j = 0; j < kElementTile; ++j) {
        const float a = load(params.a, m + j, k);
        FP8_UNROLL for (int i = 0; i < kElementTile; ++i) sums[j][i] = fmaf(a, b[i], sums[j][i]);
      }
    }
    FP8_UNROLL for (int j = 0; j < kElementTile; ++j) {
      if (m + j >= params.a.rows) break;
      FP8_UNROLL for (int i = 0; i < kElementTile; ++i) {
        FP8_UNROLL for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2) {
          sums[j][i] += __shfl_xor_sync(0xFFFFFFFF, sums[j][i], lanes);
        }
        if (threadIdx.x % kWarpSize == 0) shared[threadIdx.x / kWarpSize][j][i] = sums[j][i];
      }
    }
    write_sums(params, shared, m, n);
  });
}

struct Kernel {
  void (*function)(Params);
  int tile_m, tile_n;
};

template <fp8_dtype kDtype, int kAlongM>
Kernel chunk_kernel() {
  return {multiply_chunks<kDtype, kAlongM>, kAlongM * kMmaM, mmas_along_n(kAlongM) * kMmaN};
}

template <fp8_dtype kDtype>
Kernel choose_for(bool has_chunks, int64_t m) {
  if constexpr (kDtype != FP8_DTYPE_F32) {
    if (has_chunks && m <= kMmaM) return chunk_kernel<kDtype, 1>();
    if (has_chunks && m <= 2 * kMmaM) return chunk_kernel<kDtype, 2>();
    if (has_chunks) return chunk_kernel<kDtype, 4>();
  }
  return {multiply_elements<kDtype>, kElementTile, kElementTile};
}

Kernel choose(fp8_dtype dtype, bool has_chunks, int64_t m) {
  if (dtype == FP8_DTYPE_BF16) return choose_for<FP8_DTYPE_BF16>(has_chunks, m);
  if (dtype == FP8_DTYPE_F16) return choose_for<FP8_DTYPE_F16>(has_chunks, m);
  return choose_for<FP8_DTYPE_F32>(has_chunks, m);
}

bool has_chunks(const fp8_matrix& matrix) {
  return matrix.cols % kChunk == 0 && matrix.stride % kChunk == 0 && is_aligned(matrix.data, 16);
}

}  // namespace

void launch(const fp8_gemm_args& args, cudaStream_t stream) {
  const Kernel kernel = choose(args.b.dtype, has_chunks(args.a) && has_chunks(args.b), args.a.rows);
  const int64_t along_m = ceil_div(args.a.rows, kernel.tile_m);
  const int64_t tiles = along_m * ceil_div(args.b.rows, kernel.tile_n);
  if (tiles > INT32_MAX) {
    fail(FP8_ERROR_UNSUPPORTED, "`out` needs ", tiles, " thread blocks, but the limit is ",
         INT32_MAX, "; split it by rows");
  }
  const Params params{args.a, args.b, gemm::Output::of(args, {}), uint32_t(tiles),
                      uint32_t(along_m)};
  const unsigned blocks = std::min<int64_t>(tiles, args.sm_limit ? args.sm_limit : INT32_MAX);
  Launch launch{blocks, kThreads, stream};
  launch.pdl = !args.sm_limit && !(args.flags & FP8_GEMM_NO_OVERLAP);
  launch_kernel(kernel.function, launch, params);
}

void load_kernels() {
  for (const fp8_dtype dtype : {FP8_DTYPE_F32, FP8_DTYPE_F16, FP8_DTYPE_BF16}) {
    load_kernel(choose(dtype, false, 1).function);
    for (const int mmas : {1, 2, 4}) load_kernel(choose(dtype, true, mmas * kMmaM).function);
  }
}

}  // namespace fp8::unquantized
