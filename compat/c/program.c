/* A program written for release 0.1.0. It is built on that release's header, and calls every
 * function of today's library. With --gpu it also checks what they compute, all of which is exact.
 */
#include "harness.h"

/* The E4M3 codes of some values. */
enum { ONE = 0x38, TWO = 0x40, FOUR = 0x48, C112 = 0x6E, C224 = 0x76, C448 = 0x7E, MINUS = 0x80 };

static const float VALUES[2][4] = {{448, -224, 112, 0}, {224, 448, -896, 8}};
/* VALUES with a scale for each row, which are 1 and 2. */
static const uint8_t CODES[2][4] = {{C448, MINUS | C224, C112, 0},
                                    {C112, C224, MINUS | C448, FOUR}};

static fp8_matrix values(void) { return matrix(VALUES, 2, 4, FP8_DTYPE_F32); }
static fp8_matrix codes(void) { return matrix(CODES, 2, 4, FP8_DTYPE_E4M3); }
static fp8_matrix zeros(int64_t rows, int64_t cols) {
  return matrix(NULL, rows, cols, FP8_DTYPE_F32);
}
static float* floats(const float* data, size_t count) { return upload(data, count * sizeof *data); }
static int32_t* two_indices(int32_t first, int32_t second) {
  return upload((int32_t[]){first, second}, 2 * sizeof(int32_t));
}
static fp8_scales row_scales(const float* data, int64_t rows) {
  return (fp8_scales){floats(data, (size_t)rows), rows, 1, 1, FP8_WHOLE_AXIS};
}

static void contexts(int use_gpu) {
  CHECK(fp8_abi_version() == FP8_ABI_VERSION);
  CHECK(fp8_context_create(FP8_ABI_VERSION, -1, FP8_CONTEXT_TRUST_POINTERS, &context) ==
        FP8_ERROR_NO_DEVICE);
  if (use_gpu) CHECK(fp8_context_create(FP8_ABI_VERSION, 0, 0, &context) == FP8_SUCCESS);
  CHECK(accepted(fp8_context_warm_up(context)));

  const fp8_device_info info = {.struct_size = sizeof info};
  CALL(info, fp8_context_device_info(gpu, given));
  if (!use_gpu) return;
  const fp8_device_info* filled = resized(&info, sizeof info, sizeof info, 0xFF);
  CHECK(fp8_context_device_info(context, (fp8_device_info*)filled) == FP8_SUCCESS);
  CHECK(filled->struct_size == sizeof info && filled->name[0] && filled->sm_count > 0);
  CHECK(filled->resident_clusters[0] > 0);
  for (size_t i = sizeof info; i < LONGER; i++) CHECK(((const uint8_t*)filled)[i] == 0xFF);
}

static void casts(void) {
  const fp8_cast_args cast = {.struct_size = sizeof cast,
                              .in = values(),
                              .out = matrix(NULL, 2, 4, FP8_DTYPE_E4M3),
                              .overflow = FP8_OVERFLOW_NON_FINITE};
  RUN(fp8_cast, cast);
  EXPECT(cast.out.data, uint8_t, C448, MINUS | C224, C112, 0, C224, C448, 0x7F, 0x50);

  const fp8_dequantize_args dequantize = {.struct_size = sizeof dequantize,
                                          .codes = codes(),
                                          .scales = row_scales((float[]){1, 2}, 2),
                                          .out = zeros(2, 4)};
  RUN(fp8_dequantize, dequantize);
  CHECK(holds(dequantize.out.data, VALUES, sizeof VALUES));

  const fp8_count_codes_args count = {
      .struct_size = sizeof count, .codes = codes(), .counts = upload(NULL, 2 * sizeof(uint64_t))};
  RUN(fp8_count_codes, count);
  EXPECT(count.counts, uint64_t, 1, 2);
}

