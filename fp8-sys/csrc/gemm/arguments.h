// The rules for a GEMM's arguments. None of them needs a GPU.
#pragma once

#include <optional>

#include "common/checks.h"
#include "gemm/planner/plan.h"

namespace fp8::gemm {

enum class Engine { kTensorCores, kReference };

// A copy of what the caller passed.
struct Request {
  fp8_gemm_args args;
  // A plain GEMM is a batch of one.
  fp8_gemm_batch batch;
  // Given for a sparse B.
  std::optional<size_t> packed_bytes;
};

// A call whose arguments obey every rule.
struct Call : Request {
  Problem problem;
  // Each covers the whole batch.
  Region a, b, a_scales, b_scales, bias, multiplier, out, amax, ends;
};

Request read_request(const fp8_gemm_args* args, std::optional<size_t> packed_bytes);
Call check_call(const Request& request, Engine engine);

// These return copies of what they checked.
Problem check_problem(const Problem* problem);
fp8_device_info check_device(const fp8_device_info* device);

// TMA's coordinates have 32 bits, and a patch may reach past the matrix's edge.
constexpr int64_t kMaxSize = (int64_t{1} << 31) - 4096;
constexpr int kTmaAlignment = 16;
constexpr int64_t kMaxTmaPitch = int64_t{1} << 40;

}  // namespace fp8::gemm
