#include "common/counters.h"

#include <map>
#include <mutex>

#include "common/context.h"
#include "common/driver.h"

namespace fp8 {
namespace {

std::mutex mutex;
uint32_t last_assigned = kNoCounter;
// By the id of a stream, which unlike its handle is never used again. It is leaked, so that a
// thread can still launch while the process exits.
auto& stream_counters = *new std::map<unsigned long long, uint32_t>;

}  // namespace

uint32_t assign_counter(cudaStream_t stream) {
  const bool captured = is_capturing(stream);
  unsigned long long id = 0;
  if (!captured) check_driver(driver().stream_id(stream, &id), "identify the stream");

  const std::lock_guard lock(mutex);
  if (const auto known = stream_counters.find(id); !captured && known != stream_counters.end())
    return known->second;
  if (last_assigned + 1 == kCounters) return kNoCounter;
  ++last_assigned;
  if (!captured) stream_counters[id] = last_assigned;
  return last_assigned;
}

}  // namespace fp8
