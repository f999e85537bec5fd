// The planner: a problem and facts about a device go in, and a plan comes out. It needs no GPU.
#pragma once

#include "gemm/params.h"
#include "gemm/planner/plan.h"

namespace fp8::gemm {

// Why a plan cannot serve a problem, or null if it can.
const char* find_objection(const Plan& plan, const Problem& problem, const fp8_device_info& device);

// Whether the kernel can number the patches of a grouped GEMM, however its `rows` are spread.
bool can_count_group_patches(int64_t rows, int64_t n, int64_t groups);

// Cuts a problem up as a plan says.
Tiling make_tiling(const Plan& plan, const Problem& problem, const fp8_device_info& device);

// The plans that serve a problem, by rising estimated time. There is always one.
std::vector<const Plan*> rank_plans(const Problem& problem, const fp8_device_info& device);

}  // namespace fp8::gemm
