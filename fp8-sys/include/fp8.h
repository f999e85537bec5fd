/* FP8 casts, quantization and GEMMs for NVIDIA GPUs from Ampere on.
 *
 * A value is stored as an 8-bit code, and a block of values shares an f32 scale. This program runs
 * a linear layer, y = x * w^T, with a scale for each row of x and of w:
 *
 *     #include <cuda_runtime_api.h>
 *     #include <fp8.h>
 *     #include <stdio.h>
 *     #include <stdlib.h>
 *
 *     enum { M = 1, N = 2, K = 16 };
 *
 *     static void check(fp8_status status) {
 *       if (status == FP8_SUCCESS) return;
 *       fprintf(stderr, "error: %s\n", fp8_last_error());
 *       exit(EXIT_FAILURE);
 *     }
 *
 *     // Memory that both the host and the GPU can reach, which keeps this example short.
 *     static void* allocate(size_t bytes) {
 *       void* memory = NULL;
 *       if (cudaMallocManaged(&memory, bytes, cudaMemAttachGlobal) != cudaSuccess) abort();
 *       return memory;
 *     }
 *
 *     static fp8_quantize_output quantize(fp8_context* context, const float* values, int rows) {
 *       const fp8_matrix codes = fp8_make_matrix(allocate(rows * K), rows, K, K, FP8_DTYPE_E4M3);
 *       const fp8_quantize_args args = {
 *           .struct_size = sizeof args,
 *           .in = fp8_make_matrix(values, rows, K, K, FP8_DTYPE_F32),
 *           .out.codes = codes,
 *           .out.scales = fp8_make_scales(allocate(rows * 4), codes, 1, FP8_WHOLE_AXIS),
 *       };
 *       check(fp8_quantize(context, &args, NULL));
 *       return args.out;
 *     }
 *
 *     int main(void) {
 *       fp8_context* context;
 *       check(fp8_context_create(FP8_ABI_VERSION, 0, 0, &context));
 *       float *x = allocate(M * K * 4), *w = allocate(N * K * 4), *y = allocate(M * N * 4);
 *       for (int i = 0; i < M * K; i++) x[i] = 0.5f;
 *       for (int i = 0; i < N * K; i++) w[i] = i < K ? 1 : -3;
 *
 *       const fp8_quantize_output xq = quantize(context, x, M), wq = quantize(context, w, N);
 *       const fp8_gemm_args args = {
 *           .struct_size = sizeof args,
 *           .a = xq.codes,
 *           .a_scales = xq.scales,
 *           .b = wq.codes,
 *           .b_scales = wq.scales,
 *           .out = fp8_make_matrix(y, M, N, N, FP8_DTYPE_F32),
 *       };
 *       check(fp8_gemm(context, &args, NULL));
 *       if (cudaDeviceSynchronize() != cudaSuccess) abort();
 *       printf("%g %g\n", y[0], y[1]);  // 8 -24
 *       fp8_context_destroy(context);
 *     }
 *
 * These rules hold for every function. A section, a struct or a function may add its own.
 *
 * Values     real = code * scale. The reciprocal of a scale is called the multiplier.
 * Layouts    Matrices are row-major, with adjacent elements along a row and a stride between rows.
 *            Scales are packed. Each field of an argument struct states its shape and dtypes.
 * Memory     Data pointers are device pointers, and scales are read on the device. No call
 *            allocates device memory or synchronizes unless it says so, so calls can be captured
 *            in a CUDA graph.
 * Streams    A `stream` is a cudaStream_t or a CUstream of the device's primary context. NULL is
 *            the legacy default stream. A function that takes one queues all its work there, and
 *            the memory that it names must last until that has run. The others queue nothing.
 * Errors     A call that fails has written nothing, and fp8_last_error() says why.
 * Threads    Any thread may call any function, with a shared context and shared plans. The thread's
 *            current CUDA device is left as it was. Streams that run at once need a workspace each.
 * Structs    Zero an argument struct, set `struct_size` to its sizeof, then fill it in. Zero is
 *            the default of every optional field. Structs are on the host, and none is used after
 *            the call returns.
 * Inputs     No call writes to an input. Inputs and outputs share their struct types, so a pointer
 *            to const goes in through fp8_make_matrix(), fp8_make_scales() or fp8_input().
 */
#ifndef FP8_H
#define FP8_H

#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__)
#define FP8_API __attribute__((visibility("default")))
#else
#define FP8_API
#endif

/* Gives a pointer to const the type of a field that is an input of one function and an output of
 * another, such as `packed`. */
#ifdef __cplusplus
extern "C++" template <class T>
inline T* fp8_input(const T* data) {
  return const_cast<T*>(data);
}

