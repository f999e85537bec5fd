// The C function of the GEMM whose operands are not quantized.
#include "common/context.h"
#include "gemm/arguments.h"
#include "unquantized/launcher.h"

namespace fp8::unquantized {
namespace {

constexpr uint32_t kFlags =
    FP8_GEMM_PAD_K | FP8_GEMM_ADD_TO_OUTPUT | FP8_GEMM_BATCH_INVARIANT | FP8_GEMM_NO_OVERLAP;

void check_options(const fp8_gemm_args& args) {
  const auto refuse = [](const char* name, const void* value) {
    require(!value, "`", name, "` is set, but a GEMM that is not quantized takes none");
  };
  refuse("a_scales", args.a_scales.data);
  refuse("b_scales", args.b_scales.data);
  refuse("out_multiplier", args.out_multiplier);
  refuse("out_amax", args.out_amax);
  refuse("batch", args.batch);
  require((args.flags & ~kFlags) == 0,
          "`flags` has bits that do not apply: ", args.flags & ~kFlags);
  require(args.sm_limit >= 0, "`sm_limit` is negative: ", args.sm_limit);
}

void multiply(fp8_context* context, const fp8_gemm_args& args, cudaStream_t stream) {
  const Region a = check_high_precision_matrix("a", args.a);
  const Region b = check_high_precision_matrix("b", args.b);
  const Region out = check_high_precision_matrix("out", args.out);
  require(args.a.dtype == args.b.dtype, "`a` must be ", name_of(args.b.dtype),
          " like `b`, but it is ", name_of(args.a.dtype), "; convert it with fp8_cast()");
  require(args.a.cols == args.b.cols, "`a` is ", shape_of(args.a), " and `b` is ", shape_of(args.b),
          ", but both must have K columns");
  const Shape product{args.a.rows, args.b.rows};
  require(args.out.rows == product.rows && args.out.cols == product.cols, "`out` must be ", product,
          ", but it is ", shape_of(args.out));
  require(std::max({product.rows, product.cols, args.a.cols}) <= gemm::kMaxSize,
          "M, N and K must be at most ", gemm::kMaxSize, ", but `a` is ", shape_of(args.a),
          " and `b` is ", shape_of(args.b));
  const Region bias = check_optional_vector("bias", args.bias, product.cols);
  check_options(args);
  check_disjoint({out}, {a, b, bias});

  const DeviceScope scope(context, stream, {a, b, bias, out});
  if (!out.empty()) launch(args, stream);
}

}  // namespace
}  // namespace fp8::unquantized

fp8_status fp8_unquantized_gemm(fp8_context* context, const fp8_gemm_args* args, void* stream) {
  return fp8::guard(__func__, [&] {
    fp8::unquantized::multiply(context, fp8::read_struct("args", args), cudaStream_t(stream));
  });
}
