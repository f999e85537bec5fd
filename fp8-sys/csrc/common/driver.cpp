#include "common/driver.h"

#include <dlfcn.h>

#include <algorithm>

#include "common/error.h"

namespace fp8 {
namespace {

constexpr const char* kLibrary = "libcuda.so.1";
// A runtime works with any driver of its major version, or of a later one. But drivers before 12.4
// cannot read the compression that the kernels have.
constexpr int kOldestVersion = std::max(CUDART_VERSION / 1000 * 1000, 12040);

// Converts to whichever function pointer it is assigned to.
struct Symbol {
  void* address;

  template <class Function>
  operator Function*() const {
    return reinterpret_cast<Function*>(address);
  }
};

const char* describe(decltype(&cuGetErrorString) error_string, CUresult result) {
  const char* text = nullptr;
  if (error_string) error_string(result, &text);
  return text ? text : "unknown error";
}

Driver load() {
  void* library = dlopen(kLibrary, RTLD_NOW | RTLD_LOCAL);
  if (!library) fail(FP8_ERROR_NO_DEVICE, "no NVIDIA driver was found: ", dlerror());
  const auto find = [library](const char* name) { return Symbol{dlsym(library, name)}; };

  int version = 0;
  const decltype(&cuDriverGetVersion) get_version = find("cuDriverGetVersion");
  const decltype(&cuInit) start = find("cuInit");
  if (!get_version || !start || get_version(&version) != CUDA_SUCCESS) {
    fail(FP8_ERROR_NO_DEVICE, "no NVIDIA driver was found: ", kLibrary, " is only a stub");
  }
  if (version < kOldestVersion) {
    fail(FP8_ERROR_NO_DEVICE, "the NVIDIA driver is too old: it supports CUDA ",
         describe_version(version), ", and this build needs ", describe_version(kOldestVersion),
         " or later; update the driver");
  }

  const Driver driver{version,
                      find("cuDeviceGetCount"),
                      find("cuDeviceGet"),
                      find("cuDeviceGetName"),
                      find("cuDeviceGetAttribute"),
                      find("cuDevicePrimaryCtxRetain"),
                      find("cuDevicePrimaryCtxRelease_v2"),
                      find("cuCtxGetCurrent"),
                      find("cuCtxPushCurrent_v2"),
                      find("cuCtxPopCurrent_v2"),
                      find("cuPointerGetAttributes"),
                      find("cuStreamGetId"),
                      find("cuTensorMapEncodeTiled"),
                      find("cuKernelGetFunction"),
                      find("cuFuncSetAttribute"),
                      find("cuLaunchKernelEx"),
                      find("cuGetErrorString")};
  if (const CUresult result = start(0)) {
    fail(FP8_ERROR_NO_DEVICE,
         "the NVIDIA driver found no GPU to use: ", describe(driver.error_string, result));
  }
  return driver;
}

}  // namespace

const Driver& driver() {
  static const Driver loaded = load();
  return loaded;
}

std::string describe_version(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

void check_driver(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  fail(result == CUDA_ERROR_OUT_OF_MEMORY ? FP8_ERROR_OUT_OF_MEMORY : FP8_ERROR_CUDA, "could not ",
       action, ": ", describe(driver().error_string, result));
}

}  // namespace fp8