extern "C" {
#else
static inline void* fp8_input(const void* data) { return (void*)(uintptr_t)data; }
#endif

/* ---- Versions and errors ---------------------------------------------------------------- */

/** The library's version, as "major.minor.patch". */
FP8_API const char* fp8_version(void);

/** Changes only if a program built against an older header would stop working. */
#define FP8_ABI_VERSION 1

/** The FP8_ABI_VERSION that the library was built with. */
FP8_API int32_t fp8_abi_version(void);

typedef int32_t fp8_status;
enum {
  FP8_SUCCESS = 0,
  /** A shape, dtype, scale, stride, pointer or option breaks a rule. */
  FP8_ERROR_INVALID_ARGUMENT = 1,
  /** The request is well formed, but this GPU or library cannot serve it. */
  FP8_ERROR_UNSUPPORTED = 2,
  /** There is no driver, it is too old, or it has no such GPU. */
  FP8_ERROR_NO_DEVICE = 3,
  FP8_ERROR_OUT_OF_MEMORY = 4,
  /** CUDA reported some other failure. */
  FP8_ERROR_CUDA = 5
};

/** The message of this thread's latest failure, valid until its next one. Never NULL. */
FP8_API const char* fp8_last_error(void);

/* ---- Contexts --------------------------------------------------------------------------- */

/** The library's state for one GPU. It holds no device memory of its own. */
typedef struct fp8_context fp8_context;

enum {
  /** Do not ask the driver whether each pointer lies in memory that this GPU can reach. */
  FP8_CONTEXT_TRUST_POINTERS = 1
};

/** Opens the GPU with ordinal `device`, which fails if it is older than Ampere or this build has no
 * code for it. `flags` are FP8_CONTEXT_*.
 *
 * Pass FP8_ABI_VERSION as `abi_version`. A library of another version answers
 * FP8_ERROR_UNSUPPORTED and names both, so this signature is the same in every version.
 */
FP8_API fp8_status fp8_context_create(int32_t abi_version, int32_t device, uint32_t flags,
                                      fp8_context** context);

/** Frees a context that no other thread is using, or does nothing given NULL. Work and graphs made
 * with it stay valid. */
FP8_API void fp8_context_destroy(fp8_context* context);

/** Loads every kernel now, so that no later call or capture pays for it. May synchronize. */
FP8_API fp8_status fp8_context_warm_up(fp8_context* context);

/** The GPU's compute capability as major * 10 + minor, such as 90 for Hopper. 0 given NULL. */
FP8_API int32_t fp8_context_compute_capability(const fp8_context* context);

/** What the planner knows about a GPU. */
typedef struct fp8_device_info {
  size_t struct_size;
  char name[64];
  int32_t sm_count;
  int32_t sm_clock_khz;
  /** The most shared memory that one block can have. */
  int64_t shared_memory_bytes;
  int64_t l2_bytes;
  /** The peak bandwidth of device memory, in bytes a second. */
  int64_t memory_bandwidth;
  /** Entry i: how many clusters of i + 1 blocks run at once, at one block to an SM. */
  int32_t resident_clusters[8];
} fp8_device_info;

/** Fills `info`, whose `struct_size` the caller has set. */
FP8_API fp8_status fp8_context_device_info(const fp8_context* context, fp8_device_info* info);

/* ---- Matrices and scales ---------------------------------------------------------------- */

typedef int32_t fp8_dtype;
enum {
  FP8_DTYPE_F32 = 1,
  FP8_DTYPE_F16 = 2,
  FP8_DTYPE_BF16 = 3,
  FP8_DTYPE_E4M3 = 4,
  FP8_DTYPE_E5M2 = 5,
  FP8_DTYPE_E4M3FNUZ = 6,
  FP8_DTYPE_E5M2FNUZ = 7
};

/** A row-major matrix. A vector is a matrix of one row. `data` may be NULL if it is empty. */
typedef struct fp8_matrix {
  void* data;
  int64_t rows;
  int64_t cols;
  /** Elements from the start of one row to the next: at least `cols`. */
  int64_t stride;
  fp8_dtype dtype;
} fp8_matrix;

/** A block extent that spans its whole axis. */
#define FP8_WHOLE_AXIS 0

/** Packed row-major f32 scales, one for each block of a matrix.
 *
 * The block is stated, and `rows` and `cols` must agree with it: ceil(size / extent), or 1 along
 * a whole axis. Per tensor is {WHOLE, WHOLE}, per row {1, WHOLE}, per column {WHOLE, 1}.
 */
typedef struct fp8_scales {
  float* data;
  int64_t rows;
  int64_t cols;
  int64_t block_rows;
  int64_t block_cols;
} fp8_scales;

/** A matrix over `data`, which may point to const if the matrix is an input. */
static inline fp8_matrix fp8_make_matrix(const void* data, int64_t rows, int64_t cols,
                                         int64_t stride, fp8_dtype dtype) {
  const fp8_matrix matrix = {fp8_input(data), rows, cols, stride, dtype};
  return matrix;
}

/** The scales at `data` of such blocks of `matrix`. `data` may point to const for an input. */
static inline fp8_scales fp8_make_scales(const float* data, fp8_matrix matrix, int64_t block_rows,
                                         int64_t block_cols) {
  const fp8_scales scales = {
      fp8_input(data), block_rows > 0 ? (matrix.rows + block_rows - 1) / block_rows : 1,
      block_cols > 0 ? (matrix.cols + block_cols - 1) / block_cols : 1, block_rows, block_cols};
  return scales;
}

/* ---- Casts and quantization ---------------------------------------------------------------
 *
 * Layout      Any width and stride, and no alignment beyond the element's. Rows that start at
 *             multiples of 8 elements and 16 bytes, and hold a multiple of 8, are the fastest.
 * Optional    A matrix is absent if its `dtype` is 0.
 * Overlap     An output overlaps no input and no other output, unless it says so.
 * Blocks      Scales cover the tensor {WHOLE, WHOLE}, rows {1, WHOLE}, columns {WHOLE, 1}, or
 *             blocks of {1, 128}, {128, 1} or {128, 128}. Those at the edges may be ragged.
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
  /** Of one shape. At most one is FP8. */
  fp8_matrix in;
  fp8_matrix out;
  /** For a cast to FP8. A cast to f16 or bf16 overflows to infinity. */
  fp8_overflow overflow;
} fp8_cast_args;

