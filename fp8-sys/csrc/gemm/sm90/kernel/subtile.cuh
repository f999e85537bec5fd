// A subtile is the unit of the epilogue: one atom by up to 64 columns. It is staged in shared
// memory in the output's own type and orientation, and moves between there and the output.
#pragma once

#include "gemm/sm90/kernel/output_policy.cuh"
#include "gemm/sm90/kernel/tile.cuh"

namespace fp8::gemm::sm90 {

// A staging buffer holds one or two TMA boxes, side by side along N. The rows of a box have at most
// 128 bytes, and are swizzled if they have 32, 64 or 128.
struct Box {
  int start, pitch;  // In bytes.

  // Box `index` of a subtile of `width` columns, whose elements have `bytes` bytes.
  FP8_DEVICE static Box of(int width, bool swap_ab, int bytes, int index) {
    return {index * (swap_ab ? width : kAtomRows) * kLineBytes,
            min((swap_ab ? kAtomRows : width) * bytes - index * kLineBytes, kLineBytes)};
  }

  FP8_DEVICE int offset(int m, int byte) const {
    const int mask = (pitch & (pitch - 1)) == 0 ? (pitch - 1) & ~15 : 0;
    // In this form, the compiler sees that a thread's addresses differ mostly by constants.
    return start + m * pitch + (byte & 15) + ((byte & ~15) ^ ((m & 7) * pitch >> 3 & mask));
  }
};

// The coordinates of a box in the output's maps.
struct OutputCorner {
  int n, row, more_rows, batch;
};

template <class Config, class Policy>
class Subtile {
  static constexpr int kCols = Config::kSubtileCols;

 public:
  int row, col, width;  // Within the tile.

  FP8_DEVICE Subtile(const Params& params, Policy policy, const Tile& tile, int first_atom,
                     uint32_t index)
      : row((first_atom + index / Config::kAtomSubtiles) * kAtomRows),
        col(index % Config::kAtomSubtiles * kCols),
        width(Config::kCols % kCols == 0 ? kCols : min(kCols, Config::kCols - col)),
        params_(params),
        policy_(policy),
        tile_(tile) {}

  // How many of its rows, and of its columns, lie inside the output. Either may be negative.
  FP8_DEVICE int rows_inside() const {
    return (swapped() ? params_.rows.size : tile_.m_end) - tile_.row - row;
  }
  FP8_DEVICE int cols_inside() const {
    return min(width, (swapped() ? tile_.m_end : params_.cols.size) - tile_.col - col);
  }

  FP8_DEVICE int bytes() const { return kAtomRows * width * policy_.bytes; }

  // Calls `visit(map, offset in the buffer, corner)` for each box.
  template <class Visit>
  FP8_DEVICE void for_each_box(Visit visit) const {
    constexpr int kF32Cols = kLineBytes / sizeof(float);
    const int bytes = policy_.bytes;
    const int count = bytes == sizeof(float) && n_extent() > kF32Cols ? 2 : 1;
    const int row = params_.ragged_out ? max(m() + kAtomRows - tile_.m_end, 0) : m();
    const int more_rows = params_.ragged_out ? m() + kAtomRows - row : 0;
#pragma unroll(Policy::kFixed ? 2 : 1)
    for (int i = 0; i < count; ++i) {
      const Box box = Box::of(width, swapped(), bytes, i);
      const bool edge = swapped() ? width < kCols : box.pitch < min(kCols * bytes, kLineBytes);
      visit(edge ? &params_.out_edge_map : &params_.out_map, box.start,
            OutputCorner{n() + i * kF32Cols, row, more_rows, tile_.batch * params_.out_batch_step});
    }
  }

