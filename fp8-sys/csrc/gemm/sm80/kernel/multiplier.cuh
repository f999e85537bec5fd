// The mainloop's policies. Each reads one step of K from a stage into registers, and multiplies it.
//
// A sum does not care about the order of K. So where codes are decoded, each lane keeps the four
// that ldmatrix gave it, and the other operand is read in the same order.
#pragma once

#include "gemm/sm80/kernel/decoder.cuh"
#include "gemm/sm80/kernel/loader.cuh"

namespace fp8::gemm::sm80 {

// For two operands of FP8. Unless the tensor cores can take them as they are, both become f16.
template <class Config>
class CodeMultiplier {
 public:
  static constexpr bool kDecodes = !kHasFp8Mma || Config::kAFormat == kEitherFormat;

  FP8_DEVICE explicit CodeMultiplier(const Params& params)
      : decode_a(Config::kAFormat == kEitherFormat ? params.a.format : Config::kAFormat),
        decode_b(Config::kBFormat == kEitherFormat ? params.b.format : Config::kBFormat) {}

  // What the accumulators must be multiplied by.
  FP8_DEVICE float factor() const { return kDecodes ? decode_a.factor() * decode_b.factor() : 1; }

 protected:
  using B = typename Stage<Config>::B;

  // Reads 32 bytes from each row of a warp's atoms of B.
  FP8_DEVICE void read_b(Stage<Config> stage, int step,
                         uint32_t (&words)[Config::kAtomsN][4]) const {
    unroll<Config::kAtomsN>([&](int i) {
      load_matrices<4>(stage.b + B::move(b_offset_, i * kAtomN, 2 * step), words[i]);
    });
  }

  const ShiftingDecoder decode_a, decode_b;

 private:
  const int b_offset_ = keep(B::offset(Team<Config>::warp_n() + lane() % 16, lane() / 16));
};

template <class Config>
struct DenseMultiplier : CodeMultiplier<Config> {
  using CodeMultiplier<Config>::CodeMultiplier;
  static constexpr int kStepK = 32;

  struct Fragments {
    uint32_t b[Config::kAtomsN][4], a[Config::kAtomsM][2];
  };

  FP8_DEVICE Fragments read(Stage<Config> stage, int step) const {
    Fragments fragments;
    this->read_b(stage, step, fragments.b);
    unroll<Config::kAtomsM / kAtOnce>([&](int j) {
      load_matrices<2 * kAtOnce>(stage.a() + A::move(a_offset_, j * kAtOnce * kAtomM, 2 * step),
                                 fragments.a[j * kAtOnce]);
    });
    return fragments;
  }

  FP8_DEVICE void multiply(const Fragments& fragments, Accumulators<Config>& sums) const {
    if constexpr (CodeMultiplier<Config>::kDecodes) {
      unroll<2>([&](int chunk) {
        uint2 a[Config::kAtomsM];
        unroll<Config::kAtomsM>([&](int j) { a[j] = this->decode_a(fragments.a[j][chunk]); });
        unroll<Config::kAtomsN>([&](int i) {
          const uint2 upper = this->decode_b(fragments.b[i][2 * chunk]);
          const uint2 lower = this->decode_b(fragments.b[i][2 * chunk + 1]);
          unroll<Config::kAtomsM>([&](int j) {
            mma<FP8_DTYPE_F16>(sums.atoms[i][j], {upper.x, lower.x, upper.y, lower.y},
                               {a[j].x, a[j].y});
          });
        });
      });
    } else {
      unroll<Config::kAtomsN>([&](int i) {
        unroll<Config::kAtomsM>(
            [&](int j) { mma<FP8_DTYPE_E4M3>(sums.atoms[i][j], fragments.b[i], fragments.a[j]); });
      });
    }
  }

 private:
  using A = typename Stage<Config>::A;
  // The atoms of A that one ldmatrix reads.
  static constexpr int kAtOnce = Config::kAtomsM == 1 ? 1 : 2;

  const int a_offset_ = keep(A::offset(
      Team<Config>::warp_m() + lane() % 8 + lane() / 16 % kAtOnce * kAtomM, lane() / 8 % 2));
};

template <class Config>
struct WeightOnlyMultiplier {
  using Decoder = WeightDecoder<Config::kBFormat, Config::kAFormat>;
  static constexpr int kStepK = 16;

  struct Fragments {
    uint32_t b[Config::kAtomsN][2];
    uint2 a[Config::kAtomsM];
  };

  FP8_DEVICE explicit WeightOnlyMultiplier(const Params&) {}
  FP8_DEVICE float factor() const { return Decoder::factor(); }

  FP8_DEVICE Fragments read(Stage<Config> stage, int step) const {
    Fragments fragments;
    unroll<Config::kAtomsN / 2>([&](int i) {
      load_matrices<4>(stage.b + B::move(b_offset_, 2 * i * kAtomN, step), fragments.b[2 * i]);
    });
    unroll<Config::kAtomsM>([&](int j) {
      fragments.a[j] =
          *reinterpret_cast<const uint2*>(stage.a() + A::move(a_offset_, j * kAtomM, 2 * step));
    });
    return fragments;
  }