/** Converts to or from FP8 with no scale, or between f32, f16 and bf16, rounding once. */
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

/** The scratch memory that fp8_amax() needs for these arguments. */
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
  /** Any FP8 format. fp8_quantize() says when it may be f32, f16 or bf16. */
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
 * The norms sum in a fixed but unspecified order, and they and the activations use fast
 * approximations, so their values are good to about 1e-5 and not to the bit.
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
  FP8_PRODUCER_SILU_MUL = 3,
  /** Row i of the values is row indices[i] of the input, or zeros if there is no such row. */
  FP8_PRODUCER_GATHER = 4,
  /** activation(x) * up, with FP8_ACTIVATION_GELU and with FP8_ACTIVATION_GELU_TANH. */
  FP8_PRODUCER_GELU_MUL = 5,
  FP8_PRODUCER_GELU_TANH_MUL = 6
};

/** A field that the producer does not use must be absent. A producer other than NONE needs an
 * input that is not FP8, no `transposed`, and scales for the tensor, rows or {1, 128} blocks. */
typedef struct fp8_quantize_args {
  size_t struct_size;
  /** f32, f16 or bf16; or any FP8 format with `in_scales`, to requantize. */
  fp8_matrix in;
  fp8_scales in_scales;
  /** At least one of these has codes. Those of `out` have the input's shape, or for a gather any
   * number of rows. Those of `transposed` are cols x rows, and its blocks and scales are stated for
   * that shape. */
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
  /** For SiLU-multiply and GELU-multiply, with the input's shape and dtype. */
  fp8_matrix up;
  /** For a gather: one for each row of `out.codes`, read on the device. */
  const int32_t* indices;
  /** Scratch memory of fp8_quantize_workspace_size() bytes. It takes none unless `amax` is
   * present or a dynamic scale spans the tensor, a column, or a row beside `transposed`. */
  void* workspace;
  size_t workspace_bytes;
} fp8_quantize_args;

/** Produces values, scales them and casts them to FP8, in one orientation or both.
 *
 * The scales of an empty matrix are still written, where it has any.
 *
 * To get the values themselves, as an embedding or a weight-only GEMM needs them, give `out.codes`
 * the dtype f32, f16 or bf16, and leave the rest of `out` zero. They are rounded once. The input is
 * then not FP8, and there is no `transposed` and no `amax`.
 */
FP8_API fp8_status fp8_quantize(fp8_context* context, const fp8_quantize_args* args, void* stream);

/** The scratch memory that fp8_quantize() needs for these arguments. */
FP8_API fp8_status fp8_quantize_workspace_size(const fp8_quantize_args* args, size_t* bytes);

/** fp8_quantize() of an input whose rows each hold `heads` heads of D values, such as the keys
 * among the columns of a fused projection. A norm, or a scale for each row, then covers one head.
 *
 * `in` and `up` are T x (heads * D), and not FP8. The other arguments, and the size of the
 * workspace, are those for an input of (T * heads) x D. There is no gather, no `residual` and no
 * `transposed`, and scales are for the tensor, rows or {1, 128} blocks.
 */
FP8_API fp8_status fp8_quantize_heads(fp8_context* context, const fp8_quantize_args* args,
                                      int64_t heads, void* stream);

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

/** The forward pass fuses a producer with its cast, so the backward pass computes its values again.
 *
 * Every input is M x N, not empty, and in the same dtype: f16 or bf16. N and the strides are
 * multiples of 8, and data is aligned to 16 bytes, or 8 for `grads`. Outputs are E4M3 or E5M2,
 * under FP8_SCALING_DYNAMIC, with scales for the tensor, for rows or for blocks of {1, 128}.
 */
typedef struct fp8_quantize_backward_args {
  size_t struct_size;
  /** FP8_PRODUCER_RMS_NORM or FP8_PRODUCER_SILU_MUL. Fields that it does not use are absent. */
  fp8_producer producer;
  fp8_matrix in;
  /** For RMSNorm: the values are in * inverse_rms[row] * weight. `weight` is optional, and 1 x N in
   * f32, f16 or bf16. */
  const float* inverse_rms;
  fp8_matrix weight;
  /** For SiLU-multiply: `grad` is the gradient of the values. */
  fp8_matrix up;
  fp8_matrix grad;
  /** N x M: the transpose of the values. */
  fp8_quantize_output transposed;
  /** For SiLU-multiply: the gradients of `in` and of `up`, and their transposes. */
  fp8_quantize_output grads[2];
  fp8_quantize_output transposed_grads[2];
  /** Scratch memory of as many bytes as the scales of all outputs together. */
  void* workspace;
  size_t workspace_bytes;
} fp8_quantize_backward_args;

/** Quantizes what the backward pass of a norm or an activation hands to its GEMMs. */
FP8_API fp8_status fp8_quantize_backward(fp8_context* context,
                                         const fp8_quantize_backward_args* args, void* stream);

