// The CUDA driver, found at run time so that a program starts without one.
#pragma once

#include <cuda.h>

#include <string>

namespace fp8 {

// Stubs in tests need only cuDriverGetVersion, cuInit and the cuDevice* queries.
struct Driver {
  int version;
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
  decltype(&cuStreamGetId) stream_id;
  decltype(&cuTensorMapEncodeTiled) encode_tensor_map;
  decltype(&cuKernelGetFunction) kernel_function;
  decltype(&cuFuncSetAttribute) set_function_attribute;
  decltype(&cuLaunchKernelEx) launch_kernel;
  decltype(&cuGetErrorString) error_string;
};

// Loads and starts the driver on the first call. Throws if it is missing or too old.
const Driver& driver();

// A version of CUDA, such as 12040, as "12.4".
std::string describe_version(int version);

// Throws if a call of the driver failed. `action` completes "could not ...".
void check_driver(CUresult result, const char* action);

}  // namespace fp8
