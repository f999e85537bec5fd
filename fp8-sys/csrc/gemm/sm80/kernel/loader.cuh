// The layout of a stage in shared memory, and the copies that fill it.
#pragma once

#include "gemm/sm80/kernel/tile.cuh"

namespace fp8::gemm::sm80 {

// An operand's rows in a stage. Their chunks are swizzled, so that one read meets in no bank: the
// same chunk of eight rows of codes, or the same two chunks of four rows of 16-bit values.
template <int Rows, int Depth, int ElementBytes = 1>
struct Layout {
  static constexpr int kRows = Rows, kElementBytes = ElementBytes;
  static constexpr int kPitch = Depth * ElementBytes;

  // The swizzle repeats every eight rows, so a multiple of eight can be added as `rows * kPitch`.
  FP8_DEVICE static int offset(unsigned row, unsigned chunk) {
    const int swizzle = ElementBytes == 2 ? row % 4 * 2 : kPitch == 64 ? row / 2 % 4 : row % 8;
    return row * kPitch + (chunk ^ swizzle) * kChunkBytes;
  }
};

template <class Config>
struct Stage {
  static constexpr KernelShape kShape = Config::shape();
  // The kept values of a sparse B come in this layout already. Its metadata follows them.
  using B = Layout<kShape.n, kShape.sparse ? kShape.depth / 2 : kShape.depth>;
  using A = Layout<kShape.m, kShape.depth, size_of(kShape.a_format)>;
  static constexpr int kMetadataPitch = sparse::kMetadataBytes / sparse::kPanelRows;

  uint8_t* b;

  FP8_DEVICE uint8_t* metadata() const { return b + B::kRows * B::kPitch; }
  FP8_DEVICE uint8_t* a() const { return b + Config::shape().b_bytes(); }
  FP8_DEVICE float* b_scales() const {
    return reinterpret_cast<float*>(b + Config::shape().operand_bytes());
  }
  FP8_DEVICE float* a_scales() const { return b_scales() + B::kRows; }
};

// The rows of an operand that a team multiplies.
struct Rows {
  int begin, end;
};

// One thread's copies of a dense operand: the same chunk of every few rows. It fills what lies past
// K with zeros. It skips the rows past the edge, whose stale values reach no stored result.
template <class Layout, class Team>
class RowLoader {
  static constexpr int kChunks = Layout::kPitch / kChunkBytes;
  static constexpr int kChunkValues = kChunkBytes / Layout::kElementBytes;
  static constexpr int kRowsAtOnce = Team::kThreads / kChunks;
  static_assert(Layout::kRows % kRowsAtOnce == 0);

 public:
  FP8_DEVICE RowLoader(const Source& source, int batch, Rows rows)
      : first_(source.data + batch * source.batch_pitch + (rows.begin + row()) * source.pitch +
               chunk() * kChunkBytes),
        rows_left_(rows.end - rows.begin - row()) {}

  FP8_DEVICE void load(const Source& source, uint8_t* target, int k, int k_end) const {
    const int values = k_end - k - chunk() * kChunkValues;
    const bool ragged = values > 0 && values < kChunkValues;
    const uint8_t* const first = first_ + int64_t{k} * Layout::kElementBytes;
    const uint8_t* from = first;
    unroll<Layout::kRows / kRowsAtOnce>([&](int i) {
      const int rows = i * kRowsAtOnce;
      const int offset = Layout::offset(row() + rows % 8, chunk()) + rows / 8 * 8 * Layout::kPitch;
      copy_chunk_if(rows < (ragged ? 0 : rows_left_), target + offset, from, values > 0);
      from += kRowsAtOnce * source.pitch;
    });
    if (!ragged) return;
#pragma unroll 1
    for (int rows = 0; rows < min(rows_left_, Layout::kRows); rows += kRowsAtOnce) {
      copy_part_of_chunk(target + Layout::offset(row() + rows, chunk()),
                         first + rows * source.pitch, values * Layout::kElementBytes);
    }
  }

 private:
  FP8_DEVICE static int row() { return Team::thread() / kChunks; }
  FP8_DEVICE static int chunk() { return Team::thread() % kChunks; }

  const uint8_t* const first_;
  const int rows_left_;
};

// One thread's copies of a sparse B. In a panel, any 16 rows have their values in one run of bytes
// and their metadata in another. Stale metadata would be invalid, so past the edge a row repeats.
template <class Layout, class Team>
class PanelLoader {
  static constexpr int kChunks = Layout::kPitch / kChunkBytes;
  static constexpr int kCopies = Layout::kRows * kChunks / Team::kThreads;
  static_assert(Layout::kRows <= Team::kThreads);

