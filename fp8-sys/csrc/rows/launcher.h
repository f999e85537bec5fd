// Launches the kernels that convert, move, sort and sum rows. The arguments have been checked, and
// an empty output launches nothing.
#pragma once

#include <cuda_runtime_api.h>

#include "common/basics.h"

namespace fp8::rows {

// Between f32, f16 and bf16.
void convert(const fp8_matrix& in, const fp8_matrix& out, cudaStream_t stream);

void copy(const fp8_matrix& in, const fp8_matrix& out, cudaStream_t stream);

// Without `indices`, row i of the input goes to row i of the output.
void write_rows(const fp8_write_rows_args& args, cudaStream_t stream);
void transpose(const fp8_matrix& in, const fp8_matrix& out, cudaStream_t stream);
void combine(const fp8_combine_rows_args& args, cudaStream_t stream);
void combine_backward(const fp8_combine_rows_backward_args& args, cudaStream_t stream);
void route(const fp8_route_args& args, cudaStream_t stream);
void pad_groups(const fp8_pad_groups_args& args, int32_t limit, cudaStream_t stream);

size_t column_sums_workspace_bytes(const fp8_matrix& in);
void sum_columns(const fp8_column_sums_args& args, cudaStream_t stream);

void load_kernels();

}  // namespace fp8::rows
