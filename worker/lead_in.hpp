// Untimed work just before a timed pass, in place of the layer that would precede it in a stage.
//
// A worker is woken for each pass, with its threads asleep and its code out of the caches. A stage
// pays for that once, and a sum of layers would pay once per layer. So the threads are woken first,
// and a short shard is run first. Running the shard itself would leave its weights in the cache,
// where the whole model does not, so a part of a model has a twin with weights of its own.
#pragma once

#include <memory>
#include <optional>

#include "common/messages.hpp"
#include "worker/bundle_io.hpp"
#include "worker/device.hpp"
#include "worker/shard.hpp"

namespace shardprof {

class LeadIn {
 public:
  LeadIn(msg::Load request, Shard& shard, Device& device, BundleReader& inputs);

  /// Given the shortest pass so far. Returns how often it ran the shard or its twin.
  int run(double shortest_pass_s);

  /// What `run` runs; null if nothing.
  Shard* runner() const { return runner_.value_or(nullptr); }
  bool has_twin() const { return twin_ != nullptr; }
  /// On the device.
  std::uint64_t twin_bytes() const { return twin_bytes_; }

 private:
  Shard* choose_runner();

  msg::Load request_;
  Shard& shard_;
  Device& device_;
  BundleReader& inputs_;
  at::Tensor work_for_threads_;
  std::unique_ptr<Shard> twin_;
  std::uint64_t twin_bytes_ = 0;
  std::optional<Shard*> runner_;  // null if nothing may be run
};

}  // namespace shardprof
