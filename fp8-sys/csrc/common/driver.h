// The CUDA driver, found at run time so that a program starts without one.
#pragma once

#include <cuda.h>

namespace fp8 {

// Stubs in tests need only cuDriverGetVersion, cuInit and the cuDevice* queries.
struct Driver {
  decltype(&cuDeviceGetCount) device_count;
  decltype(&cuDeviceGet) device;
  decltype(&cuDeviceGetName) device_name;
  decltype(&cuDeviceGetAttribute) device_attribute;
  decltype(&cuDevicePrimaryCtxRetain) retain_context;
  decltype(&cuDevicePrimaryCtxRelease) release_context;
  decltype(&cuCtxGetCurrent) current_context;
  decltype(&cuCtxPushCurrent) push_context;
  decltype(&cuCtxPopCurrent) pop_context;
  decltype(&cuPointerGetAttributes) pointer_attributes;
  decltype(&cuTensorMapEncodeTiled) encode_tensor_map;
  decltype(&cuLaunchKernelEx) launch_kernel;
  decltype(&cuGetErrorString) error_string;
};

// Loads and starts the driver on the first call. Throws if it is missing or too old.
const Driver& driver();

// Throws if a call of the driver failed. `action` completes "could not ...".
void check_driver(CUresult result, const char* action);

}  // namespace fp8