/* ---- Moving and summing rows --------------------------------------------------------------
 *
 * Layout and overlap are as for casts. Indices are read on the device, and one that is out of
 * range is skipped, so -1 can mark padding.
 */

typedef struct fp8_column_sums_args {
  size_t struct_size;
  /** f32, f16 or bf16. */
  fp8_matrix in;
  /** 1 x cols, in f32, f16 or bf16. */
  fp8_matrix out;
  /** Non-zero to add the sums to what `out` holds, in f32, and round once. */
  int32_t add_to_output;
  /** Scratch memory of fp8_column_sums_workspace_size() bytes, aligned to 16. */
  void* workspace;
  size_t workspace_bytes;
} fp8_column_sums_args;

/** Sums the rows in f32, in an order that depends on the shape alone. No rows give zeros. */
FP8_API fp8_status fp8_column_sums(fp8_context* context, const fp8_column_sums_args* args,
                                   void* stream);

/** At most 512 KiB. It reads only the shape of `in`, needs no GPU, and also serves fewer rows. */
FP8_API fp8_status fp8_column_sums_workspace_size(const fp8_column_sums_args* args, size_t* bytes);

typedef struct fp8_combine_rows_args {
  size_t struct_size;
  /** R x N, in f32, f16 or bf16. */
  fp8_matrix rows;
  /** T x J, in f32, f16 or bf16. */
  fp8_matrix weights;
  /** T x J, with `indices_stride` elements from the start of one row to the next. */
  const int32_t* indices;
  int64_t indices_stride;
  /** T x N, in f32, f16 or bf16. */
  fp8_matrix out;
  /** Non-zero to start each sum from what `out` holds. */
  int32_t add_to_output;
} fp8_combine_rows_args;

/** out[t] = the sum over j of weights[t][j] * rows[indices[t][j]].
 *
 * Each term is one fused multiply-add in f32, in the order of j.
 */
FP8_API fp8_status fp8_combine_rows(fp8_context* context, const fp8_combine_rows_args* args,
                                    void* stream);

typedef struct fp8_copy_args {
  size_t struct_size;
  /** Of one dtype, which may be any. */
  fp8_matrix in;
  fp8_matrix out;
} fp8_copy_args;

/** Copies bit for bit, between matrices of one shape. */
FP8_API fp8_status fp8_copy(fp8_context* context, const fp8_copy_args* args, void* stream);

/** Transposes bit for bit. For a scaled matrix, transpose the scales too, and swap their block. */
FP8_API fp8_status fp8_transpose(fp8_context* context, const fp8_copy_args* args, void* stream);

typedef struct fp8_write_rows_args {
  size_t struct_size;
  /** Any dtype. It has a row for each index, or a single row for them all. */
  fp8_matrix in;
  /** The dtype and the columns of `in`. */
  fp8_matrix out;
  /** The row of `out` that each row goes to. One that is named twice receives a mix of the two. */
  const int32_t* indices;
  int64_t index_count;
} fp8_write_rows_args;

/** out[indices[i]] = in[i], bit for bit, such as new keys into their slots of a cache. */
FP8_API fp8_status fp8_write_rows(fp8_context* context, const fp8_write_rows_args* args,
                                  void* stream);

/* ---- Mixtures of experts -------------------------------------------------------------------
 *
 * Layout and overlap are as for casts. Indices and offsets are read on the device. An index that is
 * out of range is skipped. Scales are found as under FP8_SCALING_DYNAMIC.
 *
 * Groups  Group i ends at offsets[i], and starts where the one before it ends. Offsets are clamped
 *         as those of fp8_gemm_batch are. If another stream writes them or any indices while a
 *         kernel runs, the values in its outputs are unspecified, and nothing else is harmed.
 * Padded  The layout of an operand with groups along K, as fp8_gemm_batch describes it. For R
 *         values of K, it has R + 128 * count columns, or up to 511 more, so that they can be a
 *         multiple of 512. Those extra values of K count as zeros, should an offset reach them.
 *         Columns that belong to no group, and their scales, are left as they were.
 */

typedef struct fp8_route_args {
  size_t struct_size;
  /** The ids of the experts that each token has chosen: `tokens` x `choices_per_token` integers,
   * signed or not, of `choice_bytes` = 4 or 8. Rows start `choices_stride` elements apart. */
  const void* choices;
  int64_t tokens;
  int64_t choices_per_token;
  int64_t choices_stride;
  int32_t choice_bytes;
  /** Group i is the expert with id `first_expert` + i. Choices of any other id are dropped. The
   * sum of these two, like the number of choices, is less than 2^31. */
  int64_t first_expert;
  int64_t count;
  /** `count` values: the row at which each group ends. */
  int32_t* offsets;
  /** Packed, with one for each choice: its row, or -1 if it was dropped. */
  int32_t* rows;
  /** Optional, with as many: the token of each row, or -1 from the last offset on. */
  int32_t* row_tokens;
} fp8_route_args;

/** Sorts the choices by expert, and gives each one a row. The sort is stable. */
FP8_API fp8_status fp8_route(fp8_context* context, const fp8_route_args* args, void* stream);

