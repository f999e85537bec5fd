// The epilogue: a warpgroup scales its accumulators, and stores them one subtile at a time.
//
// The subtiles pass through the warpgroup's staging buffers in turn. With a buffer for each, the
// next mainloop starts while TMA is still storing.
#pragma once

#include "gemm/sm90/kernel/gate.cuh"
#include "gemm/sm90/kernel/old_values.cuh"
#include "gemm/sm90/kernel/staging.cuh"
#include "gemm/sm90/kernel/stores.cuh"

namespace fp8::gemm::sm90 {

template <class Config, class Policy>
class Epilogue {
  using Part = Subtile<Config, Policy>;
  using Values = Fragment<Config::kSubtileCols>;

 public:
  FP8_DEVICE Epilogue(const Params& params, Policy policy, SharedStorage<Config>& shared,
                      Warpgroup<Config> warpgroup, const Tile& tile, OldValues<Config>& old)
      : params_(params),
        policy_(policy),
        stores_(params, shared, warpgroup),
        inputs_(shared.inputs[warpgroup.team()]),
        warpgroup_(warpgroup),
        tile_(tile),
        old_(old) {}

  FP8_DEVICE void store(Accumulators<Config>& accum, SubtileRange range) {
    if constexpr (Policy::kStraight && !Config::kGated) {
      // Block scales were applied in the promotion, which leaves only the bias, if there is one.
      if (!Config::kBlockScaled || params_.out.bias)
        scale_all(accum, std::make_index_sequence<Config::kAtoms>{});
    }
    if constexpr (Policy::kFixed) {
      store_unrolled(accum, range, std::make_index_sequence<Config::kSubtiles>{});
    } else {
#pragma unroll 1
      for (; range.first < Config::kSubtiles; range.first += range.step) {
        warpgroup_.forget_addresses();
        // A narrow subtile sets only some. If the rest were undefined, ptxas would keep registers
        // for them throughout the mainloop.
        Values values{};
        policy_.swap_ab ? scale_any<true>(accum, range.first, values)
                        : scale_any<false>(accum, range.first, values);
        store_subtile(values, range.first);
        if (Config::kSubtiles == 1) break;
      }
    }
    if (tracks_amax()) report_amax(params_.out.amax, amax_);
  }

 private:
  // If no subtile has to wait for a buffer, one pass is fastest. Its atoms share their loads.
  template <size_t... Atom>
  FP8_DEVICE void scale_all(Accumulators<Config>& accum, std::index_sequence<Atom...>) const {
    const Scaler<Config, Policy::swap_ab> scalers[] = {{inputs_, warpgroup_, Atom}...};
#pragma unroll
    for (int col = 0; col < Config::kCols; col += 8)
      (scalers[Atom].apply(col, accum[Atom].values + col / 2, accum[Atom].values + col / 2), ...);
    (accum[Atom].fence_registers(), ...);
  }

  template <size_t... Index>
  FP8_DEVICE void store_unrolled(const Accumulators<Config>& accum, SubtileRange range,
                                 std::index_sequence<Index...>) {
    const auto store_if_due = [&](auto index) {
      if (Config::kSubtiles > 1 && !Policy::kStraight && range.first != index()) return;
      Values values;
      scale<Policy::swap_ab, index()>(accum, values);
      store_subtile(values, index());
      range.first += range.step;
    };
    (store_if_due(std::integral_constant<int, Index>{}), ...);
  }

  // Registers can only be indexed by constants, so each subtile has code of its own for this step.
  template <bool SwapAB, int Index = 0>
  FP8_DEVICE void scale_any(const Accumulators<Config>& accum, int index, Values& values) const {
    if constexpr (Index + 1 < Config::kSubtiles) {
      if (index != Index) return scale_any<SwapAB, Index + 1>(accum, index, values);
    }
    scale<SwapAB, Index>(accum, values);
  }

  template <bool SwapAB, int Index>
  FP8_DEVICE void scale(const Accumulators<Config>& accum, Values& values) const {
    constexpr int kAtom = Index / Config::kAtomSubtiles;
    constexpr int kFirstCol = Index % Config::kAtomSubtiles * Config::kSubtileCols;
    constexpr int kEndCol = std::min(kFirstCol + Config::kSubtileCols, int(Config::kCols));
    constexpr bool kDone = Config::kGated || Policy::kStraight;
    const Scaler<Config, SwapAB> scaler(inputs_, warpgroup_, kAtom);
#pragma unroll
    for (int col = kFirstCol; col < kEndCol; col += 8) {
      const float* from = accum[kAtom].values + col / 2;
      float* to = values.values + (col - kFirstCol) / 2;
      if constexpr (kDone) {
        to[0] = from[0], to[1] = from[1], to[2] = from[2], to[3] = from[3];
      } else {
        scaler.apply(col, from, to);
      }
    }
  }

