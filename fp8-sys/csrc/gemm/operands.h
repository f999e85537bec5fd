// A GEMM's arguments in the form that every kernel takes.
#pragma once

#include "common/basics.h"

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
  // The contiguous layout of a grouped GEMM: the groups' rows follow each other in one matrix.
  bool contiguous;
  // For a grouped GEMM, the row at which each group ends. The kernel clamps the values.
  const int32_t* ends;

  static Batch of(const fp8_gemm_batch& batch) {
    return {int(batch.count), batch.offsets != nullptr,
            batch.offsets ? batch.offsets : batch.counts};
  }

  FP8_HOST_DEVICE bool grouped() const { return ends != nullptr; }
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

}  // namespace fp8::gemm
