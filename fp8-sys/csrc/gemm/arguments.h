// The rules for a GEMM's arguments. None of them needs a GPU.
#pragma once

#include <optional>

#include "common/checks.h"
#include "gemm/operands.h"

namespace fp8::gemm {

using Problem = fp8_gemm_problem;

enum class Engine { kTensorCores, kReference };

// A copy of what the caller passed.
struct Request {
  fp8_gemm_args args;
  // A plain GEMM is a batch of one.
  fp8_gemm_batch batch;
  // Given for a sparse B.
  std::optional<size_t> packed_bytes;
  // Given for a gated GEMM.
  std::optional<fp8_gate> gate;
};

// A call whose arguments obey every rule.
struct Call : Request {
  Problem problem;
  // The memory of each argument, over the whole batch.
  Region a, b, a_scales, b_scales, bias, multiplier, out, out_scales, amax, ends;
  Gate gating;

  Operand a_operand() const {
    return Operand::of(args.a, args.a_scales, batch, batch.a_stride, batch.a_scales_stride);
  }
  Operand b_operand() const {
    return Operand::of(args.b, args.b_scales, batch, batch.b_stride, batch.b_scales_stride);
  }
};

Request read_request(const fp8_gemm_args* args, std::optional<size_t> packed_bytes);
Request read_gated_request(const fp8_gemm_args* args, const fp8_gate* gate);
Call check_call(const Request& request, Engine engine);

// These return copies of what they checked.
Problem check_problem(const Problem* problem);
fp8_device_info check_device(const fp8_device_info* device);

// TMA's coordinates have 32 bits, and a cluster tile may reach past the matrix's edge.
constexpr int64_t kMaxSize = (int64_t{1} << 31) - 4096;
constexpr int kTmaAlignment = 16;
constexpr int64_t kMaxTmaPitch = int64_t{1} << 40;

}  // namespace fp8::gemm