  FP8_DEVICE void store_subtile(Values& values, int index) {
    const Part subtile = subtile_at(index);
    if (!Policy::kStraight && Config::kSubtiles > 1 && reusing_) stores_.acquire(slot_);
    if constexpr (Policy::may_add) {
      if (policy_.add)
        with_buffer<2>(subtile, find_old_values(subtile, index),
                       [&](auto buffer) { buffer.add_to(values); });
    }
    if (tracks_amax()) amax_ = max(amax_, find_amax(subtile, values));
    with_buffer<1>(subtile, buffer_at(slot_),
                   [&](auto buffer) { buffer.write(values, inputs_.multiplier); });
    send(subtile);
    if (++slot_ == params_.tiling.buffers && !Policy::kStraight) slot_ = 0, reusing_ = true;
  }

  FP8_DEVICE uint8_t* find_old_values(const Part& subtile, int index) {
    if constexpr (!Policy::kFixed) {
      if (params_.old_stages == 0) {
        subtile.template copy_by_threads<false>(warpgroup_, buffer_at(slot_));
        warpgroup_.sync();
        return buffer_at(slot_);
      }
    }
    return old_.wait_for(warpgroup_.index, index);
  }

  FP8_DEVICE fp8_dtype dtype() const {
    if constexpr (Policy::kStraight)
      return Policy::dtype;
    else
      return params_.out.dtype;
  }

  // Calls `use` with the buffer at `start`, whose elements are known to have at least `MinBytes`.
  template <int MinBytes, class Use>
  FP8_DEVICE void with_buffer(const Part& subtile, uint8_t* start, Use use) const {
    const auto use_as = [&](auto fixed) {
      use(StagingBuffer<Config, fixed.bytes, fixed.swap_ab>(subtile.width, warpgroup_, start,
                                                            dtype()));
    };
    const auto of_size = [&](auto bytes) {
      policy_.swap_ab ? use_as(FixedOutput<bytes(), true>{})
                      : use_as(FixedOutput<bytes(), false>{});
    };
    if constexpr (Policy::kFixed) {
      use_as(policy_);
    } else if (policy_.bytes == 2) {
      of_size(std::integral_constant<int, 2>{});
    } else if (MinBytes > 1 || policy_.bytes == 4) {
      of_size(std::integral_constant<int, 4>{});
    } else if constexpr (MinBytes == 1) {
      of_size(std::integral_constant<int, 1>{});
    }
  }

  FP8_DEVICE uint32_t find_amax(const Part& subtile, const Values& values) const {
    const int rows = subtile.rows_inside() - warpgroup_.upper_row();
    const int cols = subtile.cols_inside() - warpgroup_.left_col();
    float of_row[2] = {};
#pragma unroll
    for (int i = 0; i < Values::kSize; ++i) {
      float& amax = of_row[i / 2 % 2];
      if (i / 4 * 8 + i % 2 < cols) amax = abs_max(amax, values.values[i]);
    }
    return magnitude_bits(abs_max(rows > 0 ? of_row[0] : 0, rows > 8 ? of_row[1] : 0));
  }

  FP8_DEVICE void send(const Part& subtile) const {
    if constexpr (Policy::may_lack_tma) {
      if (!policy_.by_tma) {
        warpgroup_.sync();
        return subtile.template copy_by_threads<true>(warpgroup_, buffer_at(slot_));
      }
    }
    stores_.send(subtile, slot_, buffer_at(slot_));
  }

  FP8_DEVICE bool tracks_amax() const {
    return Policy::may_track_amax && !Config::kGated && params_.out.amax;
  }
  FP8_DEVICE Part subtile_at(int index) const {
    return Part(params_, policy_, tile_, warpgroup_.first_atom(), index);
  }
  FP8_DEVICE uint8_t* buffer_at(int slot) const {
    return stores_.buffer_at(slot, Policy::kStraight
                                       ? kAtomRows * Config::kSubtileCols * policy_.bytes
                                       : params_.buffer_bytes);
  }

  const Params& params_;
  const Policy policy_;
  const Stores<Config> stores_;
  const EpilogueInputs<Config>& inputs_;
  Warpgroup<Config> warpgroup_;
  const Tile tile_;
  OldValues<Config>& old_;
  bool reusing_ = false;  // This tile has been through all the buffers.
  int slot_ = 0;          // The buffer of the next subtile.
  uint32_t amax_ = 0;
};

// The start of the epilogue, which runs under the tile's last wgmma. It frees all the buffers.
template <class Config>
FP8_DEVICE Tile prepare_epilogue(const Params& params, SharedStorage<Config>& shared,
                                 Warpgroup<Config> warpgroup, uint32_t phase) {
  shared.inputs_full[warpgroup.team()].wait(phase);
  Stores<Config>(params, shared, warpgroup).acquire_all();
  return shared.inputs[warpgroup.team()].tile;
}

template <class Config>
FP8_DEVICE void run_epilogue(const Params& params, SharedStorage<Config>& shared,
                             Warpgroup<Config> warpgroup, Accumulators<Config>& accum,
                             const Tile& tile, SubtileRange range, OldValues<Config>& old) {
  warpgroup.forget_addresses();
  if constexpr (Config::kGated) apply_gate(params, shared.inputs[0], warpgroup, tile, accum[0]);
  with_output_policy<Config>(params.out_kind, [&](auto policy) {
    Epilogue<Config, decltype(policy)>(params, policy, shared, warpgroup, tile, old)
        .store(accum, range);
  });
}

}  // namespace fp8::gemm::sm90