static void quantization(void) {
  fp8_amax_args amax = {.struct_size = sizeof amax,
                        .in = values(),
                        .out = zeros(2, 1),
                        .block_rows = 1,
                        .block_cols = FP8_WHOLE_AXIS};
  CALL(amax, fp8_amax_workspace_size(given, &amax.workspace_bytes));
  amax.workspace = upload(NULL, amax.workspace_bytes);
  RUN(fp8_amax, amax);
  EXPECT(amax.out.data, float, 448, 896);

  fp8_quantize_args both = {
      .struct_size = sizeof both,
      .in = values(),
      .out = {.codes = matrix(NULL, 2, 4, FP8_DTYPE_E4M3), .scales = row_scales(NULL, 2)},
      .transposed = {.codes = matrix(NULL, 4, 2, FP8_DTYPE_E4M3),
                     .scales = {floats(NULL, 1), 1, 1, FP8_WHOLE_AXIS, FP8_WHOLE_AXIS},
                     .scaling = FP8_SCALING_GIVEN_AMAX,
                     .given = floats((float[]){448}, 1),
                     .rule.margin = 1},
      .amax = zeros(1, 1)};
  CALL(both, fp8_quantize_workspace_size(given, &both.workspace_bytes));
  both.workspace = upload(NULL, both.workspace_bytes);
  RUN(fp8_quantize, both);
  CHECK(holds(both.out.codes.data, CODES, sizeof CODES));
  EXPECT(both.out.scales.data, float, 1, 2);
  EXPECT(both.transposed.codes.data, uint8_t, C224, C112, MINUS | C112, C224, 0x66, MINUS | C448, 0,
         FOUR);
  EXPECT(both.transposed.scales.data, float, 2);
  EXPECT(both.amax.data, float, 896);

  const fp8_quantize_args gather = {
      .struct_size = sizeof gather,
      .in = values(),
      .out = {.codes = matrix(NULL, 2, 4, FP8_DTYPE_E4M3), .scales = row_scales(NULL, 2)},
      .producer = FP8_PRODUCER_GATHER,
      .indices = two_indices(1, 0)};
  RUN(fp8_quantize, gather);
  EXPECT(gather.out.scales.data, float, 2, 1);

  /* The sum has a root mean square of 2, and the codes round away the norm's own error. */
  const fp8_quantize_args norm = {
      .struct_size = sizeof norm,
      .in = matrix((float[]){1, 1, 3, -1}, 1, 4, FP8_DTYPE_F32),
      .out = {.codes = matrix(NULL, 1, 4, FP8_DTYPE_E4M3), .scales = row_scales(NULL, 1)},
      .producer = FP8_PRODUCER_RMS_NORM,
      .epsilon = 1e-6f,
      .weight = matrix((float[]){4, 2, 1, 1}, 1, 4, FP8_DTYPE_F32),
      .residual = matrix((float[]){1, 1, -1, -1}, 1, 4, FP8_DTYPE_F32),
      .residual_out = zeros(1, 4)};
  RUN(fp8_quantize, norm);
  EXPECT(norm.residual_out.data, float, 2, 2, 2, -2);
  EXPECT(norm.out.codes.data, uint8_t, C448, C224, C112, MINUS | C112);

  const fp8_update_scales_args update = {.struct_size = sizeof update,
                                         .history = matrix((float[]){224, 0}, 1, 2, FP8_DTYPE_F32),
                                         .amax = floats((float[]){100}, 1),
                                         .multipliers = floats((float[]){1}, 1),
                                         .scales = floats(NULL, 1),
                                         .non_finite = upload(NULL, sizeof(uint32_t)),
                                         .dtype = FP8_DTYPE_E4M3,
                                         .choice = FP8_AMAX_CHOICE_MOST_RECENT,
                                         .rule.power_of_two = 1};
  RUN(fp8_update_scales, update);
  EXPECT(update.history.data, float, 100, 224);
  EXPECT(update.multipliers, float, 4);
  EXPECT(update.scales, float, 0.25f);
}

static void rows(void) {
  fp8_column_sums_args sums = {.struct_size = sizeof sums,
                               .in = values(),
                               .out = matrix((float[]){1, 1, 1, 1}, 1, 4, FP8_DTYPE_F32),
                               .add_to_output = 1};
  CALL(sums, fp8_column_sums_workspace_size(given, &sums.workspace_bytes));
  sums.workspace = upload(NULL, sums.workspace_bytes);
  RUN(fp8_column_sums, sums);
  EXPECT(sums.out.data, float, 673, 225, -783, 9);

  const fp8_combine_rows_args combine = {.struct_size = sizeof combine,
                                         .rows = values(),
                                         .weights = matrix((float[]){1, 2}, 1, 2, FP8_DTYPE_F32),
                                         .indices = two_indices(1, 0),
                                         .indices_stride = 2,
                                         .out = zeros(1, 4)};
  RUN(fp8_combine_rows, combine);
  EXPECT(combine.out.data, float, 1120, 0, -672, 8);

  const fp8_copy_args copy = {.struct_size = sizeof copy, .in = values(), .out = zeros(2, 4)};
  RUN(fp8_copy, copy);
  CHECK(holds(copy.out.data, VALUES, sizeof VALUES));

  const fp8_copy_args turn = {.struct_size = sizeof turn, .in = values(), .out = zeros(4, 2)};
  RUN(fp8_transpose, turn);
  EXPECT(turn.out.data, float, 448, 224, -224, 448, 112, -896, 0, 8);

  const fp8_write_rows_args write = {.struct_size = sizeof write,
                                     .in = values(),
                                     .out = zeros(2, 4),
                                     .indices = two_indices(1, 0),
                                     .index_count = 2};
  RUN(fp8_write_rows, write);
  EXPECT(write.out.data, float, 224, 448, -896, 8, 448, -224, 112, 0);
}

