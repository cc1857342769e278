#include "worker/memory.hpp"

#include <malloc.h>

#include <algorithm>
#include <fstream>

#include "common/proc_file.hpp"

namespace shardprof {
namespace {

// Exact, unlike /proc/self/status, but it walks the page tables.
constexpr const char* rollup_path = "/proc/self/smaps_rollup";

std::uint64_t minus(std::uint64_t a, std::uint64_t b) { return a - std::min(a, b); }

}  // namespace

std::uint64_t settled_anonymous_bytes() {
  ::malloc_trim(0);
  return ProcFile(rollup_path).bytes("Anonymous");
}

void volunteer_for_oom_kill() { std::ofstream("/proc/self/oom_score_adj") << 1000; }

std::uint64_t Footprint::read_bytes() {
  if (!calibrated_) {
    const ProcFile rollup(rollup_path);
    inherited_bytes_ = minus(rollup.bytes("Anonymous"), rollup.bytes("Private_Dirty"));
    calibrated_ = true;
  }
  const ProcFile status("/proc/self/status");
  return minus(status.bytes("VmHWM"),
               status.bytes("RssFile") + status.bytes("RssShmem") + inherited_bytes_);
}

}  // namespace shardprof
