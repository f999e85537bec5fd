#include "gemm/launch_cache.h"

#include <cstring>
#include <utility>

namespace fp8::gemm {
namespace {

class KeyWriter {
 public:
  template <class... Fields>
  explicit KeyWriter(const Fields&... fields) {
    (add(fields), ...);
  }

  decltype(LaunchCache::Key::words) words{};

 private:
  void add(const fp8_matrix& m) { add_all(m.data, m.rows, m.cols, m.stride, m.dtype); }
  void add(const fp8_scales& s) { add_all(s.data, s.rows, s.cols, s.block_rows, s.block_cols); }
  void add(const fp8_scale_rule& r) {
    int32_t limits[2];
    std::memcpy(limits, &r, sizeof limits);
    add_all(limits[0], limits[1], r.margin, r.power_of_two);
  }
  void add(const void* pointer) { add(int64_t(pointer)); }
  void add(int64_t number) { words.at(size_++) = number; }

  template <class... Fields>
  void add_all(Fields... fields) {
    (add(fields), ...);
  }

  size_t size_ = 0;
};

}  // namespace

LaunchCache::Key::Key(const Request& request) {
  // These bindings stop compiling when a struct gains a field.
  const auto& [args, batch, packed_bytes, gate] = request;
  const auto& [gate_size, activation, out_scales, out_scales_stride, rule] =
      gate.value_or(fp8_gate{});
  const auto& [size, a, b, a_scales, b_scales, bias, out, multiplier, amax, accumulation, flags,
               sm_limit, plan, workspace, workspace_bytes, given_batch] = args;
  const auto& [batch_size, count, a_stride, b_stride, a_scales_stride, b_scales_stride, bias_stride,
               out_stride, offsets, counts, expected_rows] = batch;
  words = KeyWriter(a, b, a_scales, b_scales, bias, out, multiplier, amax, accumulation, flags,
                    sm_limit, plan, given_batch != nullptr, count, a_stride, b_stride,
                    a_scales_stride, b_scales_stride, bias_stride, out_stride, offsets, counts,
                    expected_rows, packed_bytes.has_value(), packed_bytes.value_or(0),
                    gate.has_value(), activation, out_scales, out_scales_stride, rule)
              .words;

  // Each word is mixed with a constant of its own, so the products do not wait for each other.
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  uint64_t sum = 0, weight = kGoldenRatio;
  for (const int64_t word : words) sum += word * (weight += 2 * kGoldenRatio);
  hash = (sum ^ sum >> 32) * kGoldenRatio;
}

std::shared_ptr<const LaunchCache::Entry> LaunchCache::find(const Key& key) {
  const std::lock_guard lock(mutex_);
  const Slot& slot = slot_of(key);
  const bool found = slot.kept_hash == key.hash && slot.entry && slot.entry->key.words == key.words;
  return found ? slot.entry : nullptr;
}

void LaunchCache::offer(const Key& key, const Call& call, const PreparedLaunch& launch) {
  const std::lock_guard lock(mutex_);
  Slot& slot = slot_of(key);
  if (std::exchange(slot.offered_hash, key.hash) != key.hash) return;
  slot.entry = std::make_shared<const Entry>(Entry{key, call, launch});
  slot.kept_hash = key.hash;
}

}  // namespace fp8::gemm
