/* What program.c needs to run with and without a GPU, and to call with structs of other sizes. */
#ifndef HARNESS_H
#define HARNESS_H

#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fp8.h"

/* NULL without a GPU. */
static fp8_context* context;

#define CHECK(condition) check(condition, #condition, __LINE__)

static void check(int holds, const char* what, int line) {
  if (holds) return;
  fprintf(stderr, "program.c:%d: failed: %s\nthe library's last error: %s\n", line, what,
          fp8_last_error());
  exit(EXIT_FAILURE);
}

/* A copy of `bytes` on the GPU, or zeros given NULL. Without a GPU, host memory stands in. */
static void* upload(const void* data, size_t bytes) {
  void* memory = calloc(bytes + 1, 1);
  CHECK(memory != NULL);
  if (data) memcpy(memory, data, bytes);
  if (!context) return memory;
  void* device = NULL;
  CHECK(cudaMalloc(&device, bytes + 1) == cudaSuccess);
  CHECK(cudaMemcpy(device, memory, bytes, cudaMemcpyHostToDevice) == cudaSuccess);
  free(memory);
  return device;
}

static fp8_matrix matrix(const void* data, int64_t rows, int64_t cols, fp8_dtype dtype) {
  const size_t element = dtype == FP8_DTYPE_F32 ? 4 : dtype <= FP8_DTYPE_BF16 ? 2 : 1;
  return (fp8_matrix){upload(data, (size_t)(rows * cols) * element), rows, cols, cols, dtype};
}

/* Whether device memory holds these bytes. Without a GPU nothing was computed, so it is true. */
static int holds(const void* device, const void* expected, size_t bytes) {
  static unsigned char found[1024];
  if (!context) return 1;
  CHECK(bytes <= sizeof found);
  CHECK(cudaMemcpy(found, device, bytes, cudaMemcpyDeviceToHost) == cudaSuccess);
  return memcmp(found, expected, bytes) == 0;
}

#define EXPECT(device, type, ...) \
  CHECK(holds(device, (type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__})))

/* The library checks every argument before its context, so a call with no context that is refused
 * for that reason alone has passed all the other checks. */
static int accepted(fp8_status status) {
  return status == FP8_SUCCESS ||
         (status == FP8_ERROR_INVALID_ARGUMENT && strstr(fp8_last_error(), "`context` is a null"));
}

static int refused_for_size(fp8_status status, fp8_status expected) {
  return status == expected && strstr(fp8_last_error(), "`struct_size`");
}

/* Larger than any struct is likely to grow. */
enum { LONGER = 2048 };

/* A copy of a struct that claims to have `size` bytes, with `tail` in each byte past its own. */
static void* resized(const void* fields, size_t own_size, size_t size, int tail) {
  static size_t words[LONGER / sizeof(size_t)];
  memset(words, tail, sizeof words);
  memcpy(words, fields, own_size);
  words[0] = size;
  return words;
}

/* Evaluates `call`, in which `gpu` is the context and `given` points to a copy of `fields`, for a
 * struct that is too short, one from a later header, and one of the released size. The bytes past
 * the released size are set, since a program's stack may hold anything there. */
#define CALL(fields, call)                                                                       \
  do {                                                                                           \
    fp8_context* gpu = NULL;                                                                     \
    void* given = resized(&fields, sizeof fields, sizeof fields - 1, 0);                         \
    check(refused_for_size(call, FP8_ERROR_INVALID_ARGUMENT), #call " refuses a shorter struct", \
          __LINE__);                                                                             \
    given = resized(&fields, sizeof fields, LONGER, 0);                                          \
    check(accepted(call), #call " takes a longer struct that ends in zeros", __LINE__);          \
    given = resized(&fields, sizeof fields, LONGER, 0);                                          \
    ((unsigned char*)given)[LONGER - 1] = 1;                                                     \
    check(refused_for_size(call, FP8_ERROR_UNSUPPORTED),                                         \
          #call " refuses a longer struct with a field set", __LINE__);                          \
    given = resized(&fields, sizeof fields, sizeof fields, 0xFF);                                \
    gpu = context;                                                                               \
    check(gpu ? (call) == FP8_SUCCESS : accepted(call), #call " takes the released struct",      \
          __LINE__);                                                                             \
  } while (0)

/* The same, for the functions that take a context, a struct and a stream. */
#define RUN(function, args) CALL(args, function(gpu, given, NULL))

#endif /* HARNESS_H */