  // The warpgroup's own copies, where TMA cannot serve. Eight threads share each row of a box, and
  // store its aligned part as 16-byte vectors, whatever the row's alignment.
  template <bool ToOutput>
  FP8_DEVICE void copy_by_threads(Warpgroup<Config> warpgroup, uint8_t* buffer) const {
    constexpr int kRowThreads = 8, kRowStep = kWarpgroupThreads / kRowThreads;
    const Output& out = params_.out;
    const int bytes = policy_.bytes, thread = warpgroup.thread() % kRowThreads;
    const int first_row = warpgroup.thread() / kRowThreads;
    const int rows = min(m_extent(), tile_.m_end - m());
    const int row_bytes =
        min(n_extent(), (swapped() ? params_.rows : params_.cols).size - n()) * bytes;
    const int tile_m = swapped() ? tile_.col : tile_.row,
              tile_n = swapped() ? tile_.row : tile_.col;
    uint8_t* const tile_corner =
        static_cast<uint8_t*>(out.data) +
        (tile_.batch * out.batch_stride + (tile_m + first_row) * out.stride + tile_n) * bytes;
    uint8_t* const corner = tile_corner + ((m() - tile_m) * out.stride + (n() - tile_n)) * bytes;
    // Rows that are 16 apart have the same alignment and the same swizzle, in every subtile.
    const int head = -reinterpret_cast<uintptr_t>(tile_corner) % 16;
    const int64_t global_step = kRowStep * out.stride * bytes;
    const auto for_each_row = [&](Box box, uint8_t* global, auto copy) {
#pragma unroll(Policy::kFixed ? 4 : 1)
      for (int i = 0; i < kAtomRows / kRowStep; ++i) {
        if (first_row + i * kRowStep < rows)
          copy(buffer + i * kRowStep * box.pitch, global + i * global_step);
      }
    };

#pragma unroll 1
    for (int index = 0; index < (bytes == 4 ? 2 : 1) && index * kLineBytes < row_bytes; ++index) {
      const Box box = Box::of(width, swapped(), bytes, index);
      uint8_t* const global = corner + index * kLineBytes;
      const int length = min(row_bytes - index * kLineBytes, kLineBytes);
      const int body = ToOutput ? max(length - head, 0) & ~15 : 0;

      if (const int byte = head + 16 * thread; 16 * thread < body) {
        int offsets[5];
#pragma unroll
        for (int i = 0; i < 5; ++i)
          offsets[i] = box.offset(first_row, (byte + min(4 * i, 15)) & ~3);
        for_each_row(box, global + byte, [&](const uint8_t* staged, uint8_t* target) {
          const auto word = [&](int i) {
            const auto load = [&](int j) {
              return *reinterpret_cast<const uint32_t*>(staged + offsets[j]);
            };
            return __funnelshift_r(load(i), load(i + 1), 8 * head);
          };
          *reinterpret_cast<uint4*>(target) = {word(0), word(1), word(2), word(3)};
        });
      }
#pragma unroll 1
      for (int rest = thread * bytes; rest < length - body; rest += kRowThreads * bytes) {
        const int byte = rest < head ? rest : rest + body, offset = box.offset(first_row, byte);
        const auto copy_as = [&](auto element) {
          for_each_row(box, global + byte, [&](uint8_t* staged, uint8_t* target) {
            auto &inner = *reinterpret_cast<decltype(element)*>(staged + offset),
                 &outer = *reinterpret_cast<decltype(element)*>(target);
            ToOutput ? outer = inner : inner = outer;
          });
        };
        bytes == 2                ? copy_as(uint16_t{})
        : bytes == 4 || !ToOutput ? copy_as(uint32_t{})
                                  : copy_as(uint8_t{});
      }
    }
  }

 private:
  FP8_DEVICE bool swapped() const { return policy_.swap_ab; }
  // Its place in the output.
  FP8_DEVICE int m() const { return swapped() ? tile_.col + col : tile_.row + row; }
  FP8_DEVICE int n() const { return swapped() ? tile_.row + row : tile_.col + col; }
  FP8_DEVICE int m_extent() const { return swapped() ? width : kAtomRows; }
  FP8_DEVICE int n_extent() const { return swapped() ? kAtomRows : width; }

  const Params& params_;
  const Policy policy_;
  const Tile tile_;
};

}  // namespace fp8::gemm::sm90