typedef struct fp8_quantize_scatter_args {
  size_t struct_size;
  /** T x N, in f32, f16 or bf16. */
  fp8_matrix in;
  /** Packed, T x `indices_per_row`: the rows of `codes` that each row of `in` goes to. A row that
   * is named twice receives a mix of the two. One that is not named is left as it was. */
  const int32_t* indices;
  int64_t indices_per_row;
  /** R x N, in any FP8 format, with scales for rows or for blocks of {1, 128}. */
  fp8_matrix codes;
  fp8_scales scales;
  fp8_scale_rule rule;
} fp8_quantize_scatter_args;

/** Quantizes each row once, and writes its codes and scales to several rows. */
FP8_API fp8_status fp8_quantize_scatter(fp8_context* context, const fp8_quantize_scatter_args* args,
                                        void* stream);

/** The values are R x C, and each of their `count` groups of rows is quantized by itself.
 *
 * With `offsets`     `transposed_codes` has C rows, in the padded layout. Its scales are
 *                    (count * C) x 1, for the rows of each group in turn, or are for its blocks of
 *                    {1, 128}. Rows from the last offset on are neither read nor written.
 * Without            The values are a stack of matrices of N = R / count rows. `transposed_codes`
 *                    is the stack of their transposes, (count * C) x N. Both outputs may also have
 *                    blocks of {128, 128}. The scales of each are a stack of those of its matrices.
 */
typedef struct fp8_quantize_grouped_args {
  size_t struct_size;
  /** f32, f16 or bf16. */
  fp8_matrix in;
  /** Optional: makes the values `index_count` rows of `in`, as FP8_PRODUCER_GATHER does. */
  const int32_t* indices;
  int64_t index_count;
  int64_t count;
  const int32_t* offsets;
  /** At least one output has codes, in any FP8 format. `codes` is R x C. Scales are for rows, or
   * for blocks of {1, 128}. */
  fp8_matrix codes;
  fp8_scales scales;
  fp8_matrix transposed_codes;
  fp8_scales transposed_scales;
  fp8_scale_rule rule;
  /** Scratch memory of fp8_quantize_grouped_workspace_size() bytes. */
  void* workspace;
  size_t workspace_bytes;
} fp8_quantize_grouped_args;

/** Quantizes groups of rows, or a stack of matrices, in one orientation or both. */
FP8_API fp8_status fp8_quantize_grouped(fp8_context* context, const fp8_quantize_grouped_args* args,
                                        void* stream);

/** The scratch memory that fp8_quantize_grouped() needs for `count` groups in values of
 * `rows` x `cols`, or of fewer rows. Needs no GPU. */
FP8_API fp8_status fp8_quantize_grouped_workspace_size(int64_t rows, int64_t cols, int64_t count,
                                                       size_t* bytes);

typedef struct fp8_pad_groups_args {
  size_t struct_size;
  /** C x R, in any FP8 format. `offsets` divides its columns. */
  fp8_matrix in;
  int64_t count;
  const int32_t* offsets;
  /** C rows of that format, in the padded layout. */
  fp8_matrix out;
} fp8_pad_groups_args;

/** Copies groups of columns into the padded layout, bit for bit. */
FP8_API fp8_status fp8_pad_groups(fp8_context* context, const fp8_pad_groups_args* args,
                                  void* stream);

typedef struct fp8_combine_rows_backward_args {
  size_t struct_size;
  /** As they were given to fp8_combine_rows(). */
  fp8_matrix rows;
  fp8_matrix weights;
  const int32_t* indices;
  int64_t indices_stride;
  /** T x N, in the dtype of `rows`. */
  fp8_matrix grad_out;
  /** Optional, like `rows`: grad_rows[indices[t][j]] = weights[t][j] * grad_out[t]. A row that is
   * named twice receives a mix of the two. One that is not named is left as it was. */
  fp8_matrix grad_rows;
  /** Optional, T x J, in f32, f16 or bf16: the dot product of grad_out[t] and rows[indices[t][j]],
   * summed in f32 in a fixed order. It is 0 for an index that is out of range. */
  fp8_matrix grad_weights;
} fp8_combine_rows_backward_args;

/** The gradients of fp8_combine_rows(), for indices that are distinct, as fp8_route()'s are. */
FP8_API fp8_status fp8_combine_rows_backward(fp8_context* context,
                                             const fp8_combine_rows_backward_args* args,
                                             void* stream);

/* ---- GEMM ------------------------------------------------------------------------------- */

typedef int32_t fp8_accumulation;
enum {
  /** The tensor cores' accumulators are promoted to f32 after at most 128 products. */
  FP8_ACCUMULATION_PRECISE = 0,
  /** The tensor cores accumulate over all of K, in fewer bits than f32. The error grows with K. */
  FP8_ACCUMULATION_FAST = 1
};

enum {
  /** Accept a K that is not a multiple of 16, as if it were padded with zeros. */
  FP8_GEMM_PAD_K = 1,
  /** Add the result to what `out` holds, in f32, and round once. Not for FP8 output. */
  FP8_GEMM_ADD_TO_OUTPUT = 2,
  /** Use only plans under which a row's bits depend neither on M nor on its position. */
  FP8_GEMM_BATCH_INVARIANT = 4,
  /** Turn programmatic dependent launch (PDL) off. Results are the same. */
  FP8_GEMM_NO_OVERLAP = 8,
  /** Marks the fp8_gemm_problem of an fp8_gated_gemm(), whose `n` is still the rows of `b`. */
  FP8_GEMM_GATED = 16,
  /** The `offsets` of the batch divide K, as in the weight gradient of experts. */
  FP8_GEMM_GROUPS_ALONG_K = 32
};

