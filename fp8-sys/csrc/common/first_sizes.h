// The size of each argument struct in the first release that had it, which is the smallest
// `struct_size` that the library accepts. These never change, and a new struct needs a line here.
#pragma once

#include "fp8.h"

namespace fp8 {

constexpr size_t first_size(const fp8_device_info*) { return 136; }
constexpr size_t first_size(const fp8_cast_args*) { return 96; }
constexpr size_t first_size(const fp8_amax_args*) { return 120; }
constexpr size_t first_size(const fp8_quantize_args*) { return 584; }
constexpr size_t first_size(const fp8_dequantize_args*) { return 128; }
constexpr size_t first_size(const fp8_count_codes_args*) { return 56; }
constexpr size_t first_size(const fp8_update_scales_args*) { return 104; }
constexpr size_t first_size(const fp8_column_sums_args*) { return 112; }
constexpr size_t first_size(const fp8_combine_rows_args*) { return 152; }
constexpr size_t first_size(const fp8_copy_args*) { return 88; }
constexpr size_t first_size(const fp8_write_rows_args*) { return 104; }
constexpr size_t first_size(const fp8_gemm_batch*) { return 88; }
constexpr size_t first_size(const fp8_gemm_args*) { return 312; }
constexpr size_t first_size(const fp8_gate*) { return 80; }
constexpr size_t first_size(const fp8_gemm_problem*) { return 80; }
constexpr size_t first_size(const fp8_sparse_prune_args*) { return 128; }
constexpr size_t first_size(const fp8_sparse_check_args*) { return 64; }
constexpr size_t first_size(const fp8_sparse_packing_args*) { return 80; }
constexpr size_t first_size(const fp8_sparse_portable_args*) { return 112; }
constexpr size_t first_size(const fp8_quantize_backward_args*) { return 760; }
constexpr size_t first_size(const fp8_route_args*) { return 88; }
constexpr size_t first_size(const fp8_quantize_scatter_args*) { return 160; }
constexpr size_t first_size(const fp8_quantize_grouped_args*) { return 272; }
constexpr size_t first_size(const fp8_pad_groups_args*) { return 104; }
constexpr size_t first_size(const fp8_combine_rows_backward_args*) { return 224; }

}  // namespace fp8