  FP8_DEVICE void multiply(const Fragments& fragments, Accumulators<Config>& sums) const {
    unroll<Config::kAtomsN>([&](int i) {
      const uint2 upper = Decoder::decode(fragments.b[i][0]);
      const uint2 lower = Decoder::decode(fragments.b[i][1]);
      unroll<Config::kAtomsM>([&](int j) {
        mma<Config::kAFormat>(sums.atoms[i][j], {upper.x, lower.x, upper.y, lower.y},
                              {fragments.a[j].x, fragments.a[j].y});
      });
    });
  }

 private:
  using A = typename Stage<Config>::A;
  using B = typename Stage<Config>::B;

  const int b_offset_ = keep(B::offset(Team<Config>::warp_n() + lane(), 0));
  const int a_offset_ = keep(A::offset(Team<Config>::warp_m() + lane() / 4, lane() / 2 % 2) +
                             lane() % 2 * sizeof(uint2));
};

// A step is two spans of 32 columns, and the packed layout is what the FP8 instruction takes.
//
// The f16 instruction takes one span, in which lane t of each four has groups t and 4 + t of B. But
// ldmatrix gave it groups 2t and 2t + 1. So the instruction sees the even groups of a span and then
// the odd ones, and the metadata and A are put in that order.
template <class Config>
struct SparseMultiplier : CodeMultiplier<Config> {
  using CodeMultiplier<Config>::CodeMultiplier;
  static constexpr bool kDecodes = CodeMultiplier<Config>::kDecodes;
  static constexpr int kStepK = 2 * sparse::kSpanCols;

  struct Fragments {
    uint32_t b[Config::kAtomsN][4], metadata[Config::kAtomsN], a[Config::kAtomsM][4];
  };

  FP8_DEVICE Fragments read(Stage<Config> stage, int step) const {
    using A = typename Stage<Config>::A;
    Fragments fragments;
    this->read_b(stage, step, fragments.b);
    unroll<Config::kAtomsN>([&](int i) {
      const int row = Team<Config>::warp_n() + i * kAtomN;
      const auto* words =
          reinterpret_cast<const uint32_t*>(stage.metadata() + row * stage.kMetadataPitch) + step;
      fragments.metadata[i] =
          kDecodes ? reorder(words[2 * (lane() & ~1)], words[2 * (lane() | 1)]) : words[2 * lane()];
    });
    unroll<Config::kAtomsM>([&](int j) {
      const uint8_t* atom = stage.a() + (Team<Config>::warp_m() + j * kAtomM) * A::kPitch;
      if constexpr (kDecodes) {
        // Two lanes share an even and an odd group of each chunk, and take half of each.
        unroll<4>([&](int chunk) {
          const uint2 groups = reinterpret_cast<const uint2*>(
              atom + A::offset(lane() / 4, 4 * step + chunk))[lane() / 2 % 2];
          fragments.a[j][chunk] = __byte_perm(groups.x, groups.y, lane() % 2 ? 0x7632 : 0x5410);
        });
      } else {
        load_matrices<4>(atom + A::offset(lane() % 8, 4 * step + lane() / 8), fragments.a[j]);
      }
    });
    return fragments;
  }

  FP8_DEVICE void multiply(const Fragments& fragments, Accumulators<Config>& sums) const {
    if constexpr (kDecodes) {
      multiply_span<0>(fragments, sums);
      multiply_span<1>(fragments, sums);
    } else {
      unroll<Config::kAtomsN>([&](int i) {
        unroll<Config::kAtomsM>([&](int j) {
          sparse_mma<FP8_DTYPE_E4M3>(sums.atoms[i][j], fragments.b[i], fragments.a[j],
                                     fragments.metadata[i]);
        });
      });
    }
  }

 private:
  // An even lane takes the even nibbles of its two rows, and an odd lane the odd ones.
  FP8_DEVICE static uint32_t reorder(uint32_t upper, uint32_t lower) {
    const auto gather = [](uint32_t word) {
      const uint32_t nibbles = word >> lane() % 2 * 4 & 0x0F0F0F0F;
      return nibbles | nibbles >> 4;
    };
    return __byte_perm(gather(upper), gather(lower), 0x6420);
  }

  template <int Span>
  FP8_DEVICE void multiply_span(const Fragments& fragments, Accumulators<Config>& sums) const {
    uint2 a[Config::kAtomsM][2];
    unroll<2 * Config::kAtomsM>(
        [&](int j) { a[j / 2][j % 2] = this->decode_a(fragments.a[j / 2][2 * Span + j % 2]); });
    unroll<Config::kAtomsN>([&](int i) {
      const uint2 upper = this->decode_b(fragments.b[i][2 * Span]);
      const uint2 lower = this->decode_b(fragments.b[i][2 * Span + 1]);
      unroll<Config::kAtomsM>([&](int j) {
        sparse_mma<FP8_DTYPE_F16, Span>(sums.atoms[i][j], {upper.x, lower.x, upper.y, lower.y},
                                        {a[j][0].x, a[j][1].x, a[j][0].y, a[j][1].y},
                                        fragments.metadata[i]);
      });
    });
  }
};

template <class Config>
using Multiplier = std::conditional_t<
    Config::kSparse, SparseMultiplier<Config>,
    std::conditional_t<Config::kWeightOnly, WeightOnlyMultiplier<Config>, DenseMultiplier<Config>>>;

}  // namespace fp8::gemm::sm80
