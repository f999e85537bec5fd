// The epilogue. Each team stages its accumulators in f32, transposed into rows of the output. Then
// each thread of the block finishes four columns of every few rows, which takes so few registers
// that one loop serves every kind of output.
#pragma once

#include "common/activation.cuh"
#include "gemm/output.cuh"
#include "gemm/sm80/kernel/tile.cuh"

namespace fp8::gemm::sm80 {

// The compiler would compute what depends on threadIdx once, and keep it in registers through every
// mainloop.
FP8_DEVICE unsigned reread_thread_index() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// One thread's four columns.
class QuadWriter {
 public:
  FP8_DEVICE QuadWriter(const Params& params, const Tile& tile, int n)
      : params_(params),
        batch_(tile.batch),
        n_(n),
        inside_(params.n - n),
        // The mainloop has applied block scales, and an empty group need not have any.
        scaled_(!params.block_scaled && tile.k < tile.k_end) {}

  struct Columns {
    float scales[kQuad], bias[kQuad];
  };

  // The scales and the bias of these columns, counted from row `first` of B.
  FP8_DEVICE Columns load_columns(int first) const {
    const Output& out = params_.out;
    Columns columns;
    unroll<kQuad>([&](int i) {
      const int n = first + min(n_ + i, params_.n - 1);
      columns.scales[i] = scaled_ ? params_.b.scales_of(batch_)[params_.b.scale_index(n)] : 1;
      columns.bias[i] =
          out.bias ? load_as_float(out.bias, batch_ * out.bias_stride + n, out.bias_dtype) : -0.0f;
    });
    return columns;
  }

