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
  Problem problem;
  Region a, b, a_scales, b_scales, bias, multiplier, out, amax;
};

// `packed_bytes` is given for a sparse B.
Call check_call(const fp8_gemm_args* args, Engine engine, std::optional<size_t> packed_bytes);

// These return copies of what they checked.
Problem check_problem(const Problem* problem);
fp8_device_info check_device(const fp8_device_info* device);

}  // namespace fp8::gemm
