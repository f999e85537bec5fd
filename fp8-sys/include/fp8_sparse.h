#ifdef __cplusplus
extern "C" {
#endif

/* ---- 2:4 sparse GEMM -------------------------------------------------------------------- */

/** The bytes that a rows x cols matrix takes in the packed 2:4 layout. Needs no GPU. */
FP8_API fp8_status fp8_sparse_packed_size(int64_t rows, int64_t cols, size_t* bytes);

/** fp8_gemm() with a packed 2:4 sparse `b`. K is a multiple of 32.
 *
 * `args->b.data` points to the packed bytes, and `packed_bytes` is their count. The other fields
 * of `b` describe the matrix that was packed, and its stride is ignored.
 */
FP8_API fp8_status fp8_sparse_gemm(fp8_context* context, const fp8_gemm_args* args,
                                   size_t packed_bytes, void* stream);

#ifdef __cplusplus
}
#endif