  // Adds the staged accumulators of `splits` teams in their order, and applies scales and bias.
  FP8_DEVICE void finish(float (&values)[kQuad], const float* staged, int splits, int team_floats,
                         int m, const Columns& columns) const {
    const Source& a = params_.a;
    const float a_scale = scaled_ && a.scales ? a.scales_of(batch_)[a.scale_index(m)] : 1;
    float4 sum = *reinterpret_cast<const float4*>(staged);
#pragma unroll 1
    for (int split = 1; split < splits; ++split) {
      const float4 part = *reinterpret_cast<const float4*>(staged + split * team_floats);
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    const float sums[] = {sum.x, sum.y, sum.z, sum.w};
    unroll<kQuad>([&](int i) {
      values[i] = scale_and_bias(sums[i], a_scale, columns.scales[i], columns.bias[i]);
    });
  }

  FP8_DEVICE void store_halves(const float (&values)[kQuad], int m) const {
    const Output& out = params_.out;
    *reinterpret_cast<uint2*>(static_cast<uint16_t*>(out.data) + index_of(m)) = {
        pack_halves(values[0], values[1], out.dtype), pack_halves(values[2], values[3], out.dtype)};
  }

  // Returns the largest `magnitude_bits`. If the output has scales, a warp has one block of them.
  FP8_DEVICE uint32_t store(float (&values)[kQuad], int m) const {
    const Output& out = params_.out;
    const int64_t index = index_of(m);
    uint32_t amax = 0;
    unroll<kQuad>([&](int i) {
      if (i >= inside_) return;
      if (out.add) values[i] += load_as_float(out.data, index + i, out.dtype);
      amax = max(amax, magnitude_bits(values[i]));
    });

    const bool whole = params_.vector_stores && inside_ >= kQuad;
    if (!is_high_precision(out.dtype)) {
      const float multiplier = find_multiplier(amax, m);
      const auto pair = [&](int i) -> uint32_t {
        return pack_codes(values[i] * multiplier, values[i + 1] * multiplier, out.dtype);
      };
      const uint32_t codes = pair(0) | pair(2) << 16;
      uint8_t* const target = static_cast<uint8_t*>(out.data) + index;
      if (whole) *reinterpret_cast<uint32_t*>(target) = codes;
      unroll<kQuad>([&](int i) {
        if (!whole && i < inside_) target[i] = codes >> 8 * i;
      });
    } else if (!whole) {
      unroll<kQuad>([&](int i) {
        if (i < inside_) store_from_float(out.data, index + i, out.dtype, values[i]);
      });
    } else if (out.dtype == FP8_DTYPE_F32) {
      *reinterpret_cast<float4*>(static_cast<float*>(out.data) + index) = {values[0], values[1],
                                                                           values[2], values[3]};
    } else {
      store_halves(values, m);
    }
    return amax;
  }

 private:
  FP8_DEVICE int64_t index_of(int m) const {
    return batch_ * params_.out.batch_stride + m * params_.out.stride + n_;
  }

  FP8_DEVICE float find_multiplier(uint32_t amax, int m) const {
    const Gate& gate = params_.gate;
    if (!gate.scales) return params_.out.multiplier ? *params_.out.multiplier : 1;
    const float multiplier =
        gate.rule.multiplier_for(__uint_as_float(__reduce_max_sync(~0u, amax)));
    if (lane() == 0) gate.scale_at(batch_, m, n_) = __frcp_rn(multiplier);
    return multiplier;
  }

  const Params& params_;
  const int batch_, n_, inside_;
  const bool scaled_;
};

// Starts a tile's scales and bias on their way, since a short mainloop cannot hide a read of
// memory.
template <class Config>
FP8_DEVICE void prefetch_epilogue_inputs(const Params& params, const Tile& tile) {
  const auto prefetch = [](const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
  };
  const unsigned thread = reread_thread_index();
  const int n = min(tile.n + int(thread % Config::shape().n), params.n - 1);
  const int m = min(tile.m + int(thread % Config::shape().m), tile.m_end - 1);
  const Output& out = params.out;
  prefetch(params.b.scales_of(tile.batch) + params.b.scale_index(n));
  if (!Config::kWeightOnly) prefetch(params.a.scales_of(tile.batch) + params.a.scale_index(m));
  if (out.bias) {
    prefetch(static_cast<const uint8_t*>(out.bias) +
             (tile.batch * out.bias_stride + n) * size_of(out.bias_dtype));
  }
}

// The stages must be idle, and `shared` is free again when it returns.
template <class Config>
FP8_DEVICE void run_epilogue(const Params& params, const Tile& tile,
                             const Accumulators<Config>& sums, float* shared) {
  constexpr KernelShape kShape = Config::shape();
  constexpr int kRows = kShape.staged_rows(), kPitch = kShape.staging_pitch();
  constexpr int kTeamFloats = kShape.staged_floats(), kQuads = kShape.n / kQuad;
  using Threads = Team<Config>;
  const int splits = Threads::kMostTeams == 1 ? 1 : params.tiling.splits;
  const bool gated = Config::kTakesGate && params.gate.activation;
  const unsigned thread = reread_thread_index();
  const int col = thread % kQuads * kQuad;
  const int rows_at_once = (Threads::kMostTeams == 1 ? Threads::kThreads : blockDim.x) / kQuads;
  const QuadWriter writer(params, tile, tile.n + col);
  const auto columns = writer.load_columns(0);
  const auto up_columns = gated ? writer.load_columns(params.n) : columns;

  uint32_t amax = 0;
#pragma unroll 1
  for (int first = 0; first < kShape.m; first += kRows) {
    __syncthreads();
    const int warp_row = Threads::warp_m(thread) - first;
    float* const corner =
        shared + Threads::index(thread) * kTeamFloats + warp_row * kPitch + Threads::warp_n(thread);
    sums.for_each([&](int i, int j, int value) {
      if (kRows < kShape.m && unsigned(warp_row + j * kAtomM) >= kRows) return;
      corner[(j * kAtomM + sums.m_of(value, thread)) * kPitch + i * kAtomN +
             sums.n_of(value, thread)] = sums.atoms[i][j][value];
    });
    __syncthreads();

    const int m = tile.m + first, rows = min(kRows, tile.m_end - m);
    float values[kQuad];
    if (params.plain_output && tile.n + kShape.n <= params.n) {
#pragma unroll Config::kIsLarge ? 4 : 1
      for (int row = thread / kQuads; row < rows; row += rows_at_once) {
        writer.finish(values, shared + row * kPitch + col, splits, kTeamFloats, m + row, columns);
        writer.store_halves(values, m + row);
      }
      continue;
    }
#pragma unroll 1
    for (int row = thread / kQuads; row < rows; row += rows_at_once) {
      const float* staged = shared + row * kPitch + col;
      writer.finish(values, staged, splits, kTeamFloats, m + row, columns);
      if (gated) {
        float up[kQuad];
        writer.finish(up, staged + splits * kTeamFloats, splits, kTeamFloats, m + row, up_columns);
        unroll<kQuad>(
            [&](int i) { values[i] = activate(values[i], params.gate.activation) * up[i]; });
      }
      amax = max(amax, writer.store(values, m + row));
    }
  }
  if (params.out.amax) report_amax(params.out.amax, amax);
  __syncthreads();
}

}  // namespace fp8::gemm::sm80
