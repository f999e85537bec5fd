#ifdef __cplusplus
extern "C" {
#endif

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

/** fp8_gemm() with a packed 2:4 sparse `b`. K is a multiple of 32.
 *
 * `args->b.data` points to packed bytes that this library wrote, and `packed_bytes` is their
 * count. The other fields of `b` describe the matrix that was packed, and its stride is ignored.
 */
FP8_API fp8_status fp8_sparse_gemm(fp8_context* context, const fp8_gemm_args* args,
                                   size_t packed_bytes, void* stream);

#ifdef __cplusplus
}
#endif
