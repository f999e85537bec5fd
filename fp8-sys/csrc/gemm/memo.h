// A context's recent launches. An engine makes the same calls on the same buffers at every step,
// and a call that is found here skips its checks, its planning and its tensor maps.
#pragma once

#include <array>
#include <memory>
#include <mutex>

#include "gemm/launcher.h"

namespace fp8::gemm {

class Memo {
 public:
  // Every argument of a call, without the padding of their structs.
  using Key = std::array<int64_t, 49>;
  static Key key_of(const Request& request);

  struct Entry {
    Key key;
    Call call;
    PreparedLaunch launch;
  };

  // Null if there is none.
  std::shared_ptr<const Entry> find(const Key& key);
  void keep(std::shared_ptr<const Entry> entry);

 private:
  // A key has one slot, and takes it from whichever had it. When full they hold about 9 MB.
  static constexpr int kSlotBits = 12;
  static size_t slot_of(const Key& key);

  std::mutex mutex_;
  std::array<std::shared_ptr<const Entry>, 1 << kSlotBits> slots_;
};

}  // namespace fp8::gemm