/** A kernel and a way to spread it over the GPU.
 *
 * Plans are constants of the library: they are never freed, and belong to no context. A plan
 * serves every shape, given the dtypes, scales, accumulation and sparsity that it was made for.
 * Hopper, Ampere and the other GPUs each have plans of their own.
 */
typedef struct fp8_gemm_plan fp8_gemm_plan;

/** Many GEMMs in one launch. The matrices of fp8_gemm_args describe the first.
 *
 * Batched    Neither `offsets` nor `counts` is given. Every GEMM has M rows.
 * Masked     GEMM i computes only its first counts[i] rows, clamped to between 0 and M.
 * Contiguous `a`, `a_scales` and `out` hold the rows of all the GEMMs, and their strides here are
 *            0. GEMM i ends at row offsets[i], and starts where the one before it ends. An offset
 *            is clamped to between that start and M, so one that is less than the offset before
 *            it makes its GEMM empty.
 *
 * Along K    With FP8_GEMM_GROUPS_ALONG_K, `offsets` divides T values of K among the GEMMs, and is
 *            clamped in the same way, to T. `a` and `b` have T + 128 * count columns, and their
 *            strides here are 0. The values from `start` to `end` of GEMM i lie from column
 *            128 * (start / 128 + i) on, followed by zeros up to a multiple of 128. No other
 *            column is read. Each GEMM has an output of its own, which for an empty one is the
 *            bias or zeros. The scales are per tensor or per row, with a stride here, or in blocks
 *            of {1, 128} on both sides, with none.
 *
 * Rows of `out` that belong to no GEMM are left as they were. If another stream writes `offsets` or
 * `counts` while the kernel runs, the values in `out` are unspecified, and nothing else is harmed.
 */
typedef struct fp8_gemm_batch {
  size_t struct_size;
  int64_t count;
  /** Elements from one GEMM's matrix to the next one's. An input with a stride of 0 is shared.
   * Those of `a` and `b` span a multiple of 16 bytes. No two outputs overlap. */
  int64_t a_stride;
  int64_t b_stride;
  int64_t a_scales_stride;
  int64_t b_scales_stride;
  int64_t bias_stride;
  int64_t out_stride;
  /** At most one of these: `count` values, which the kernel reads on the device. */
  const int32_t* offsets;
  const int32_t* counts;
  /** Optional, beside either: the rows of an average GEMM. It only guides the planner. */
  int64_t expected_rows;
} fp8_gemm_batch;

/** out[M,N] = (a[M,K] * b[N,K]^T) * (a_scale * b_scale) + bias */
typedef struct fp8_gemm_args {
  size_t struct_size;
  /** E4M3 or E5M2. Each row starts at a multiple of 16 bytes. For a weight-only GEMM, `a` is f16
   * or bf16 and `a_scales` is all zeros; `b` is then decoded in registers, and accumulated in f32.
   */
  fp8_matrix a;
  fp8_matrix b;
  /** Per tensor or per row, independently. Or `a` in blocks of {1, 128}, and `b` in blocks of
   * {1, 128} or {128, 128}, and in a weight-only GEMM `b` alone in blocks of {128, 128}. Each 128
   * values of K are then scaled as they are promoted to f32, whatever `accumulation` says. Block
   * scales are fastest if they are aligned to 16 bytes and K is a multiple of 512. */
  fp8_scales a_scales;
  fp8_scales b_scales;
  /** Optional: 1 x N, in f32, f16 or bf16. */
  fp8_matrix bias;
  /** f32, f16, bf16, E4M3 or E5M2, at any stride. It overlaps no input. */
  fp8_matrix out;
  /** Optional, for FP8 output: one f32 that multiplies the result before it saturates. */
  const float* out_multiplier;
  /** Optional: receives the largest magnitude of the result, before the multiplier. */
  float* out_amax;
  fp8_accumulation accumulation;
  /** FP8_GEMM_* flags. */
  uint32_t flags;
  /** Optional: the most SMs to occupy. A limit also turns PDL off. */
  int32_t sm_limit;
  /** Optional: overrides the planner's choice. */
  const fp8_gemm_plan* plan;
  /** Scratch memory of fp8_gemm_workspace_size() bytes. */
  void* workspace;
  size_t workspace_bytes;
  /** Optional: makes this a batched or a grouped GEMM. */
  const fp8_gemm_batch* batch;
} fp8_gemm_args;

/** Multiplies on the tensor cores. */
FP8_API fp8_status fp8_gemm(fp8_context* context, const fp8_gemm_args* args, void* stream);

typedef int32_t fp8_activation;
enum {
  /** x / (1 + exp(-x)) */
  FP8_ACTIVATION_SILU = 1,
  /** x * (1 + erf(x / sqrt(2))) / 2 */
  FP8_ACTIVATION_GELU = 2,
  /** x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2 */
  FP8_ACTIVATION_GELU_TANH = 3
};

