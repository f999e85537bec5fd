// Which GPUs this build has code for, and the switch that makes a Hopper run the others' code.
#pragma once

#include <initializer_list>
#include <string>

// What CUfunction points to. The generated source is compiled without CUDA's headers.
struct CUfunc_st;

namespace fp8 {

// Architectures and compute capabilities are major * 10 + minor. Ada has instructions for FP8.
constexpr int kAmpere = 80, kAda = 89, kHopper = 90;

// The build script defines `kBuild`, from FP8_CUDA_ARCHS.
struct Build {
  // A fat binary with the PTX of one kernel's translation unit, and nothing else.
  struct Ptx {
    int architecture;
    const char* kernel;
    const unsigned char* image;
  };

  // Each is in rising order.
  std::initializer_list<int> machine_code, ptx;
  std::initializer_list<Ptx> kernels;
};
extern const Build kBuild;

// The architecture of the code that the driver chooses for a GPU. It fails if there is none.
int find_architecture(const std::string& gpu, int compute_capability);

// The architecture that FP8_EMULATE_ARCH asks a GPU to act as, or 0.
int find_emulated_architecture(const std::string& gpu, int compute_capability);

// Loads the kernel that a GPU of `architecture` would compile from PTX, on the current device.
CUfunc_st* load_emulated_kernel(const void* kernel, int architecture);

}  // namespace fp8