 public:
  FP8_DEVICE PanelLoader(const Source& source, int, Rows rows) {
    const auto find = [&](int row, int offset, int pitch) {
      const unsigned at = min(rows.begin + row, (rows.end - 1) | (sparse::kPanelRows - 1));
      return source.data + at / sparse::kPanelRows * source.pitch + offset +
             at % sparse::kPanelRows * pitch;
    };
    unroll<kCopies>([&](int i) {
      const int chunk = i * Team::kThreads + Team::thread();
      values_[i] = find(chunk / kChunks, chunk % kChunks * kChunkBytes, Layout::kPitch);
    });
    metadata_ = find(Team::thread(), sparse::kValueBytes, kChunkBytes);
  }

  FP8_DEVICE void load(const Source&, uint8_t* target, int k, int k_end) const {
    const int64_t offset = int64_t{k / sparse::kPanelCols} * sparse::kPanelBytes;
    const bool exists = k < k_end;
    target += Team::thread() * kChunkBytes;
    unroll<kCopies>([&](int i) {
      copy_chunk_if(true, target + i * Team::kThreads * kChunkBytes, values_[i] + offset, exists);
    });
    copy_chunk_if(Team::thread() < Layout::kRows, target + Layout::kRows * Layout::kPitch,
                  metadata_ + offset, exists);
  }

 private:
  const uint8_t *values_[kCopies], *metadata_;
};

// Fills one stage after another with a team's part of K.
template <class Config>
class Loader {
  using Threads = Team<Config>;
  using A = typename Stage<Config>::A;
  using B = typename Stage<Config>::B;

 public:
  // The teams of a split take turns, so that together they read each row in order.
  FP8_DEVICE Loader(const Params& params, const Tile& tile)
      : params_(params),
        tile_(tile),
        a_(params.a, tile.batch, a_rows()),
        b_(params.b, tile.batch, b_rows()),
        k_(tile.k + (Threads::index() - is_up() * params.tiling.splits) * Config::kDepth) {}

  FP8_DEVICE int count_stages() const {
    return unsigned(tile_.k_end - k_ + k_step() - 1) / k_step();
  }

  // Past the end of K it reads nothing, but still commits, so that a wait can count on that.
  FP8_DEVICE void load(Stage<Config> stage) {
    b_.load(params_.b, stage.b, k_, tile_.k_end);
    a_.load(params_.a, stage.a(), k_, tile_.k_end);
    if constexpr (Config::kTakesBlockScales) {
      if (params_.block_scaled && k_ < tile_.k_end) {
        load_scales<B::kRows>(params_.b, b_rows(), stage.b_scales());
        if (!Config::kWeightOnly) load_scales<A::kRows>(params_.a, a_rows(), stage.a_scales());
      }
    }
    commit_copies();
    k_ = min(k_ + k_step(), tile_.k_end);
  }

 private:
  FP8_DEVICE bool is_up() const { return Threads::index() >= params_.tiling.splits; }
  FP8_DEVICE int k_step() const { return params_.tiling.splits * Config::kDepth; }
  FP8_DEVICE Rows a_rows() const { return {tile_.m, tile_.m_end}; }
  FP8_DEVICE Rows b_rows() const {
    const int first = is_up() ? params_.n : 0;
    return {first + tile_.n, first + params_.n};
  }

  // Each row gets a scale of its own, whatever the height of the blocks.
  template <int Count>
  FP8_DEVICE void load_scales(const Operand& operand, Rows rows, float* target) const {
    const float* scales = operand.scales_of(tile_.batch) + unsigned(k_) / kBlockK;
    unroll<ceil_div(Count, Threads::kThreads)>([&](int i) {
      const int row = i * Threads::kThreads + Threads::thread();
      if (row < min(Count, rows.end - rows.begin))
        copy_float(target + row, scales + operand.scale_index(rows.begin + row));
    });
  }

  const Params& params_;
  const Tile& tile_;
  const RowLoader<A, Threads> a_;
  const std::conditional_t<Config::kSparse, PanelLoader<B, Threads>, RowLoader<B, Threads>> b_;
  int k_;
};

}  // namespace fp8::gemm::sm80