/** The epilogue of a gated GEMM. The activations use fast approximations, good to about 1e-5. */
typedef struct fp8_gate {
  size_t struct_size;
  fp8_activation activation;
  /** For FP8 output, and otherwise all zeros: where its scales go, in blocks of {1, 128}. They are
   * found as under FP8_SCALING_DYNAMIC, with `rule`. */
  fp8_scales out_scales;
  /** In a batch, the elements from one GEMM's scales to the next one's. It is 0 with `offsets`. */
  int64_t out_scales_stride;
  fp8_scale_rule rule;
} fp8_gate;

/** out[M,H] = activation(y[:, :H]) * y[:, H:], where y[M,2H] is what fp8_gemm() would give in f32.
 *
 * So `b`, its scales and `bias` hold the H rows of a gate projection, then those of an up
 * projection. With blocks of {128, 128}, H is a multiple of 128. Both operands are E4M3, and `b` is
 * not in blocks of {1, 128}. There is no `out_multiplier`, no `out_amax` and no adding to the
 * output. A batch is allowed, unless its groups lie along K.
 *
 * Its tiles are large. With few rows and a narrow `b`, fp8_gemm() and fp8_quantize() are faster.
 */
FP8_API fp8_status fp8_gated_gemm(fp8_context* context, const fp8_gemm_args* args,
                                  const fp8_gate* gate, void* stream);

/** Fails, naming the value, if fp8_gemm() would clamp any of the `offsets` or `counts` of
 * `args->batch`. Multiplies nothing. Synchronizes, and is refused during a capture. */
FP8_API fp8_status fp8_gemm_check_groups(fp8_context* context, const fp8_gemm_args* args,
                                         void* stream);

/** Decodes, then multiplies in f32, slowly. It takes any K, alignment and FP8 operand format,
 * and ignores `accumulation`, `sm_limit` and `plan`. */
FP8_API fp8_status fp8_gemm_reference(fp8_context* context, const fp8_gemm_args* args,
                                      void* stream);

/** out = a * b^T + bias, for a layer that stays out of FP8, such as a model's head or a router.
 *
 * `a` and `b` have one dtype, which like that of `out` is f32, f16 or bf16. There are no scales,
 * no `out_multiplier`, no `out_amax` and no `batch`. It accumulates in f32, is always batch
 * invariant, needs no workspace, and ignores `accumulation` and `plan`.
 *
 * It takes any K and alignment, and is made for few rows: it uses the tensor cores for f16 and bf16
 * if K and the strides are multiples of 8, and `a` and `b` are aligned to 16 bytes.
 */
FP8_API fp8_status fp8_unquantized_gemm(fp8_context* context, const fp8_gemm_args* args,
                                        void* stream);

/** Which scales a GEMM has. */
typedef int32_t fp8_gemm_scaling;
enum {
  /** Each operand has one for the tensor, one for each row, or none. */
  FP8_GEMM_SCALING_ROWS = 0,
  /** `b` in blocks of {128, 128}, and `a` in blocks of {1, 128} or with none. */
  FP8_GEMM_SCALING_BLOCKS = 1,
  /** Both in blocks of {1, 128}. */
  FP8_GEMM_SCALING_GROUPS = 2
};

/** All that the choice of a plan depends on. The fields mean what they do in fp8_gemm_args. */
typedef struct fp8_gemm_problem {
  size_t struct_size;
  int64_t m;
  int64_t n;
  int64_t k;
  fp8_dtype a_dtype;
  fp8_dtype b_dtype;
  fp8_dtype out_dtype;
  fp8_accumulation accumulation;
  uint32_t flags;
  int32_t sm_limit;
  /** Non-zero for fp8_sparse_gemm(). */
  int32_t sparse;
  fp8_gemm_scaling scaling;
  /** The `count` of a batch, or 0 without one. */
  int64_t batches;
  /** Non-zero for a batch with `offsets` or `counts`. `m` is then the rows of an average GEMM, or
   * with groups along K, `k` is an average GEMM's. */
  int32_t grouped;
} fp8_gemm_problem;

/** Checks a call's arguments as the call would, and fills `problem`, whose `struct_size` the caller
 * has set. Needs no GPU, and reads no data.
 *
 * For fp8_gemm(), `gate` is NULL and `packed_bytes` is 0. For fp8_gated_gemm() or
 * fp8_sparse_gemm(), give the one that it takes.
 */
FP8_API fp8_status fp8_gemm_problem_of(const fp8_gemm_args* args, const fp8_gate* gate,
                                       size_t packed_bytes, fp8_gemm_problem* problem);

/** A workspace size that serves every plan and every M up to `problem->m`: at most 32 MiB.
 *
 * Today's kernels need none, so it is 0.
 */
FP8_API fp8_status fp8_gemm_workspace_size(const fp8_gemm_problem* problem, size_t* bytes);

/** Lists the plans that serve a problem, by rising estimated time. Needs no GPU.
 *
 * The first is the one that a GEMM uses by default. Writes the first `capacity` to `plans`, and
 * how many there are in all to `count`. It fails, and says why, if the problem is not supported.
 * The plans are those of the GPU that fp8_context_device_info() described. Any other `device` is
 * taken for a Hopper.
 */
FP8_API fp8_status fp8_gemm_list_plans(const fp8_device_info* device,
                                       const fp8_gemm_problem* problem, const fp8_gemm_plan** plans,
                                       size_t capacity, size_t* count);

