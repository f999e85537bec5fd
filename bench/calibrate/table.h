// The lines that `problems.py` writes, `sweep` times and `fit` reads. Fields are split by spaces.
//
//   device SMS KHZ SHARED_BYTES L2_BYTES BANDWIDTH RESIDENT_CLUSTERS×8
//   problem M N K A_DTYPE B_DTYPE OUT_DTYPE FLAGS ACCUMULATION SPARSE SCALING BATCHES GROUPED
//   time PLAN MICROSECONDS
#pragma once

#include <iostream>

#include "fp8.h"

template <class Visit>
void visit_fields(fp8_device_info& device, Visit visit) {
  visit(device.sm_count, device.sm_clock_khz, device.shared_memory_bytes, device.l2_bytes,
        device.memory_bandwidth);
  for (int32_t& clusters : device.resident_clusters) visit(clusters);
}

template <class Visit>
void visit_fields(fp8_gemm_problem& problem, Visit visit) {
  visit(problem.m, problem.n, problem.k, problem.a_dtype, problem.b_dtype, problem.out_dtype,
        problem.flags, problem.accumulation, problem.sparse, problem.scaling, problem.batches,
        problem.grouped);
}

// Reads what follows a line's first word.
template <class Struct>
Struct read_fields(std::istream& input) {
  Struct value{};
  value.struct_size = sizeof value;
  visit_fields(value, [&](auto&... fields) { (input >> ... >> fields); });
  return value;
}

template <class Struct>
void print_line(const char* word, Struct value) {
  std::cout << word;
  visit_fields(value, [](auto&... fields) { ((std::cout << ' ' << fields), ...); });
  std::cout << std::endl;
}
