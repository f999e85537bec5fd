# Defines fp8::fp8, the shared library, and fp8::fp8_static. Neither needs the CUDA toolkit.
if(TARGET fp8::fp8)
  return()
endif()

get_filename_component(_fp8_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(fp8::fp8 SHARED IMPORTED)
set_target_properties(fp8::fp8 PROPERTIES
  IMPORTED_LOCATION "${_fp8_prefix}/lib/@SONAME@"
  IMPORTED_SONAME "@SONAME@"
  INTERFACE_INCLUDE_DIRECTORIES "${_fp8_prefix}/include")

add_library(fp8::fp8_static STATIC IMPORTED)
set_target_properties(fp8::fp8_static PROPERTIES
  IMPORTED_LOCATION "${_fp8_prefix}/lib/libfp8.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_fp8_prefix}/include")
target_link_libraries(fp8::fp8_static INTERFACE @SYSTEM_LIBRARIES@)

unset(_fp8_prefix)
