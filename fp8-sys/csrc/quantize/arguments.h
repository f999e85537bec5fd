// Checks the arguments of casts and quantization, and restates them for the kernels.
#pragma once

#include "common/checks.h"
#include "quantize/passes.h"

namespace fp8::quantize {

// A matrix with data but no dtype counts as given, so that its checks report the mistake.
inline bool is_given(const fp8_matrix& matrix) { return is_present(matrix) || matrix.data; }

void check_shape(const char* name, const fp8_matrix& matrix, Shape expected, const char* reason);

// Checks the scale block of a matrix of this shape. The result is indexed by the input's rows and
// columns, even if the matrix is a `transposed` output.
ScaleBlocks read_blocks(const char* name, Shape block, Shape shape, bool transposed = false);

Rule read_rule(const char* name, const fp8_scale_rule& rule, fp8_dtype format);

struct QuantizeRegions {
  Region in, in_scales, second, weight, bias, indices, given[2];
  Region codes[2], scales[2], amax, residual_out;
};

Job read_quantize(const fp8_quantize_args& args, int64_t heads, QuantizeRegions& regions);
Job read_amax(const fp8_amax_args& args, Region& in, Region& out);

// For the workspace size queries, which ignore pointers: replaces each with one that is valid.
void disregard_pointers(fp8_quantize_args& args);
void disregard_pointers(fp8_amax_args& args);

}  // namespace fp8::quantize
