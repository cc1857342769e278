// How far each stage of a running pipeline has got. It lies in shared memory, so that the
// orchestrator can follow it without sending or waking anything.
#pragma once

#include <atomic>
#include <cstdint>

#include "common/error.hpp"
#include "common/segment.hpp"

namespace shardprof {

/// A stage ticks as it starts a pass and as it ends it, so its count is odd while it computes.
class StageClocks {
 public:
  explicit StageClocks(std::size_t stages)
      : memory_(SharedBuffer::create(stages * sizeof(std::uint64_t))) {}
  explicit StageClocks(UniqueFd fd) : memory_(SharedBuffer::adopt(std::move(fd))) {}

  void tick(std::size_t stage) { ++count(stage); }
  std::uint64_t ticks(std::size_t stage) const { return count(stage); }
  int fd() const { return memory_.fd(); }

 private:
  std::atomic_ref<std::uint64_t> count(std::size_t stage) const {
    if (stage >= memory_.bytes().size() / sizeof(std::uint64_t)) throw Error("no such stage");
    return std::atomic_ref(reinterpret_cast<std::uint64_t*>(memory_.bytes().data())[stage]);
  }

  SharedBuffer memory_;
};

}  // namespace shardprof
