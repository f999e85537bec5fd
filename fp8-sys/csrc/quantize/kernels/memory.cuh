// Predicated loads, stores and prefetches in inline PTX. With a C++ `if`, the compiler repeats the
// address arithmetic in each branch, while with these it shares it. They are volatile, so they are
// never moved above griddepcontrol.wait.
#pragma once

#include "common/pdl.cuh"

namespace fp8::quantize {

// Waits for the previous kernel, and at once lets the next one start: none of these kernels gains
// by delaying it. Repeated calls cost nothing.
FP8_DEVICE void pdl_wait_and_release() {
  wait_for_previous_kernel();
  release_next_kernel();
}

// `kWords` is 2, or a multiple of 4. The words keep their values unless `wanted`.
template <int kWords>
FP8_DEVICE void load_if(bool wanted, const void* address, uint32_t* words) {
  if constexpr (kWords == 2) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.b32 {%0, %1}, [%2];}"
                 : "+r"(words[0]), "+r"(words[1])
                 : "l"(address), "r"(int{wanted})
                 : "memory");
  } else {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4];}"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "l"(address), "r"(int{wanted})
                 : "memory");
  }
  if constexpr (kWords > 4) {
    load_if<kWords - 4>(wanted, static_cast<const uint4*>(address) + 1, words + 4);
  }
}

FP8_DEVICE float load_or(float otherwise, bool wanted, const float* address) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.f32 %0, [%1];}"
               : "+f"(otherwise)
               : "l"(address), "r"(int{wanted})
               : "memory");
  return otherwise;
}

template <int kWords>
FP8_DEVICE void store_if(bool wanted, void* address, const uint32_t* words) {
  if constexpr (kWords == 2) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.v2.b32 [%0], {%2, %3};}" ::"l"(address),
        "r"(int{wanted}), "r"(words[0]), "r"(words[1])
        : "memory");
  } else {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.v4.b32 [%0], {%2, %3, %4, %5};}" ::"l"(
            address),
        "r"(int{wanted}), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
        : "memory");
  }
  if constexpr (kWords > 4) {
    store_if<kWords - 4>(wanted, static_cast<uint4*>(address) + 1, words + 4);
  }
}

FP8_DEVICE void store_byte_if(bool wanted, void* address, uint32_t byte) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.u8 [%0], %2;}" ::"l"(address),
               "r"(int{wanted}), "r"(byte)
               : "memory");
}

// L2 is coherent, so this is safe while the previous kernel is still writing.
FP8_DEVICE void prefetch_if(bool wanted, const void* address) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0];}" ::"l"(address),
               "r"(int{wanted}));
}

FP8_DEVICE void prefetch_to_l1_if(bool wanted, const void* address) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L1 [%0];}" ::"l"(address),
               "r"(int{wanted}));
}

}  // namespace fp8::quantize
