//! FP8 CUDA kernels for NVIDIA Hopper, and raw bindings to their C API.
