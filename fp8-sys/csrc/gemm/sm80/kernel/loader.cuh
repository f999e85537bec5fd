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

  FP8_DEVICE static int offset(unsigned row, unsigned chunk) { return move(0, row, chunk); }

  // Moves an offset on by rows and by chunks, which share no bit with those that it has, unless
  // `rows` is a multiple of eight. With constants, that takes one instruction or none.
  FP8_DEVICE static int move(int offset, unsigned rows, unsigned chunks) {
    const int swizzle = ElementBytes == 2 ? rows % 4 * 2 : kPitch == 64 ? rows / 2 % 4 : rows % 8;
    return (offset ^ (chunks ^ swizzle) * kChunkBytes) + rows * kPitch;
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

// One thread's copies of a dense operand: the same chunk of every few rows. It skips the rows past
// the edge, whose stale values reach no stored result.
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
        rows_left_(keep(rows.end - rows.begin - row())),
        offset_(keep(Layout::offset(row(), chunk()))) {}

  // Copies a stage that starts at `k`, if the `depth` that is left of K fills it.
  FP8_DEVICE void load(const Source& source, uint8_t* target, int k, int depth) const {
    const int rows = depth >= kChunks * kChunkValues ? rows_left_ : 0;
    const uint8_t* from = first_ + int64_t{k} * Layout::kElementBytes;
    unroll<Layout::kRows / kRowsAtOnce>([&](int i) {
      copy_chunk_if(i * kRowsAtOnce < rows, target + Layout::move(offset_, i * kRowsAtOnce, 0),
                    from);
      from += kRowsAtOnce * source.pitch;
    });
  }

  // Copies the stage in which K ends, with zeros past that end.
  FP8_DEVICE void load_tail(const Source& source, uint8_t* target, int k, int depth) const {
    const int values = min(max(depth - chunk() * kChunkValues, 0), kChunkValues);
    const uint8_t* from = first_ + int64_t{k} * Layout::kElementBytes;
#pragma unroll 1
    for (int rows = 0; rows < min(rows_left_, Layout::kRows); rows += kRowsAtOnce) {
      copy_part_of_chunk(target + Layout::move(offset_, rows, 0), from + rows * source.pitch,
                         values * Layout::kElementBytes);
    }
  }

 private:
  FP8_DEVICE static int row() { return Team::thread() / kChunks; }
  FP8_DEVICE static int chunk() { return Team::thread() % kChunks; }

  const uint8_t* const first_;
  const int rows_left_, offset_;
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

  FP8_DEVICE void load(const Source&, uint8_t* target, int k, int depth) const {
    const int64_t offset = int64_t{unsigned(k) / sparse::kPanelCols} * sparse::kPanelBytes;
    target += Team::thread() * kChunkBytes;
    unroll<kCopies>([&](int i) {
      copy_chunk_if(depth > 0, target + i * Team::kThreads * kChunkBytes, values_[i] + offset);
    });
    copy_chunk_if(depth > 0 && Team::thread() < Layout::kRows,
                  target + Layout::kRows * Layout::kPitch, metadata_ + offset);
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
        k_(tile.k + k_offset()) {}

  // Where this team's first stage starts, and how far apart its stages are.
  FP8_DEVICE int k_offset() const {
    return (Threads::index() - is_up() * params_.tiling.splits) * Config::kDepth;
  }
  FP8_DEVICE int k_step() const { return params_.tiling.splits * Config::kDepth; }

  // Past the end of K it reads nothing, but still commits, so that a wait can count on that.
  FP8_DEVICE void load(Stage<Config> stage) {
    const int depth = tile_.k_end - k_;
    b_.load(params_.b, stage.b, k_, depth);
    a_.load(params_.a, stage.a(), k_, depth);
    if (depth > 0 && depth < Config::kDepth) {
      // The last panel of a sparse B has its zeros already.
      if constexpr (!Config::kSparse) b_.load_tail(params_.b, stage.b, k_, depth);
      a_.load_tail(params_.a, stage.a(), k_, depth);
    }
    if constexpr (Config::kTakesBlockScales) {
      if (params_.block_scaled && depth > 0) {
        load_scales<B::kRows>(params_.b, b_rows(), stage.b_scales());
        if (!Config::kWeightOnly) load_scales<A::kRows>(params_.a, a_rows(), stage.a_scales());
      }
    }
    commit_copies();
    k_ += min(k_step(), depth);
  }

 private:
  FP8_DEVICE bool is_up() const { return Threads::index() >= params_.tiling.splits; }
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