enum { M = 2, N = 2, K = 32 };

/* Two rows of K codes, which repeat these groups of four. */
static fp8_matrix repeated(const uint8_t first[4], const uint8_t second[4]) {
  uint8_t data[2][K];
  for (int k = 0; k < K; k++) data[0][k] = first[k % 4], data[1][k] = second[k % 4];
  return matrix(data, 2, K, FP8_DTYPE_E4M3);
}

static fp8_matrix sparse_weight(void) {
  return repeated((uint8_t[]){ONE, 0, TWO, 0}, (uint8_t[]){0, FOUR, 0, ONE});
}

/* The codes multiply to {{24, 40}, {40, 48}}. */
static fp8_gemm_args gemm_args(void) {
  return (fp8_gemm_args){
      .struct_size = sizeof(fp8_gemm_args),
      .a = repeated((uint8_t[]){ONE, ONE, ONE, ONE}, (uint8_t[]){ONE, ONE, TWO, TWO}),
      .b = sparse_weight(),
      .a_scales = row_scales((float[]){1, 2}, M),
      .b_scales = row_scales((float[]){1, 0.5f}, N),
      .bias = matrix((float[]){1, -1}, 1, N, FP8_DTYPE_F32),
      .out = zeros(M, N),
      .out_amax = floats(NULL, 1),
      .accumulation = FP8_ACCUMULATION_FAST,
      .flags = FP8_GEMM_NO_OVERLAP};
}

static const float PRODUCT[M][N] = {{25, 19}, {81, 47}};

static const fp8_gemm_plan* plans(void) {
  const fp8_device_info h100 = {.struct_size = sizeof h100,
                                .name = "H100",
                                .sm_count = 132,
                                .sm_clock_khz = 1980000,
                                .shared_memory_bytes = 232448,
                                .l2_bytes = 50 << 20,
                                .memory_bandwidth = 3352000000000,
                                .resident_clusters = {132, 66, 39, 30, 22, 17, 15, 15}};
  const fp8_gemm_problem problem = {.struct_size = sizeof problem,
                                    .m = M,
                                    .n = N,
                                    .k = K,
                                    .a_dtype = FP8_DTYPE_E4M3,
                                    .b_dtype = FP8_DTYPE_E4M3,
                                    .out_dtype = FP8_DTYPE_F32,
                                    .accumulation = FP8_ACCUMULATION_FAST,
                                    .flags = FP8_GEMM_NO_OVERLAP};
  const fp8_gemm_plan *best = NULL, *found = NULL;
  size_t count = 0;
  CALL(h100, fp8_gemm_list_plans(given, &problem, &best, 1, &count));
  CALL(problem, fp8_gemm_list_plans(&h100, given, &best, 1, &count));
  CHECK(count > 0);
  CHECK(fp8_gemm_find_plan(fp8_gemm_plan_name(best), &found) == FP8_SUCCESS && found == best);
  /* The GEMMs below pass no workspace, as a program could with the release. */
  CALL(problem, fp8_gemm_workspace_size(given, &count));
  return best;
}

