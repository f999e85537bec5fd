#include "gemm/memo.h"

namespace fp8::gemm {
namespace {

class KeyWriter {
 public:
  template <class... Fields>
  explicit KeyWriter(const Fields&... fields) {
    (add(fields), ...);
  }

  Memo::Key key{};

 private:
  void add(const fp8_matrix& m) { add_all(m.data, m.rows, m.cols, m.stride, m.dtype); }
  void add(const fp8_scales& s) { add_all(s.data, s.rows, s.cols, s.block_rows, s.block_cols); }
  void add(const void* pointer) { add(int64_t(pointer)); }
  void add(int64_t number) { key.at(size_++) = number; }

  template <class... Fields>
  void add_all(Fields... fields) {
    (add(fields), ...);
  }

  size_t size_ = 0;
};

}  // namespace

Memo::Key Memo::key_of(const Request& request) {
  // These bindings stop compiling when a struct gains a field.
  const auto& [args, batch, packed_bytes] = request;
  const auto& [size, a, b, a_scales, b_scales, bias, out, multiplier, amax, accumulation, flags,
               sm_limit, plan, workspace, workspace_bytes, given_batch] = args;
  const auto& [batch_size, count, a_stride, b_stride, a_scales_stride, b_scales_stride, bias_stride,
               out_stride, offsets, counts, expected_rows] = batch;
  return KeyWriter(a, b, a_scales, b_scales, bias, out, multiplier, amax, accumulation, flags,
                   sm_limit, plan, given_batch != nullptr, count, a_stride, b_stride,
                   a_scales_stride, b_scales_stride, bias_stride, out_stride, offsets, counts,
                   expected_rows, packed_bytes.has_value(), packed_bytes.value_or(0))
      .key;
}

size_t Memo::slot_of(const Key& key) {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  // The products do not wait for each other.
  uint64_t hash = 0, weight = kGoldenRatio;
  for (const int64_t word : key) hash += word * (weight += 2 * kGoldenRatio);
  return (hash ^ hash >> 32) * kGoldenRatio >> (64 - kSlotBits);
}

std::shared_ptr<const Memo::Entry> Memo::find(const Key& key) {
  const size_t slot = slot_of(key);
  const std::lock_guard lock(mutex_);
  return slots_[slot] && slots_[slot]->key == key ? slots_[slot] : nullptr;
}

void Memo::keep(std::shared_ptr<const Entry> entry) {
  const size_t slot = slot_of(entry->key);
  const std::lock_guard lock(mutex_);
  slots_[slot].swap(entry);
}

}  // namespace fp8::gemm
