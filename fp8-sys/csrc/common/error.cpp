#include "common/error.h"

#include <cstdio>

namespace fp8 {
namespace {

// A fixed buffer, so that reporting a failure cannot fail.
thread_local char last_error[512];

}  // namespace

void check_cuda(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // A program that shares our runtime must not meet this error again.
  fail(result == cudaErrorMemoryAllocation ? FP8_ERROR_OUT_OF_MEMORY : FP8_ERROR_CUDA, "could not ",
       action, ": ", cudaGetErrorString(result), " (", cudaGetErrorName(result), ")");
}

fp8_status report(const char* op, fp8_status status, const char* message) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s: %s", op, message);
  return status;
}

}  // namespace fp8

// A test holds this to the version in Cargo.toml.
const char* fp8_version() { return "0.1.1"; }

int32_t fp8_abi_version() { return FP8_ABI_VERSION; }

const char* fp8_last_error() { return fp8::last_error; }
