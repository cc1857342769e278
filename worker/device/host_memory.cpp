#include "worker/device/host_memory.hpp"

#include <algorithm>
#include <atomic>
#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <malloc.h>
#include <memory>
#include <sys/resource.h>
#include <vector>

#include "common/os.hpp"

namespace shardprof {
namespace {

std::atomic<std::uint64_t> allocated_bytes = 0;
std::atomic<std::uint64_t> peak_bytes = 0;

/// Lies just before the data, as oneDNN frees a block by its data's address alone.
struct Header {
  void* block;
  std::size_t bytes;
};

void release(void* data) {
  if (data == nullptr) return;
  const Header header = static_cast<Header*>(data)[-1];
  allocated_bytes -= header.bytes;
  std::free(header.block);
}

class CountingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0) return {nullptr, nullptr, release, c10::kCPU};
    // Aligned by hand: posix_memalign cannot reuse a freed block of the same size, so the heap
    // would grow from pass to pass.
    std::size_t room = bytes + c10::gAlignment;
    void* block = std::malloc(sizeof(Header) + room);
    TORCH_CHECK_WITH(OutOfMemoryError, block != nullptr, "out of memory for a tensor of ", bytes,
                     " bytes; lower -b");
    void* data = static_cast<Header*>(block) + 1;
    std::align(c10::gAlignment, bytes, data, room);
    static_cast<Header*>(data)[-1] = {block, bytes};

    const std::uint64_t now = allocated_bytes += bytes;
    std::uint64_t peak = peak_bytes;
    while (peak < now && !peak_bytes.compare_exchange_weak(peak, now)) {
    }
    return {data, data, release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

void install_host_allocator() {
  static CountingAllocator allocator;
  c10::SetCPUAllocator(&allocator, /*priority=*/1);
}

std::uint64_t host_allocated_bytes() { return allocated_bytes; }

std::uint64_t host_peak_bytes() { return peak_bytes; }

void reset_host_peak() { peak_bytes = allocated_bytes.load(); }

void keep_freed_memory() {
  ::mallopt(M_MMAP_MAX, 0);
  ::mallopt(M_TRIM_THRESHOLD, -1);
}

namespace {

std::uint64_t minus(std::uint64_t a, std::uint64_t b) { return a - std::min(a, b); }

/// Over all mappings. Exact, unlike /proc/self/status, but it walks the page tables.
std::uint64_t mapped_bytes(const std::string& key) {
  // gVisor, which many rented machines run programs in, has only the list that this one sums.
  static const bool has_rollup = std::filesystem::exists("/proc/self/smaps_rollup");
  return ProcFile::total_bytes(has_rollup ? "/proc/self/smaps_rollup" : "/proc/self/smaps", key);
}

std::uint64_t settled_bytes(const char* key) {
  ::malloc_trim(0);
  return mapped_bytes(key);
}

struct Heap {
  std::uint64_t used_bytes = 0;
  std::uint64_t free_bytes = 0;
};

/// `mallinfo2` would need glibc 2.33. The older function's counts wrap around at 4 GiB, but only
/// tensors take so much, and those are counted apart.
Heap read_heap() {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  const struct mallinfo heap = ::mallinfo();
#pragma GCC diagnostic pop
  const std::uint64_t tensors = host_allocated_bytes();
  const std::uint32_t others = static_cast<std::uint32_t>(heap.uordblks) +
                               static_cast<std::uint32_t>(heap.hblkhd) -
                               static_cast<std::uint32_t>(tensors);
  // Another malloc, such as a preloaded one, leaves the counts below the tensors'.
  const bool counts_tensors = static_cast<std::int32_t>(others) >= 0;
  return {tensors + (counts_tensors ? others : 0), static_cast<std::uint32_t>(heap.fordblks)};
}

}  // namespace

std::uint64_t settled_resident_bytes() { return settled_bytes("Rss"); }

std::uint64_t anonymous_bytes() { return mapped_bytes("Anonymous"); }

std::uint64_t settled_anonymous_bytes() { return settled_bytes("Anonymous"); }

std::uint64_t page_faults() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return static_cast<std::uint64_t>(usage.ru_minflt);
}

std::uint64_t heap_bytes_in_use() { return read_heap().used_bytes; }

std::uint64_t memory_added_by(const std::function<void()>& construct, MemoryPhases& phases) {
  phases.before_load = settled_anonymous_bytes();
  const Heap heap = read_heap();
  construct();
  phases.after_load = settled_anonymous_bytes();
  const std::uint64_t added = minus(phases.after_load, phases.before_load);
  // Small objects first fill gaps in pages that are resident already. Every worker would find the
  // same gaps, but a stage has them only once.
  return std::clamp(minus(heap_bytes_in_use(), heap.used_bytes), added, added + heap.free_bytes);
}

void beside_freed_memory(const std::function<void()>& construct) {
  // They are small enough to fill the gaps too.
  constexpr std::size_t block_bytes = 1 << 16;
  std::vector<std::unique_ptr<void, decltype(&std::free)>> blocks;
  const std::size_t count = read_heap().free_bytes / block_bytes;
  blocks.reserve(count);
  while (blocks.size() < count) blocks.emplace_back(std::malloc(block_bytes), &std::free);
  construct();
}

void forget_resident_peak() {
  settled_resident_bytes();
  std::ofstream("/proc/self/clear_refs") << 5;
}

void ResidentMemory::calibrate() {
  inherited_bytes_ = minus(anonymous_bytes(), mapped_bytes("Private_Dirty"));
  calibrated_ = true;
}

ResidentMemory::Peak ResidentMemory::read_peak() {
  if (!calibrated_) calibrate();
  const ProcFile status("/proc/self/status");
  if (status.text("VmHWM") && status.text("RssFile")) {
    const std::uint64_t peak = status.bytes("VmHWM");
    const std::uint64_t shared = status.bytes("RssFile") + status.bytes("RssShmem");
    return {peak, minus(peak, shared + inherited_bytes_)};
  }
  // gVisor has neither.
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  const std::uint64_t resident = mapped_bytes("Rss");
  const std::uint64_t peak = std::max(resident, static_cast<std::uint64_t>(usage.ru_maxrss) * 1024);
  return {peak, minus(peak, minus(resident, anonymous_bytes()) + inherited_bytes_)};
}

}  // namespace shardprof
