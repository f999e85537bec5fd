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

  // These two count the columns from row `first` of B.
  FP8_DEVICE void load_scales(int first, Columns& columns) const {
    const Source& b = params_.b;
    unroll<kQuad>([&](int i) {
      columns.scales[i] = scaled_ ? b.scales_of(batch_)[b.scale_index(first + clamped(i))] : 1;
    });
  }

  FP8_DEVICE void load_bias(int first, Columns& columns) const {
    const Output& out = params_.out;
    unroll<kQuad>([&](int i) { columns.bias[i] = -0.0f; });
    if (!out.bias) return;
    const int64_t start = batch_ * out.bias_stride + first;
    unroll<kQuad>([&](int i) {
      columns.bias[i] = load_as_float(out.bias, start + clamped(i), out.bias_dtype);
    });
  }

  FP8_DEVICE float load_row_scale(int m) const {
    return scaled_ ? params_.a.scales_of(batch_)[params_.a.scale_index(m)] : 1;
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
  FP8_DEVICE int clamped(int i) const { return min(n_ + i, params_.n - 1); }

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

template <class Config>
class Epilogue {
 public:
  FP8_DEVICE Epilogue(const Params& params, const Tile& tile) : params_(params), tile_(tile) {}

  // Starts the scales and the bias on their way, since a short mainloop cannot hide a read of
  // memory. A large tile has no registers to keep them in.
  FP8_DEVICE void start_loads() {
    const auto prefetch = [](const void* address) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
    };
    const unsigned thread = reread_thread_index();
    const int n = min(tile_.n + int(thread % kShape.n), params_.n - 1);
    if constexpr (Config::kIsLarge) {
      const Source &a = params_.a, &b = params_.b;
      const int m = min(tile_.m + int(thread % kShape.m), tile_.m_end - 1);
      prefetch(b.scales_of(tile_.batch) + b.scale_index(n));
      if (!Config::kWeightOnly) prefetch(a.scales_of(tile_.batch) + a.scale_index(m));
    } else {
      load_scales(thread);
    }
    if (const Output& out = params_.out; out.bias) {
      prefetch(static_cast<const uint8_t*>(out.bias) +
               (tile_.batch * out.bias_stride + n) * size_of(out.bias_dtype));
    }
  }

  // No copy to the stages may be in flight.
  FP8_DEVICE void run(const Accumulators<Config>& sums, float* shared) {
    const unsigned thread = reread_thread_index();
    const QuadWriter writer = writer_of(thread);
    if constexpr (Config::kIsLarge) load_scales(thread);
    writer.load_bias(0, columns_);
    if (is_gated()) writer.load_bias(params_.n, up_columns_);

    const int rows_at_once = (Threads::kMostTeams == 1 ? Threads::kThreads : blockDim.x) / kQuads;
    const float* const staged = shared + thread % kQuads * kQuad;
    uint32_t amax = 0;
#pragma unroll 1
    for (int first = 0; first < kShape.m; first += kRows) {
      __syncthreads();
      stage(sums, first, thread, shared);
      __syncthreads();

      const int m = tile_.m + first, rows = min(kRows, tile_.m_end - m);
      const auto row_scale = [&](int row) {
        if constexpr (Config::kWeightOnly) return 1.0f;
        return !Config::kIsLarge && row < rows_at_once ? first_row_scale_
                                                       : writer.load_row_scale(m + row);
      };
      float values[kQuad];
      if (params_.plain_output && tile_.n + kShape.n <= params_.n) {
#pragma unroll Config::kIsLarge ? 4 : 1
        for (int row = thread / kQuads; row < rows; row += rows_at_once) {
          finish(values, staged + row * kPitch, row_scale(row), columns_);
          writer.store_halves(values, m + row);
        }
        continue;
      }
#pragma unroll 1
      for (int row = thread / kQuads; row < rows; row += rows_at_once) {
        const float scale = row_scale(row);
        finish(values, staged + row * kPitch, scale, columns_);
        if (is_gated()) {
          float up[kQuad];
          finish(up, staged + row * kPitch + params_.tiling.splits * kTeamFloats, scale,
                 up_columns_);
          unroll<kQuad>(
              [&](int i) { values[i] = activate(values[i], params_.gate.activation) * up[i]; });
        }
        amax = max(amax, writer.store(values, m + row));
      }
    }
    if (params_.out.amax) report_amax(params_.out.amax, amax);
  }

 private:
  using Threads = Team<Config>;
  static constexpr KernelShape kShape = Config::shape();
  static constexpr int kRows = kShape.staged_rows(), kPitch = kShape.staging_pitch();
  static constexpr int kTeamFloats = kShape.staged_floats(), kQuads = kShape.n / kQuad;

  FP8_DEVICE bool is_gated() const { return Config::kTakesGate && params_.gate.activation; }

  FP8_DEVICE QuadWriter writer_of(unsigned thread) const {
    return {params_, tile_, tile_.n + int(thread % kQuads * kQuad)};
  }

  FP8_DEVICE void load_scales(unsigned thread) {
    const QuadWriter writer = writer_of(thread);
    writer.load_scales(0, columns_);
    if (is_gated()) writer.load_scales(params_.n, up_columns_);
    if constexpr (!Config::kIsLarge && !Config::kWeightOnly)
      first_row_scale_ =
          writer.load_row_scale(min(tile_.m + int(thread / kQuads), tile_.m_end - 1));
  }

  // Stores a team's accumulators, from row `first` of the tile on.
  FP8_DEVICE static void stage(const Accumulators<Config>& sums, int first, unsigned thread,
                               float* shared) {
    const int warp_row = Threads::warp_m(thread) - first;
    float* const corner =
        shared + Threads::index(thread) * kTeamFloats + warp_row * kPitch + Threads::warp_n(thread);
    sums.for_each([&](int i, int j, int value) {
      if (kRows < kShape.m && unsigned(warp_row + j * kAtomM) >= kRows) return;
      corner[(j * kAtomM + sums.m_of(value, thread)) * kPitch + i * kAtomN +
             sums.n_of(value, thread)] = sums.atoms[i][j][value];
    });
  }

  // Adds what the teams of a split have staged, in their order, and applies scales and bias.
  FP8_DEVICE void finish(float (&values)[kQuad], const float* staged, float row_scale,
                         const QuadWriter::Columns& columns) const {
    float4 sum = *reinterpret_cast<const float4*>(staged);
    unroll<Threads::kMostTeams>([&](int split) {
      if (split == 0 || split >= params_.tiling.splits) return;
      const float4 part = *reinterpret_cast<const float4*>(staged + split * kTeamFloats);
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    });
    const float sums[] = {sum.x, sum.y, sum.z, sum.w};
    unroll<kQuad>([&](int i) {
      values[i] = scale_and_bias(sums[i], row_scale, columns.scales[i], columns.bias[i]);
    });
  }

  const Params& params_;
  const Tile& tile_;
  QuadWriter::Columns columns_, up_columns_{};
  float first_row_scale_;
};

}  // namespace fp8::gemm::sm80
