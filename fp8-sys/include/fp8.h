/* FP8 casts, quantization and GEMMs for NVIDIA Hopper.
 *
 * Values     real = code * scale. The reciprocal of a scale is called the multiplier.
 * Memory     Data pointers are device pointers, and scales are read on the device. No call
 *            allocates device memory or synchronizes unless it says so, so calls can be captured
 *            in a CUDA graph.
 * Streams    A `stream` is a cudaStream_t or a CUstream of the device's primary context. NULL is
 *            the legacy default stream.
 * Errors     A call that fails has written nothing, and fp8_last_error() says why.
 * Threads    Any thread may call any function, with a shared context. The thread's current CUDA
 *            device is left as it was.
 * Structs    Zero an argument struct, set `struct_size` to its sizeof, then fill it in. Zero is
 *            the default of every optional field.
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

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Versions and errors ---------------------------------------------------------------- */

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

/** Opens the GPU with ordinal `device`, which must be a Hopper. `flags` are FP8_CONTEXT_*. */
FP8_API fp8_status fp8_context_create(int32_t device, uint32_t flags, fp8_context** context);

/** Frees a context, or does nothing given NULL. Work and graphs made with it stay valid. */
FP8_API void fp8_context_destroy(fp8_context* context);

/** Loads every kernel now, so that no later call or capture pays for it. May synchronize. */
FP8_API fp8_status fp8_context_warm_up(fp8_context* context);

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

/* ---- GEMM ------------------------------------------------------------------------------- */

typedef int32_t fp8_accumulation;
enum {
  /** Partial sums move to f32 every 128 values of K. */
  FP8_ACCUMULATION_PRECISE = 0,
  /** Sums stay in the tensor cores' narrower accumulator. The error grows with K. */
  FP8_ACCUMULATION_FAST = 1
};

enum {
  /** Accept a K that is not a multiple of 16, as if it were padded with zeros. */
  FP8_GEMM_PAD_K = 1,
  /** Add the result to what `out` holds, in f32, and round once. Not for FP8 output. */
  FP8_GEMM_ADD_TO_OUTPUT = 2,
  /** Use only plans under which a row's bits depend neither on M nor on its position. */
  FP8_GEMM_BATCH_INVARIANT = 4,
  /** Do not start before the stream's previous kernel has ended. Results are the same. */
  FP8_GEMM_NO_OVERLAP = 8
};

/** A kernel and a way to spread it over the GPU.
 *
 * Plans are constants of the library: they are never freed, and belong to no context. A plan
 * serves every shape, given the formats, the accumulation and the sparsity that it was made for.
 */
typedef struct fp8_gemm_plan fp8_gemm_plan;

/** out[M,N] = (a[M,K] * b[N,K]^T) * (a_scale * b_scale) + bias */
typedef struct fp8_gemm_args {
  size_t struct_size;
  /** E4M3 or E5M2. `data` and `stride` are multiples of 16. */
  fp8_matrix a;
  fp8_matrix b;
  /** Per tensor or per row, independently. */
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
  /** Optional: the most SMs to occupy. A limit also turns launch overlap off. */
  int32_t sm_limit;
  /** Optional: overrides the planner's choice. */
  const fp8_gemm_plan* plan;
  /** Scratch memory of fp8_gemm_workspace_size() bytes. */
  void* workspace;
  size_t workspace_bytes;
} fp8_gemm_args;

/** Multiplies on the tensor cores. */
FP8_API fp8_status fp8_gemm(fp8_context* context, const fp8_gemm_args* args, void* stream);

/** Decodes, then multiplies in f32, slowly. It takes any K, alignment and FP8 operand format,
 * and ignores `accumulation`, `sm_limit` and `plan`. */
FP8_API fp8_status fp8_gemm_reference(fp8_context* context, const fp8_gemm_args* args,
                                      void* stream);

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
} fp8_gemm_problem;

/** A workspace size that serves every plan and every M up to `problem->m`: at most 32 MiB.
 *
 * Today's kernels need none, so it is 0.
 */
FP8_API fp8_status fp8_gemm_workspace_size(const fp8_gemm_problem* problem, size_t* bytes);

/** Lists the plans that serve a problem, by rising estimated time. Needs no GPU.
 *
 * The first is the one that a GEMM uses by default. Writes the first `capacity` to `plans`, and
 * how many there are in all to `count`.
 */
FP8_API fp8_status fp8_gemm_list_plans(const fp8_device_info* device,
                                       const fp8_gemm_problem* problem, const fp8_gemm_plan** plans,
                                       size_t capacity, size_t* count);

/** A plan's unique name, or "" given NULL. Names may change between versions of the library. */
FP8_API const char* fp8_gemm_plan_name(const fp8_gemm_plan* plan);

/** The plan with this name. */
FP8_API fp8_status fp8_gemm_find_plan(const char* name, const fp8_gemm_plan** plan);

#ifdef __cplusplus
}
#endif

#include "fp8_quantize.h"
#include "fp8_sparse.h"

#endif /* FP8_H */
