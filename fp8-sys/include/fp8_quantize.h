#ifdef __cplusplus
extern "C" {
#endif

/* ---- Casts and quantization ---------------------------------------------------------------
 *
 * Layout      Any width and stride, and no alignment beyond the element's. Rows that start at
 *             multiples of 8 elements and 16 bytes, and hold a multiple of 8, are the fastest.
 * Optional    A matrix is absent if its `dtype` is 0.
 * Overlap     An output overlaps no input and no other output, unless it says so.
 * Blocks      Scales cover the tensor {WHOLE, WHOLE}, rows {1, WHOLE}, columns {WHOLE, 1}, groups
 *             {1, 128} or {128, 1}, or blocks {128, 128}. Those at the edges may be ragged.
 * Arithmetic  Each step is one f32 operation, rounded to nearest even, with subnormals kept.
 * amax        The largest magnitude: NaN if any value is NaN, and 0 if there are no values.
 * NaN         Encodes as 0x7F, or 0x80 in the FNUZ formats. Its sign and payload are not kept.
 * Workspace   Aligned to 16 bytes. Its contents on entry do not matter. A size query needs no GPU
 *             and ignores every pointer, and its answer also serves any smaller number of rows.
 */

typedef int32_t fp8_overflow;
enum {
  /** Magnitudes beyond the largest, infinities too, become the largest. NaN stays NaN. */
  FP8_OVERFLOW_SATURATE = 0,
  /** What rounds to beyond the largest becomes an infinity in E5M2, and NaN in the others. */
  FP8_OVERFLOW_NON_FINITE = 1
};

typedef struct fp8_cast_args {
  size_t struct_size;
  /** Of one shape. One is FP8, and the other is f32, f16 or bf16. */
  fp8_matrix in;
  fp8_matrix out;
  /** Ignored by a cast from FP8, which is exact. */
  fp8_overflow overflow;
} fp8_cast_args;

/** Converts to or from FP8 with no scale, rounding once. */
FP8_API fp8_status fp8_cast(fp8_context* context, const fp8_cast_args* args, void* stream);

typedef struct fp8_amax_args {
  size_t struct_size;
  /** f32, f16 or bf16. */
  fp8_matrix in;
  /** f32, f16 or bf16, packed, and shaped like the scales of such blocks. It is overwritten. */
  fp8_matrix out;
  int64_t block_rows;
  int64_t block_cols;
  /** Scratch memory of fp8_amax_workspace_size() bytes. */
  void* workspace;
  size_t workspace_bytes;
} fp8_amax_args;

/** Finds the amax of each block. FP8_SCALING_GIVEN_AMAX takes it from there. */
FP8_API fp8_status fp8_amax(fp8_context* context, const fp8_amax_args* args, void* stream);

FP8_API fp8_status fp8_amax_workspace_size(const fp8_amax_args* args, size_t* bytes);

/** How an amax becomes a multiplier. With `largest` the format's largest finite value:
 *
 *     m = largest / max(min(amax, max_amax), 1e-12f)
 *     m = max(min(m * 2^-margin, max_multiplier), FLT_MIN)
 *     m = m rounded down to a power of two, if `power_of_two`
 *
 * An amax that is NaN or infinite gives NaN, whatever the limits.
 */
typedef struct fp8_scale_rule {
  /** Optional limits: finite, and at least FLT_MIN. */
  float max_amax;
  float max_multiplier;
  /** Powers of two of headroom, from 0 to 64. */
  int32_t margin;
  int32_t power_of_two;
} fp8_scale_rule;

typedef int32_t fp8_scaling;
enum {
  /** m = rule(the block's amax); code = saturate(value * m); scale = 1 / m. So a NaN or an
   * infinity makes the scale and every code of its own block NaN. */
  FP8_SCALING_DYNAMIC = 0,
  /** The same, with m = rule(given). */
  FP8_SCALING_GIVEN_AMAX = 1,
  /** code = saturate(value * given); scale = 1 / given. */
  FP8_SCALING_GIVEN_MULTIPLIER = 2,
  /** code = saturate(value / given); scale = given. */
  FP8_SCALING_GIVEN_SCALE = 3
};

/** One quantized result, and how to scale it. */
typedef struct fp8_quantize_output {
  /** Any FP8 format. */
  fp8_matrix codes;
  /** The blocks of `codes`, and where their scales go. `data` may be NULL if a multiplier or a
   * scale is given. */
  fp8_scales scales;
  fp8_scaling scaling;
  /** One f32 for each block, laid out like `scales`. NULL under FP8_SCALING_DYNAMIC. */
  const float* given;
  /** Ignored if a multiplier or a scale is given. */
  fp8_scale_rule rule;
} fp8_quantize_output;

/** What turns a row x of the input into the values to quantize. They stay in f32.
 *
 * The norms sum in a fixed but unspecified order, and they and SiLU use fast approximations, so
 * their values are good to about 1e-5 and not to the bit.
 */
typedef int32_t fp8_producer;
enum {
  /** x, or x * in_scale if the input is FP8. */
  FP8_PRODUCER_NONE = 0,
  /** (x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias */
  FP8_PRODUCER_LAYER_NORM = 1,
  /** x / sqrt(mean(x^2) + epsilon) * weight */
  FP8_PRODUCER_RMS_NORM = 2,
  /** x / (1 + exp(-x)) * up */
  FP8_PRODUCER_SILU_MUL = 3
};

/** A field that the producer does not use must be absent. A producer other than NONE needs an
 * input that is not FP8, no `transposed`, and scales for the tensor, rows or {1, 128} groups. */
typedef struct fp8_quantize_args {
  size_t struct_size;
  /** f32, f16 or bf16; or any FP8 format with `in_scales`, to requantize. */
  fp8_matrix in;
  fp8_scales in_scales;
  /** At least one of these has codes. Those of `out` have the input's shape. Those of
   * `transposed` are cols x rows, and its blocks and scales are stated for that shape. */
  fp8_quantize_output out;
  fp8_quantize_output transposed;
  /** Optional: 1 x 1, in f32, f16 or bf16. Overwritten with the amax of all the values, taken
   * after the producer and before any multiplier. */
  fp8_matrix amax;
  fp8_producer producer;
  /** For the norms: finite and positive, or 0 for 1e-5. */
  float epsilon;
  /** Optional, for the norms (`bias` for LayerNorm alone): 1 x cols, in f32, f16 or bf16. */
  fp8_matrix weight;
  fp8_matrix bias;
  /** Optional, for RMSNorm, with the input's shape and dtype: x = in + residual, rounded to that
   * dtype. `residual_out`, also optional, receives that x, and may be `residual` itself. */
  fp8_matrix residual;
  fp8_matrix residual_out;
  /** For SiLU-multiply, with the input's shape and dtype. */
  fp8_matrix up;
  /** Scratch memory of fp8_quantize_workspace_size() bytes. It takes none unless `amax` is
   * present or a dynamic scale spans the tensor, a column, or a row beside `transposed`. */
  void* workspace;
  size_t workspace_bytes;
} fp8_quantize_args;

/** Produces values, scales them and casts them to FP8, in one orientation or both.
 *
 * The scales of an empty matrix are still written, where it has any.
 */
FP8_API fp8_status fp8_quantize(fp8_context* context, const fp8_quantize_args* args, void* stream);

FP8_API fp8_status fp8_quantize_workspace_size(const fp8_quantize_args* args, size_t* bytes);

typedef struct fp8_dequantize_args {
  size_t struct_size;
  /** Any FP8 format. */
  fp8_matrix codes;
  fp8_scales scales;
  /** f32, f16 or bf16, of the same shape. */
  fp8_matrix out;
} fp8_dequantize_args;

/** out = code * scale in f32, then rounded to the output's dtype. */
FP8_API fp8_status fp8_dequantize(fp8_context* context, const fp8_dequantize_args* args,
                                  void* stream);

typedef struct fp8_count_codes_args {
  size_t struct_size;
  /** Any FP8 format. */
  fp8_matrix codes;
  /** Two counts, overwritten: the codes that are +-0, then those that are +-largest. */
  uint64_t* counts;
} fp8_count_codes_args;

/** Counts the codes at each end of the format's range, to show underflow and saturation. */
FP8_API fp8_status fp8_count_codes(fp8_context* context, const fp8_count_codes_args* args,
                                   void* stream);

typedef int32_t fp8_amax_choice;
enum { FP8_AMAX_CHOICE_MAX = 0, FP8_AMAX_CHOICE_MOST_RECENT = 1 };

/** The delayed-scaling state of any number of tensors. Each vector has one f32 for each. */
typedef struct fp8_update_scales_args {
  size_t struct_size;
  /** f32, a row for each tensor, newest first, at least one column. Start it at zero. */
  fp8_matrix history;
  /** This step's amax, as fp8_quantize() wrote it. */
  const float* amax;
  /** What to give to the next fp8_quantize(). Start it at one. */
  float* multipliers;
  /** Optional: set to 1 / multiplier whenever the multiplier is set. */
  float* scales;
  /** Optional: one flag, set to 1 if any amax is NaN or infinite. Only the caller clears it. */
  uint32_t* non_finite;
  /** The FP8 format that the multipliers are for. */
  fp8_dtype dtype;
  fp8_amax_choice choice;
  fp8_scale_rule rule;
} fp8_update_scales_args;

/** Ends a step of delayed scaling.
 *
 * Each history moves one place to the right and takes |amax| at the front. The multiplier becomes
 * rule(the history's amax), or rule(|amax|) for MOST_RECENT. An amax that is zero, NaN or infinite
 * leaves its tensor's history, multiplier and scale as they were.
 */
FP8_API fp8_status fp8_update_scales(fp8_context* context, const fp8_update_scales_args* args,
                                     void* stream);

#ifdef __cplusplus
}
#endif
