// The rules for a GEMM's arguments. None of them needs a GPU.
#pragma once

#include <optional>

#include "common/checks.h"
#include "gemm/planner/plan.h"

namespace fp8::gemm {

enum class Engine { kTensorCores, kReference };

// A call whose arguments obey every rule.
struct Call {
  fp8_gemm_args args;
  // A plain GEMM is a batch of one.
  fp8_gemm_batch batch;
  Problem problem;
  // Each covers the whole batch.
  Region a, b, a_scales, b_scales, bias, multiplier, out, amax, ends;
};

// `packed_bytes` is given for a sparse B.
Call check_call(const fp8_gemm_args* args, Engine engine, std::optional<size_t> packed_bytes);

// These return copies of what they checked.
Problem check_problem(const Problem* problem);
fp8_device_info check_device(const fp8_device_info* device);

// TMA's coordinates have 32 bits, and a patch may reach past the matrix's edge.
constexpr int64_t kMaxSize = (int64_t{1} << 31) - 4096;
constexpr int kTmaAlignment = 16;
constexpr int64_t kMaxTmaPitch = int64_t{1} << 40;

}  // namespace fp8::gemm