/** A plan's unique name, or "" given NULL. Names may change between versions of the library. */
FP8_API const char* fp8_gemm_plan_name(const fp8_gemm_plan* plan);

/** The plan with this name. */
FP8_API fp8_status fp8_gemm_find_plan(const char* name, const fp8_gemm_plan** plan);

/* ---- The 2:4 pattern -------------------------------------------------------------------- */

/* A group is four adjacent columns of a row, from a multiple of four. A matrix is 2:4 sparse if no
 * group has more than two non-zeros. -0 is zero, and NaN is not. */

/** The scratch memory, aligned to 16, that a call needs if it checks the pattern. Such a call
 * synchronizes its stream, and is refused during a capture. */
#define FP8_SPARSE_WORKSPACE_BYTES 16

typedef struct fp8_sparse_prune_args {
  size_t struct_size;
  /** Any dtype. The columns are a multiple of 4. */
  fp8_matrix in;
  /** Optional: f32, f16 or bf16, shaped like `in`. By default, the magnitudes of `in`. */
  fp8_matrix scores;
  /** The shape and dtype of `in`. It overlaps no input. */
  fp8_matrix out;
} fp8_sparse_prune_args;

/** Keeps the two values of each group that score highest, and zeroes the others.
 *
 * NaN scores above everything. A tie goes to the lower column.
 */
FP8_API fp8_status fp8_sparse_prune(fp8_context* context, const fp8_sparse_prune_args* args,
                                    void* stream);

typedef struct fp8_sparse_check_args {
  size_t struct_size;
  /** Any dtype. The columns are a multiple of 4. */
  fp8_matrix in;
  void* workspace;
  size_t workspace_bytes;
} fp8_sparse_check_args;

/** Finds the first group that has more than two non-zeros. Synchronizes.
 *
 * `row` and `col` are on the host. They receive where the group starts, or -1 if there is none.
 */
FP8_API fp8_status fp8_sparse_check(fp8_context* context, const fp8_sparse_check_args* args,
                                    int64_t* row, int64_t* col, void* stream);

/* ---- Packed 2:4 matrices ---------------------------------------------------------------- */

/* The packed layout is private to one version of the library. Store the portable form, or the
 * pruned matrix. A packed matrix is E4M3 or E5M2, and its columns are a multiple of 32. */

/** The bytes that a rows x cols matrix takes in the packed layout. Needs no GPU. */
FP8_API fp8_status fp8_sparse_packed_size(int64_t rows, int64_t cols, size_t* bytes);

typedef struct fp8_sparse_packing_args {
  size_t struct_size;
  /** The codes, at any stride. */
  fp8_matrix dense;
  /** Exactly fp8_sparse_packed_size() bytes, aligned to 16. */
  void* packed;
  size_t packed_bytes;
  /** Only fp8_sparse_compress() needs one. */
  void* workspace;
  size_t workspace_bytes;
} fp8_sparse_packing_args;

/** Packs `dense`. A group with more than two non-zeros is an error that names it. Synchronizes. */
FP8_API fp8_status fp8_sparse_compress(fp8_context* context, const fp8_sparse_packing_args* args,
                                       void* stream);

/** fp8_sparse_prune() by magnitude, then fp8_sparse_compress(), in one pass that can be captured.
 */
FP8_API fp8_status fp8_sparse_prune_and_compress(fp8_context* context,
                                                 const fp8_sparse_packing_args* args, void* stream);

/** Unpacks into `dense`. */
FP8_API fp8_status fp8_sparse_decompress(fp8_context* context, const fp8_sparse_packing_args* args,
                                         void* stream);

/** An N x K matrix in the packed layout and in the portable form. */
typedef struct fp8_sparse_portable_args {
  size_t struct_size;
  /** N x K/2: the two kept codes of each group, in order. */
  fp8_matrix values;
  /** N x K/8 bytes: a bit for each column, the lowest first. Each group has two set. */
  uint8_t* bitmask;
  int64_t bitmask_rows;
  int64_t bitmask_cols;
  int64_t bitmask_stride;
  /** Exactly fp8_sparse_packed_size() bytes, aligned to 16. */
  void* packed;
  size_t packed_bytes;
  /** Only fp8_sparse_from_portable() needs one. */
  void* workspace;
  size_t workspace_bytes;
} fp8_sparse_portable_args;

/** Writes `packed`. A group without exactly two bits is an error that names it. Synchronizes. */
FP8_API fp8_status fp8_sparse_from_portable(fp8_context* context,
                                            const fp8_sparse_portable_args* args, void* stream);

/** Writes `values` and `bitmask`. */
FP8_API fp8_status fp8_sparse_to_portable(fp8_context* context,
                                          const fp8_sparse_portable_args* args, void* stream);

/* ---- 2:4 sparse GEMM -------------------------------------------------------------------- */

/** fp8_gemm() with a packed 2:4 sparse `b`. K is a multiple of 32, `a` is FP8, the scales are per
 * tensor or per row, and there is no `batch`.
 *
 * `args->b.data` points to packed bytes that this library wrote, and `packed_bytes` is their
 * count. The other fields of `b` describe the matrix that was packed, and its stride is ignored.
 */
FP8_API fp8_status fp8_sparse_gemm(fp8_context* context, const fp8_gemm_args* args,
                                   size_t packed_bytes, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* FP8_H */
