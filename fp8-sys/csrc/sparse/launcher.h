// Launches the kernels that prune, check and convert 2:4 matrices. The arguments have been checked.
#pragma once

#include <cuda_runtime_api.h>

#include "common/basics.h"

namespace fp8::sparse {

constexpr int kGroupCols = 4;

// A search's result if the pattern holds. Otherwise it is `row * cols + col` of the first bad
// group.
constexpr uint64_t kNoViolation = ~uint64_t{0};

// `bitmask` is a matrix of bytes.
struct PortableMatrix {
  fp8_matrix values, bitmask;
};

// `scores.data` is null to prune by magnitude.
void launch_prune(const fp8_matrix& in, const fp8_matrix& scores, const fp8_matrix& out,
                  cudaStream_t stream);

// Each lowers `*first`, atomically, to the first group of four that has more than two non-zeros, or
// whose mask does not have exactly two bits set.
void launch_find_dense_group(const fp8_matrix& in, uint64_t* first, cudaStream_t stream);
void launch_find_invalid_mask(const fp8_matrix& bitmask, uint64_t* first, cudaStream_t stream);

// Keeps the two largest magnitudes of each group, so a 2:4 matrix loses nothing.
void launch_pack(const fp8_matrix& dense, void* packed, cudaStream_t stream);
void launch_pack(const PortableMatrix& portable, void* packed, cudaStream_t stream);
void launch_unpack(void* packed, const fp8_matrix& dense, cudaStream_t stream);
void launch_unpack(void* packed, const PortableMatrix& portable, cudaStream_t stream);

void load_pattern_kernels();
void load_conversion_kernels();

}  // namespace fp8::sparse
