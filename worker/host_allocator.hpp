// The allocator of tensors on the CPU.
#pragma once

#include <cstdint>

namespace shardprof {

/// Replaces LibTorch's allocator with one that counts. Call it before the first tensor is made.
void install_host_allocator();

std::uint64_t host_allocated_bytes();
std::uint64_t host_peak_bytes();
void reset_host_peak();

/// From now on freed memory stays with this process. By default glibc gives some of it back, and a
/// pass then spends time on page faults that depend on what else the process has allocated, and so
/// differ between a layer alone and the same layer in a range.
void keep_freed_memory();

}  // namespace shardprof
