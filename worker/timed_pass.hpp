#pragma once

#include <chrono>
#include <functional>

#include "common/pass.hpp"
#include "worker/device.hpp"
#include "worker/shard.hpp"

namespace shardprof {

using Clock = std::function<std::chrono::steady_clock::time_point()>;

struct PassResult {
  c10::IValue output;  // on the CPU
  PassTime time;
  std::uint64_t bytes_before = 0;  // that the device's allocator had given out, with the inputs
  AllocatorBytes memory;           // with the peak of this pass
  bool leaves_on_host = false;  // an output other than a scalar was on the CPU before the copy out
};

/// A shard that is ready for passes.
std::unique_ptr<Shard> load_onto(Device& device, const std::vector<msg::LayerFile>& files);

/// One forward pass without autograd, from the input on the CPU to the output on the CPU. Each step
/// is timed from an idle device to an idle device.
PassResult timed_pass(Shard& shard, Device& device, const c10::IValue& input,
                      const Clock& now = std::chrono::steady_clock::now);

/// The pass as it goes within a stage: queued behind a pass of `before`, which may be null.
/// `compute_s` is what `timed_pass` found. Empty if the shard waits for the device.
std::optional<QueuedTime> queued_pass(Shard& shard, Shard* before, Device& device,
                                      const std::function<c10::IValue()>& input, double compute_s);

}  // namespace shardprof