static void gemms(void) {
  fp8_gemm_args gemm = gemm_args();
  gemm.plan = plans();
  RUN(fp8_gemm, gemm);
  CHECK(holds(gemm.out.data, PRODUCT, sizeof PRODUCT));
  EXPECT(gemm.out_amax, float, 81);

  gemm = gemm_args();
  RUN(fp8_gemm_reference, gemm);
  CHECK(holds(gemm.out.data, PRODUCT, sizeof PRODUCT));

  /* Both groups share `b`, and the second row belongs to neither. */
  const fp8_gemm_batch batch = {
      .struct_size = sizeof batch, .count = 2, .offsets = two_indices(0, 1), .expected_rows = 1};
  gemm = gemm_args();
  gemm.out_amax = NULL;
  CALL(batch, (gemm.batch = given, fp8_gemm(gpu, &gemm, NULL)));
  EXPECT(gemm.out.data, float, 25, 19, 0, 0);
  gemm.batch = &batch;
  RUN(fp8_gemm_check_groups, gemm);
}

static void sparsity(void) {
  const fp8_sparse_prune_args prune = {
      .struct_size = sizeof prune,
      .in = values(),
      .scores = matrix((float[]){1, 2, 3, 0, 3, 2, 1, 4}, 2, 4, FP8_DTYPE_F32),
      .out = zeros(2, 4)};
  RUN(fp8_sparse_prune, prune);
  EXPECT(prune.out.data, float, 0, -224, 112, 0, 224, 0, 0, 8);

  void* workspace = upload(NULL, FP8_SPARSE_WORKSPACE_BYTES);
  const fp8_sparse_check_args search = {
      .struct_size = sizeof search,
      .in = repeated((uint8_t[]){ONE, 0, 0, 0}, (uint8_t[]){ONE, ONE, ONE, 0}),
      .workspace = workspace,
      .workspace_bytes = FP8_SPARSE_WORKSPACE_BYTES};
  int64_t row = -1, col = -1;
  CALL(search, fp8_sparse_check(gpu, given, &row, &col, NULL));
  CHECK(!context || (row == 1 && col == 0));

  size_t bytes = 0;
  CHECK(fp8_sparse_packed_size(N, K, &bytes) == FP8_SUCCESS);
  fp8_sparse_packing_args packing = {.struct_size = sizeof packing,
                                     .dense = sparse_weight(),
                                     .packed = upload(NULL, bytes),
                                     .packed_bytes = bytes,
                                     .workspace = workspace,
                                     .workspace_bytes = FP8_SPARSE_WORKSPACE_BYTES};
  RUN(fp8_sparse_compress, packing);
  fp8_gemm_args gemm = gemm_args();
  gemm.b.data = packing.packed;
  CALL(gemm, fp8_sparse_gemm(gpu, given, bytes, NULL));
  CHECK(holds(gemm.out.data, PRODUCT, sizeof PRODUCT));

  packing.dense = repeated((uint8_t[]){TWO, ONE, FOUR, 0}, (uint8_t[]){0, FOUR, ONE, TWO});
  RUN(fp8_sparse_prune_and_compress, packing);
  fp8_sparse_portable_args portable = {.struct_size = sizeof portable,
                                       .values = matrix(NULL, N, K / 2, FP8_DTYPE_E4M3),
                                       .bitmask = upload(NULL, N * K / 8),
                                       .bitmask_rows = N,
                                       .bitmask_cols = K / 8,
                                       .bitmask_stride = K / 8,
                                       .packed = packing.packed,
                                       .packed_bytes = bytes,
                                       .workspace = workspace,
                                       .workspace_bytes = FP8_SPARSE_WORKSPACE_BYTES};
  RUN(fp8_sparse_to_portable, portable);
  EXPECT(portable.values.data, uint8_t, TWO, FOUR, TWO, FOUR);
  EXPECT(portable.bitmask, uint8_t, 0x55, 0x55, 0x55, 0x55, 0xAA, 0xAA, 0xAA, 0xAA);

  portable.packed = packing.packed = upload(NULL, bytes);
  RUN(fp8_sparse_from_portable, portable);
  RUN(fp8_sparse_decompress, packing);
  EXPECT(packing.dense.data, uint8_t, TWO, 0, FOUR, 0);
  EXPECT((uint8_t*)packing.dense.data + K, uint8_t, 0, FOUR, 0, TWO);
}

int main(int argc, char** argv) {
  const int use_gpu = argc > 1;
  CHECK(!use_gpu || strcmp(argv[1], "--gpu") == 0);
  contexts(use_gpu);
  casts();
  quantization();
  rows();
  gemms();
  sparsity();
  fp8_context_destroy(context);
  puts(use_gpu ? "The released C API computes what it did."
               : "The released C API takes the arguments that it did. Nothing was computed.");
  return EXIT_SUCCESS;
}
