// A GEMM's arguments in the form that every kernel takes.
#pragma once

#include "common/scale_rule.h"

namespace fp8::gemm {

// A block of scales spans this many values of K. Precise accumulation promotes this often.
constexpr int kBlockK = 128;

// The size and the scales of A or B.
struct Operand {
  int size;        // M or N.
  int batch_step;  // 1 if each GEMM of a batch has its own matrix, and 0 if they share one.
  // Rows share their scales in blocks of 2^scale_shift, and the next block's are scale_step on.
  int scale_shift, scale_step;
  const float* scales;  // Null if there are none.
  int64_t scales_stride;

  // `stride` and `scales_stride` lead from one GEMM of `batch` to the next.
  static Operand of(const fp8_matrix& matrix, const fp8_scales& scales, const fp8_gemm_batch& batch,
                    int64_t stride, int64_t scales_stride) {
    return {int(matrix.rows),
            batch.count > 1 && stride != 0,
            scales.block_rows == kBlockK ? __builtin_ctz(kBlockK) : 0,
            scales.block_rows == FP8_WHOLE_AXIS ? 0 : int(scales.cols),
            scales.data,
            scales_stride};
  }

  FP8_HOST_DEVICE const float* scales_of(int batch) const { return scales + batch * scales_stride; }
  FP8_HOST_DEVICE int64_t scale_index(int row) const {
    return int64_t{row >> scale_shift} * scale_step;
  }
};

// The GEMMs of one launch. A plain GEMM is a batch of one.
struct Batch {
  int count;
  // The contiguous layout of a grouped GEMM: each group starts where the one before it ends.
  bool contiguous;
  // The groups divide K, and not M.
  bool along_k;
  // For a grouped GEMM, where each group ends. The kernel clamps the values to `limit`.
  const int32_t* ends;
  int limit;

  static Batch of(const fp8_gemm_args& args, const fp8_gemm_batch& batch) {
    const bool along_k = args.flags & FP8_GEMM_GROUPS_ALONG_K;
    return {int(batch.count), batch.offsets != nullptr, along_k,
            batch.offsets ? batch.offsets : batch.counts,
            int(along_k ? args.a.cols - batch.count * kBlockK : args.a.rows)};
  }

  FP8_HOST_DEVICE bool grouped() const { return ends != nullptr; }
  // Along K, the block at which a group's values lie, if they start at offset `begin`.
  FP8_HOST_DEVICE static int first_block(int index, int begin) { return begin / kBlockK + index; }
};

// The output, and what the epilogue applies after the scales.
struct Output {
  void* data;
  int64_t stride, batch_stride;
  fp8_dtype dtype;
  bool add;
  const float* multiplier;  // Optional.
  float* amax;              // Optional. Zero when the kernel starts.
  const void* bias;         // Optional.
  int64_t bias_stride;
  fp8_dtype bias_dtype;

  static Output of(const fp8_gemm_args& args, const fp8_gemm_batch& batch) {
    return {args.out.data,
            args.out.stride,
            batch.out_stride,
            args.out.dtype,
            (args.flags & FP8_GEMM_ADD_TO_OUTPUT) != 0,
            args.out_multiplier,
            args.out_amax,
            args.bias.data,
            batch.bias_stride,
            args.bias.dtype};
  }
};

// The gated epilogue. B has the rows of the gate, and then as many of the up projection.
struct Gate {
  fp8_activation activation;  // Zero if there is none.
  // For FP8 output, its scales in 1×128 blocks.
  float* scales;
  int64_t scales_stride, scales_batch_stride;
  ScaleRule rule;

  FP8_HOST_DEVICE float& scale_at(int batch, int m, int n) const {
    return scales[batch * scales_batch_stride + m * scales_stride + n / kBlockK];
  }
};

}  // namespace fp8::gemm
