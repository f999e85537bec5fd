// A context's recent launches. An engine makes the same calls on the same buffers at every step,
// and a call that is found here skips its checks, its planning and its tensor maps.
#pragma once

#include <array>
#include <memory>
#include <mutex>

#include "common/launch.h"
#include "gemm/arguments.h"

namespace fp8::gemm {

class LaunchCache {
 public:
  struct Key {
    // Every argument of a call, without the padding of their structs.
    std::array<int64_t, 61> words;
    uint64_t hash;

    explicit Key(const Request& request);
  };

  struct Entry {
    Key key;
    Call call;
    PreparedLaunch launch;
  };

  // Null if there is none.
  std::shared_ptr<const Entry> find(const Key& key);
  // Keeps a launch the second time that it is offered, so that calls which never recur cost little.
  void offer(const Key& key, const Call& call, const PreparedLaunch& launch);

 private:
  // The cache is direct-mapped: a key evicts the one in its slot. When full it holds about 10 MB.
  static constexpr int kSlotBits = 12;
  struct Slot {
    uint64_t offered_hash = 0, kept_hash = 0;
    std::shared_ptr<const Entry> entry;
  };

  Slot& slot_of(const Key& key) { return slots_[key.hash >> (64 - kSlotBits)]; }

  std::mutex mutex_;
  std::array<Slot, 1 << kSlotBits> slots_;
};

}  // namespace fp8::gemm
