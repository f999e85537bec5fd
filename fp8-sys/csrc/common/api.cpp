// The C API of contexts.
#include <cstdio>

#include "backward/params.h"
#include "common/context.h"
#include "common/driver.h"
#include "common/launch.h"
#include "gemm/cache.h"
#include "gemm/sm80/shape.h"
#include "rows/launcher.h"
#include "unquantized/launcher.h"

namespace fp8 {
namespace {

CUdevice find_device(int32_t ordinal) {
  int count = 0;
  check_driver(driver().device_count(&count), "count the GPUs");
  if (ordinal < 0 || ordinal >= count) {
    fail(FP8_ERROR_NO_DEVICE, "there is no GPU ", ordinal, ": the driver sees ", count);
  }
  CUdevice device;
  check_driver(driver().device(&device, ordinal), "open the GPU");
  return device;
}

// Fills in all but `resident_clusters`, which needs a kernel to ask about.
void describe(CUdevice device, fp8_context& context) {
  const auto attribute = [device](CUdevice_attribute name) {
    int value = 0;
    check_driver(driver().device_attribute(&value, name, device), "query the GPU");
    return value;
  };
  fp8_device_info& info = context.info;
  check_driver(driver().device_name(info.name, sizeof info.name - 1, device), "query the GPU");
  const int major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  const int minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  context.compute_capability = major * 10 + minor;
  context.architecture = find_architecture(info.name, context.compute_capability);
  info.sm_count = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  info.sm_clock_khz = attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE);
  info.shared_memory_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  info.l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  // The bus moves data on both edges of its clock.
  const int64_t transfers = int64_t{2000} * attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
  info.memory_bandwidth = transfers * attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;
}

// The name changes too, since it is the key of the plans that a GPU has, and of those it has tuned.
void emulate(fp8_context& context) {
  fp8_device_info& info = context.info;
  const int emulated = find_emulated_architecture(info.name, context.compute_capability);
  if (!emulated) return;
  context.emulates = true;
  context.compute_capability = context.architecture = emulated;
  info.shared_memory_bytes = gemm::sm80::kMaxSharedBytes;
  const std::string name = info.name;
  std::snprintf(info.name, sizeof info.name, "%.50s as sm_%d", name.c_str(), emulated % 100);
}

}  // namespace
}  // namespace fp8

using namespace fp8;

fp8_status fp8_context_create(int32_t abi_version, int32_t ordinal, uint32_t flags,
                              fp8_context** result) {
  return guard("fp8_context_create", [&] {
    if (abi_version != FP8_ABI_VERSION) {
      fail(FP8_ERROR_UNSUPPORTED, "the caller was built for ABI version ", abi_version,
           ", but this library has version ", FP8_ABI_VERSION, "; rebuild it with this fp8.h");
    }
    require(result != nullptr, "`context` is a null pointer");
    require((flags & ~FP8_CONTEXT_TRUST_POINTERS) == 0, "`flags` has unknown bits: ", flags);
    const CUdevice device = find_device(ordinal);
    auto context = std::make_unique<fp8_context>();
    context->ordinal = ordinal;
    context->trusts_pointers = flags & FP8_CONTEXT_TRUST_POINTERS;
    describe(device, *context);
    emulate(*context);

    CUcontext primary;
    check_driver(driver().retain_context(&primary, device), "start the GPU");
    context->cuda.reset(primary, [device](CUcontext) { driver().release_context(device); });
    const DeviceScope scope(context.get());
    gemm::attach_cache(*context);
    *result = context.release();
  });
}

void fp8_context_destroy(fp8_context* context) { delete context; }

fp8_status fp8_context_warm_up(fp8_context* context) {
  return guard("fp8_context_warm_up", [&] {
    const DeviceScope scope(context);
    context->gemm_cache->load_kernels();
    quantize::load_kernels();
    rows::load_kernels();
    sparse::load_kernels();
    unquantized::load_kernels();
    backward::load_kernels();
  });
}

int32_t fp8_context_compute_capability(const fp8_context* context) {
  return context ? context->compute_capability : 0;
}

fp8_status fp8_context_device_info(const fp8_context* context, fp8_device_info* info) {
  return guard("fp8_context_device_info", [&] {
    const size_t size = read_struct("info", info).struct_size;
    require(context != nullptr, "`context` is a null pointer");
    std::memcpy(info, &context->info, std::min(size, sizeof *info));
    info->struct_size = size;
  });
}
