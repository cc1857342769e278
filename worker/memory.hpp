// This process's memory, as the kernel counts it.
#pragma once

#include <cstdint>

namespace shardprof {

/// Resident memory that no file backs, once the allocator has returned what it holds free. Library
/// code that is paged in stays out of it, since all the layers of a stage share that.
std::uint64_t settled_anonymous_bytes();

/// If memory runs out, the kernel should kill this process and not the one that holds the results.
void volunteer_for_oom_kill();

/// The most memory that this process has held and does not share with others.
class Footprint {
 public:
  std::uint64_t read_bytes();

 private:
  bool calibrated_ = false;
  std::uint64_t inherited_bytes_ = 0;  // still shared with the process that forked this one
};

}  // namespace shardprof
