#include "common/architectures.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "common/driver.h"
#include "common/error.h"

namespace fp8 {
namespace {

std::string describe_gpu(const std::string& gpu, int compute_capability) {
  return gpu + " has compute capability " + std::to_string(compute_capability / 10) + "." +
         std::to_string(compute_capability % 10);
}

// As FP8_CUDA_ARCHS spells it.
std::string describe_build() {
  std::string list;
  for (const int code : kBuild.machine_code)
    list += std::to_string(code) + (code == kHopper ? "a," : ",");
  for (const int ptx : kBuild.ptx) list += std::to_string(ptx) + "-virtual,";
  list.pop_back();
  return "this build has FP8_CUDA_ARCHS=" + list;
}

// The last of `architectures` from `least` to `most`, or 0.
int find_newest(std::initializer_list<int> architectures, int least, int most) {
  int newest = 0;
  for (const int one : architectures) newest = one >= least && one <= most ? one : newest;
  return newest;
}

}  // namespace

int find_architecture(const std::string& gpu, int compute_capability) {
  if (compute_capability < kAmpere) {
    fail(FP8_ERROR_UNSUPPORTED, describe_gpu(gpu, compute_capability),
         ", but the kernels need Ampere (8.0) or later; use a newer GPU, or the CPU from Rust or "
         "Python");
  }
  // Machine code serves the later GPUs of its major version, and PTX all later GPUs.
  const int first_of_major = compute_capability / 10 * 10;
  if (const int code = find_newest(kBuild.machine_code, first_of_major, compute_capability))
    return code;
  const int ptx = find_newest(kBuild.ptx, 0, compute_capability);
  if (ptx && driver().version >= CUDART_VERSION) return ptx;
  const std::string remedy = "rebuild with FP8_CUDA_ARCHS=" + std::to_string(compute_capability);
  if (!ptx) {
    fail(FP8_ERROR_UNSUPPORTED, describe_gpu(gpu, compute_capability), ", but ", describe_build(),
         ", with no code for it; ", remedy);
  }
  fail(FP8_ERROR_NO_DEVICE, describe_gpu(gpu, compute_capability), ", for which ", describe_build(),
       ": only PTX of CUDA ", describe_version(CUDART_VERSION), ", which a driver for CUDA ",
       describe_version(driver().version), " is too old to compile; update the driver, or ",
       remedy);
}

int find_emulated_architecture(const std::string& gpu, int compute_capability) {
  const char* setting = std::getenv("FP8_EMULATE_ARCH");
  if (!setting || !*setting) return 0;
  const std::string value = setting;
  require(value == "80" || value == "89", "FP8_EMULATE_ARCH must be 80 or 89, but it is `", value,
          "`");
  const int emulated = std::stoi(value);
  if (emulated > compute_capability) {
    fail(FP8_ERROR_UNSUPPORTED, "FP8_EMULATE_ARCH is ", value, ", but ",
         describe_gpu(gpu, compute_capability), "; unset it");
  }
  if (!find_newest(kBuild.ptx, emulated, emulated)) {
    fail(FP8_ERROR_UNSUPPORTED, "FP8_EMULATE_ARCH is ", value, ", but ", describe_build(),
         "; unset it, or rebuild with ", value, "-virtual added");
  }
  return emulated;
}

// The driver prefers a GPU's own machine code to any PTX beside it, so the PTX has images of its
// own.
CUfunction load_emulated_kernel(const void* kernel, int architecture) {
  static std::mutex mutex;
  static auto& libraries = *new std::map<const void*, cudaLibrary_t>;
  static auto& kernels = *new std::map<std::pair<const void*, int>, cudaKernel_t>;
  const std::lock_guard lock(mutex);
  cudaKernel_t& loaded = kernels[{kernel, architecture}];
  if (!loaded) {
    const char* name = nullptr;
    check_cuda(cudaFuncGetName(&name, kernel), "name a kernel");
    const Build::Ptx* newest = nullptr;
    for (const Build::Ptx& ptx : kBuild.kernels) {
      if (ptx.architecture <= architecture && std::strcmp(ptx.kernel, name) == 0) newest = &ptx;
    }
    if (!newest) fail(FP8_ERROR_UNSUPPORTED, "this build has no PTX of ", name);
    cudaLibrary_t& library = libraries[newest->image];
    if (!library) {
      check_cuda(cudaLibraryLoadData(&library, newest->image, {}, {}, 0, {}, {}, 0), "load PTX");
    }
    check_cuda(cudaLibraryGetKernel(&loaded, library, name), "load a kernel");
  }
  CUfunction function = nullptr;
  check_driver(driver().kernel_function(&function, loaded), "load a kernel");
  return function;
}

}  // namespace fp8
