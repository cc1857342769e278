#include "worker/host_allocator.hpp"

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <malloc.h>

#include <atomic>
#include <cstdlib>
#include <memory>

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

}  // namespace shardprof
