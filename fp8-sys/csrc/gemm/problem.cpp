// The C function that gives the problem of a call.
#include "gemm/arguments.h"

using namespace fp8;
using namespace fp8::gemm;

fp8_status fp8_gemm_problem_of(const fp8_gemm_args* args, const fp8_gate* gate, size_t packed_bytes,
                               fp8_gemm_problem* problem) {
  return guard(__func__, [&] {
    const size_t size = read_struct("problem", problem).struct_size;
    Request request = gate ? read_gated_request(args, gate) : read_request(args, {});
    if (packed_bytes) request.packed_bytes = packed_bytes;
    Problem found = check_call(request, Engine::kTensorCores).problem;
    found.struct_size = size;
    std::memcpy(problem, &found, std::min(size, sizeof found));
  });
}
