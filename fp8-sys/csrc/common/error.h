// Failures are exceptions inside the library, and a status with a message at its boundary.
#pragma once

#include <cuda_runtime_api.h>

#include <new>
#include <sstream>
#include <stdexcept>
#include <string>

#include "fp8.h"

namespace fp8 {

struct Error : std::runtime_error {
  Error(fp8_status status, const std::string& message) : runtime_error(message), status(status) {}
  fp8_status status;
};

// Throws an Error whose message is the parts, streamed one after another.
template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fail(fp8_status status, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(status, message.str());
}

// A rule for the caller's arguments. The parts are formatted only if it is broken.
template <class... Parts>
void require(bool rule, const Parts&... parts) {
  if (!rule) fail(FP8_ERROR_INVALID_ARGUMENT, parts...);
}

// Throws if a call of the CUDA runtime failed. `action` completes "could not ...".
void check_cuda(cudaError_t result, const char* action);

// Keeps "op: message" for fp8_last_error(), and returns the status.
fp8_status report(const char* op, fp8_status status, const char* message) noexcept;

// Runs the body of an API function. No exception passes this point.
template <class Body>
fp8_status guard(const char* op, Body&& body) noexcept {
  try {
    body();
    return FP8_SUCCESS;
  } catch (const Error& error) {
    return report(op, error.status, error.what());
  } catch (const std::bad_alloc&) {
    return report(op, FP8_ERROR_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return report(op, FP8_ERROR_UNSUPPORTED, error.what());
  }
}

}  // namespace fp8
