/* Enough of libcuda.so.1 for a GPU to be refused. The test defines VERSION, INIT_STATUS and
 * MAJOR, the compute capability of the one GPU. */
#include <stdio.h>

enum { COMPUTE_CAPABILITY_MAJOR = 75 };

int cuDriverGetVersion(int* version) {
  *version = VERSION;
  return 0;
}

int cuInit(unsigned flags) {
  (void)flags;
  return INIT_STATUS;
}

int cuDeviceGetCount(int* count) {
  *count = 1;
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return 0;
}

int cuDeviceGetName(char* name, int capacity, int device) {
  snprintf(name, capacity, "Stub GPU %d", device);
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  (void)device;
  *value = attribute == COMPUTE_CAPABILITY_MAJOR ? MAJOR : 0;
  return 0;
}
