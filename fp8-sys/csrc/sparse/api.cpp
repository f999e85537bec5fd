// The C API of packed 2:4 sparse matrices.
#include "common/checks.h"
#include "common/launch.h"
#include "sparse/layout.h"

using namespace fp8;

void sparse::load_kernels() {}

fp8_status fp8_sparse_packed_size(int64_t rows, int64_t cols, size_t* bytes) {
  return guard("fp8_sparse_packed_size", [&] {
    require(rows >= 0 && cols >= 0 && rows <= INT32_MAX && cols <= INT32_MAX,
            "`rows` and `cols` must be from 0 to 2^31 - 1, but they are ", Shape{rows, cols});
    require(bytes != nullptr, "`bytes` is a null pointer");
    *bytes = sparse::packed_bytes(rows, cols);
  });
}
