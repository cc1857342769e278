// This process's memory: what its tensors take, and what the kernel counts.
#pragma once

#include <cstdint>
#include <functional>

#include "common/measurements.hpp"

namespace shardprof {

// The allocator of tensors on the CPU.

/// Replaces LibTorch's allocator with one that counts. Call it before the first tensor is made.
void install_host_allocator();

std::uint64_t host_allocated_bytes();
std::uint64_t host_peak_bytes();
void reset_host_peak();

/// From now on freed memory stays with this process. By default glibc gives some of it back, and a
/// pass then spends time on page faults that depend on what else the process has allocated, and so
/// differ between a layer alone and the same layer in a range.
void keep_freed_memory();

// This process's memory, as the kernel counts it.

/// Resident memory, once the allocator has returned what it holds free.
std::uint64_t settled_resident_bytes();

/// The kernel's peak starts again from that, where the kernel allows it.
void forget_resident_peak();

/// Resident memory that no file backs, as it is, and once the allocator has returned what it can.
std::uint64_t anonymous_bytes();
std::uint64_t settled_anonymous_bytes();

/// How often this process has touched a page for the first time.
std::uint64_t page_faults();

/// What the C library has handed out and not got back.
std::uint64_t heap_bytes_in_use();

/// The resident memory that `construct` adds and no file backs. Library code that is paged in stays
/// out of it, since all the layers of a stage share that. Its readings go into `phases`.
std::uint64_t memory_added_by(const std::function<void()>& construct, MemoryPhases& phases);

class ResidentMemory {
 public:
  /// The most that this process has held.
  struct Peak {
    std::uint64_t bytes = 0;
    std::uint64_t own_bytes = 0;  // without what it shares with others
  };
  Peak read_peak();
  /// The first reading does this, unless it has been done at a better time, since it is slow.
  void calibrate();

 private:
  bool calibrated_ = false;
  std::uint64_t inherited_bytes_ = 0;  // still shared with the process that forked this one
};

/// Runs `construct` while the heap's free memory is taken. What it makes then leaves that memory to
/// the passes, which would otherwise take their page faults a second time.
void beside_freed_memory(const std::function<void()>& construct);

}  // namespace shardprof
