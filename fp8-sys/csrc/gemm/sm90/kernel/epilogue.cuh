// The epilogue: a warpgroup scales its accumulators, and stores them one subtile at a time.
//
// The subtiles pass through the warpgroup's staging buffers in turn, and warp i issues the TMA
// copies of buffer i. With a buffer for each, the next mainloop starts while TMA is still storing.
#pragma once

#include "gemm/output.cuh"
#include "gemm/sm90/kernel/shared.cuh"
#include "gemm/sm90/kernel/staging.cuh"

namespace fp8::gemm::sm90 {

// The subtiles that a warpgroup stores: all of its own, unless K is split.
struct SubtileRange {
  int first = 0, step = 1;
};

template <class Config, class Policy>
class Epilogue {
  using Part = Subtile<Config, Policy>;
  using Values = Fragment<Config::kSubtileCols>;

 public:
  // `phases` has a bit for the barrier of each buffer, and lasts from tile to tile.
  FP8_DEVICE Epilogue(const Params& params, Policy policy, SharedStorage<Config>& shared,
                      Warpgroup<Config> warpgroup, const Tile& tile, uint32_t& phases)
      : params_(params),
        policy_(policy),
        shared_(shared),
        inputs_(shared.inputs[warpgroup.team()]),
        warpgroup_(warpgroup),
        tile_(tile),
        phases_(phases) {}

