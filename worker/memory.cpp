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

std::uint64_t settled_bytes(const char* key) {
  ::malloc_trim(0);
  return ProcFile(rollup_path).bytes(key);
}

std::uint64_t in_use(const struct mallinfo2& heap) { return heap.uordblks + heap.hblkhd; }

}  // namespace

std::uint64_t settled_resident_bytes() { return settled_bytes("Rss"); }

std::uint64_t anonymous_bytes() { return ProcFile(rollup_path).bytes("Anonymous"); }

std::uint64_t settled_anonymous_bytes() { return settled_bytes("Anonymous"); }

std::uint64_t heap_bytes_in_use() { return in_use(::mallinfo2()); }

std::uint64_t memory_added_by(const std::function<void()>& construct, MemoryPhases& phases) {
  phases.before_load = settled_anonymous_bytes();
  const struct mallinfo2 heap = ::mallinfo2();
  construct();
  phases.after_load = settled_anonymous_bytes();
  const std::uint64_t added = minus(phases.after_load, phases.before_load);
  // Small objects first fill gaps in pages that are resident already. Every worker would find the
  // same gaps, but a stage has them only once.
  return std::clamp(minus(heap_bytes_in_use(), in_use(heap)), added, added + heap.fordblks);
}

void volunteer_for_oom_kill() { std::ofstream("/proc/self/oom_score_adj") << 1000; }

ResidentMemory::Peak ResidentMemory::read_peak() {
  if (!calibrated_) {
    const ProcFile rollup(rollup_path);
    inherited_bytes_ = minus(rollup.bytes("Anonymous"), rollup.bytes("Private_Dirty"));
    calibrated_ = true;
  }
  const ProcFile status("/proc/self/status");
  const std::uint64_t peak = status.bytes("VmHWM");
  return {peak, minus(peak, status.bytes("RssFile") + status.bytes("RssShmem") + inherited_bytes_)};
}

}  // namespace shardprof
