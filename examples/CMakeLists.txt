# cmake -S examples -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.17)
project(fp8_examples C CXX)

set(FP8_TARGET fp8::fp8 CACHE STRING "fp8::fp8 or fp8::fp8_static")
set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 17)

find_package(fp8 0.1 REQUIRED)
# For the examples' own memory and streams. The library does not need it.
find_package(CUDAToolkit REQUIRED)

add_executable(gemm c/gemm.c)
target_link_libraries(gemm ${FP8_TARGET} CUDA::cudart_static m)

# The program in the header's first comment.
get_target_property(include ${FP8_TARGET} INTERFACE_INCLUDE_DIRECTORIES)
file(READ ${include}/fp8.h text)
string(REGEX MATCH "\n \\*     #include.*\n \\* These rules" text "${text}")
string(REGEX REPLACE "\n \\*( These rules)?" "\n" text "${text}")
file(WRITE ${CMAKE_BINARY_DIR}/linear.c "${text}")
add_executable(linear ${CMAKE_BINARY_DIR}/linear.c)
target_link_libraries(linear ${FP8_TARGET} CUDA::cudart_static)

add_executable(decode cpp/decode.cpp)
target_link_libraries(decode ${FP8_TARGET} CUDA::cudart_static)
