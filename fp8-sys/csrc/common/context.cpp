#include "common/context.h"

#include <iterator>

#include "common/driver.h"

namespace fp8 {
namespace {

thread_local CurrentCode code{};

void check_reachable(const fp8_context& context, cudaStream_t stream, const Region& region) {
  unsigned type = 0, managed = 0;
  int ordinal = 0;
  CUdeviceptr start = 0;
  size_t size = 0;
  CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                 CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                 CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                 CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  void* values[] = {&type, &managed, &ordinal, &start, &size};
  check_driver(driver().pointer_attributes(std::size(names), names, values, region.start),
               "look up a pointer");

  if (type == 0) {
    // Memory that a capture allocated has an address, but nothing behind it until the graph runs.
    require(is_capturing(stream), "`", region.name,
            "` is not device memory: CUDA knows no allocation at ",
            reinterpret_cast<void*>(region.start));
    return;
  }
  require(type != CU_MEMORYTYPE_DEVICE || managed || ordinal == context.ordinal, "`", region.name,
          "` is on device ", ordinal, ", but the context is for device ", context.ordinal);
  const uint64_t available = start + size - region.start;
  require(size == 0 || region.span() <= available, "`", region.name, "` needs ", region.span(),
          " bytes, but its allocation ends after ", available);
}

}  // namespace

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_cuda(cudaStreamIsCapturing(stream, &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

void refuse_capture(cudaStream_t stream) {
  if (!is_capturing(stream)) return;
  fail(FP8_ERROR_UNSUPPORTED, "it synchronizes, which is not allowed during a capture");
}

DeviceScope::DeviceScope(const fp8_context* context) {
  require(context != nullptr, "`context` is a null pointer");
  code = {context->architecture, context->emulates};
  CUcontext current = nullptr;
  check_driver(driver().current_context(&current), "find the current device");
  if (current == context->cuda.get()) return;
  check_driver(driver().push_context(context->cuda.get()), "make the device current");
  pushed_ = true;
}

DeviceScope::DeviceScope(const fp8_context* context, cudaStream_t stream,
                         std::initializer_list<Region> regions)
    : DeviceScope(context) {
  if (context->trusts_pointers) return;
  for (const Region& region : regions) {
    if (!region.empty()) check_reachable(*context, stream, region);
  }
}

DeviceScope::~DeviceScope() {
  CUcontext ours = nullptr;
  if (pushed_) driver().pop_context(&ours);
}

CurrentCode current_code() { return code; }

}  // namespace fp8