  FP8_DEVICE void store(const Accumulators<Config>& accum, SubtileRange range) {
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
        store_subtile(values, range);
        if (Config::kSubtiles == 1) break;
      }
    }
    if (tracks_amax()) report_amax(params_.out.amax, amax_);
  }

 private:
  template <size_t... Index>
  FP8_DEVICE void store_unrolled(const Accumulators<Config>& accum, SubtileRange range,
                                 std::index_sequence<Index...>) {
    const auto store_if_due = [&](auto index) {
      if (Config::kSubtiles > 1 && !Policy::kStraight && range.first != index()) return;
      Values values;
      scale<Policy::swap_ab, index()>(accum, values);
      store_subtile(values, {index(), range.step});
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
    const int row = (warpgroup_.first_atom() + kAtom) * kAtomRows + warpgroup_.upper_row();
    const auto of_rows = [&](const float* array) { return float2{array[row], array[row + 8]}; };
    // Block scales were applied in the promotion, which leaves only the bias, if there is one.
    if (Config::kBlockScaled && Policy::kStraight) {
#pragma unroll
      for (int i = 0; i < (kEndCol - kFirstCol) / 2; ++i)
        values.values[i] = accum[kAtom].values[kFirstCol / 2 + i];
      return;
    }
    const float2 ones{1, 1}, rows = Config::kBlockScaled ? ones : of_rows(inputs_.row_scales);
#pragma unroll
    for (int col = kFirstCol; col < kEndCol; col += 8) {
      const auto of_cols = [&](const float* array) {
        return *reinterpret_cast<const float2*>(array + col + warpgroup_.left_col());
      };
      const float2 cols =
          Config::kBlockScaled || Config::kWeightOnly ? ones : of_cols(inputs_.col_scales);
      const float2 bias = SwapAB ? of_rows(inputs_.bias) : of_cols(inputs_.bias);
      const float* from = accum[kAtom].values + col / 2;
      float* to = values.values + (col - kFirstCol) / 2;
      to[0] = scale_and_bias(from[0], rows.x, cols.x, bias.x);
      to[1] = scale_and_bias(from[1], rows.x, cols.y, SwapAB ? bias.x : bias.y);
      to[2] = scale_and_bias(from[2], rows.y, cols.x, SwapAB ? bias.y : bias.x);
      to[3] = scale_and_bias(from[3], rows.y, cols.y, bias.y);
    }
  }

  // Stores the first subtile of `rest`.
  FP8_DEVICE void store_subtile(Values& values, SubtileRange rest) {
    const Part subtile = subtile_at(rest.first);
    acquire_buffer(rest);
    if constexpr (Policy::may_add) {
      if (policy_.add) {
        wait_for_old_values(subtile);
        with_buffer<2>(subtile, [&](auto buffer) { buffer.add_to(values); });
      }
    }
    if (tracks_amax()) amax_ = max(amax_, find_amax(subtile, values));
    with_buffer<1>(subtile, [&](auto buffer) { buffer.write(values, inputs_.multiplier); });
    send(subtile);
    if (++slot_ == params_.tiling.buffers && !Policy::kStraight) slot_ = 0, reusing_ = true;
  }

  // Waits until TMA has read what the next buffer held. To add to the output, each round waits for
  // all the buffers, and then loads them all from there.
  FP8_DEVICE void acquire_buffer(SubtileRange rest) const {
    if (Policy::kStraight || (policy_.add && slot_ > 0)) return;
    if (Config::kSubtiles > 1 && reusing_) {
      if (warpgroup_.leads(policy_.add ? warpgroup_.warp_index : slot_)) cute::tma_store_wait<0>();
      warpgroup_.sync();
    }
    if constexpr (Policy::may_add) {
      if (!policy_.add || !policy_.by_tma) return;
      const int slot = warpgroup_.warp_index, index = rest.first + slot * rest.step;
      if (slot >= params_.tiling.buffers || index >= Config::kSubtiles || !warpgroup_.leads(slot))
        return;
      const Part subtile = subtile_at(index);
      TransactionBarrier& full = shared_.buffer_full[warpgroup_.index][slot];
      full.arrive_and_expect_tx(subtile.bytes());
      subtile.for_each_box([&](const CUtensorMap* map, int offset, int n, int m, int batch) {
        cute::SM90_TMA_LOAD_3D::copy(map, reinterpret_cast<uint64_t*>(&full), kEvictNormal,
                                     buffer_at(slot) + offset, n, m, batch);
      });
    }
  }

  FP8_DEVICE void wait_for_old_values(const Part& subtile) {
    if constexpr (!Policy::kFixed) {
      if (!policy_.by_tma) {
        subtile.template copy_by_threads<false>(warpgroup_, buffer_at(slot_));
        return warpgroup_.sync();
      }
    }
    shared_.buffer_full[warpgroup_.index][slot_].wait(phases_ >> slot_ & 1);
    phases_ ^= 1 << slot_;
  }

  // Calls `use` with the current buffer, whose elements are known to have at least `MinBytes`.
  template <int MinBytes, class Use>
  FP8_DEVICE void with_buffer(const Part& subtile, Use use) const {
    const auto use_as = [&](auto fixed) {
      use(StagingBuffer<Config, fixed.bytes, fixed.swap_ab>(
          subtile.width, warpgroup_, buffer_at(slot_),
          Policy::kStraight ? FP8_DTYPE_BF16 : params_.out.dtype));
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
    uint32_t of_row[2] = {};
#pragma unroll
    for (int i = 0; i < Values::kSize; ++i) {
      uint32_t& amax = of_row[i / 2 % 2];
      if (i / 4 * 8 + i % 2 < cols) amax = max(amax, magnitude_bits(values.values[i]));
    }
    return max(rows > 0 ? of_row[0] : 0, rows > 8 ? of_row[1] : 0);
  }

  // Each subtile leaves at once. All the SMs store at the same time, so L2 is what limits them, and
  // the next tile's loads wait behind the stores.
  FP8_DEVICE void send(const Part& subtile) const {
    uint8_t* const buffer = buffer_at(slot_);
    cute::tma_store_fence();
    warpgroup_.sync();
    if constexpr (Policy::may_lack_tma) {
      if (!policy_.by_tma) return subtile.template copy_by_threads<true>(warpgroup_, buffer);
    }
    if (!warpgroup_.leads(slot_)) return;
    subtile.for_each_box([&](const CUtensorMap* map, int offset, int n, int m, int batch) {
      cute::SM90_TMA_STORE_3D::copy(map, buffer + offset, n, m, batch);
    });
    cute::tma_store_arrive();
  }

  FP8_DEVICE bool tracks_amax() const { return Policy::may_track_amax && params_.out.amax; }
  FP8_DEVICE Part subtile_at(int index) const {
    return Part(params_, policy_, tile_, warpgroup_.first_atom(), index);
  }
  FP8_DEVICE uint8_t* buffer_at(int slot) const {
    const int index = Config::kWarpgroups == 1 ? 0 : warpgroup_.index;
    const int bytes =
        Policy::kStraight ? kAtomRows * Config::kSubtileCols * 2 : params_.buffer_bytes;
    return reinterpret_cast<uint8_t*>(&shared_) + params_.staging_offset +
           index * params_.warpgroup_staging_bytes + slot * bytes;
  }

  const Params& params_;
  const Policy policy_;
  SharedStorage<Config>& shared_;
  const EpilogueInputs<Config>& inputs_;
  Warpgroup<Config> warpgroup_;
  const Tile tile_;
  uint32_t& phases_;
  bool reusing_ = false;  // This tile has been through all the buffers.
  int slot_ = 0;          // The buffer of the next subtile.
  uint32_t amax_ = 0;
};

// Where a tile goes, and how.
struct Destination {
  Tile tile;
  OutputKind kind;
};

// The start of the epilogue, which runs under the tile's last wgmma. It frees all the buffers.
template <class Config>
FP8_DEVICE Destination prepare_epilogue(const Params& params, SharedStorage<Config>& shared,
                                        Warpgroup<Config> warpgroup, uint32_t phase) {
  shared.inputs_full[warpgroup.team()].wait(phase);
  if (cute::elect_one_sync()) cute::tma_store_wait<0>();
  warpgroup.sync();
  Destination to{shared.inputs[warpgroup.team()].tile, params.out_kind};
  // TMA stops at the output's edge, but knows nothing of the end of a group.
  const int m_end = params.swap_ab
                        ? to.tile.col + Config::kCols
                        : to.tile.row + (warpgroup.first_atom() + Config::kAtoms) * kAtomRows;
  if (params.batch.grouped() && __any_sync(~0u, m_end > to.tile.m_end))
    to.kind.bits &= ~OutputKind::kTma;
  return to;
}

template <class Config>
FP8_DEVICE void run_epilogue(const Params& params, SharedStorage<Config>& shared,
                             Warpgroup<Config> warpgroup, const Accumulators<Config>& accum,
                             const Destination& to, SubtileRange range, uint32_t& phases) {
  warpgroup.forget_addresses();
  with_output_policy<Config>(to.kind, [&](auto policy) {
    Epilogue<Config, decltype(policy)>(params, policy, shared, warpgroup, to.tile, phases)
        .store(accum, range);
  });
}

}  // namespace fp8::gemm::sm90
