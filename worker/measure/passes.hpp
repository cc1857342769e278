// The passes that a worker runs, and how each is timed.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>

#include "common/measurements.hpp"
#include "common/messages.hpp"
#include "worker/device/device.hpp"
#include "worker/measure/pass_inputs.hpp"
#include "worker/runtimes/runtime.hpp"

namespace shardprof {

using Clock = std::function<std::chrono::steady_clock::time_point()>;

struct PassResult {
  c10::IValue output;  // on the CPU
  PassTime time;
  std::uint64_t bytes_before = 0;  // that the device's allocator had given out, with the inputs
  AllocatorBytes memory;           // with the peak of this pass
  bool leaves_on_host = false;  // an output other than a scalar was on the CPU before the copy out
  bool is_repeat = false;       // of `steady_pass`
};

/// A shard that is ready for passes.
std::unique_ptr<Shard> load_onto(Device& device, const Runtime& runtime,
                                 const std::vector<msg::LayerFile>& files);

/// One forward pass without autograd, from the input on the CPU to the output on the CPU. Each step
/// is timed from an idle device to an idle device.
PassResult timed_pass(Shard& shard, Device& device, const c10::IValue& input,
                      const Clock& now = std::chrono::steady_clock::now);

/// A `timed_pass` of a shard that is warm. Its passes of other workloads may since have left small
/// objects in the memory that this one used, so that the heap grows again. A stage pays for those
/// page faults only once, and so the pass is repeated if they can show in its time. If the repeat
/// has over half as many, they are the shard's own, and the first time counts.
PassResult steady_pass(Shard& shard, Device& device, const std::function<c10::IValue()>& input,
                       const Clock& now = std::chrono::steady_clock::now);

/// The pass as it goes within a stage: queued behind a pass of `before`, which may be null.
/// `compute_s` is what `timed_pass` found. Empty if the shard waits for the device.
std::optional<QueuedTime> queued_pass(Shard& shard, Shard* before, Device& device,
                                      const std::function<c10::IValue()>& input, double compute_s);

/// Returns the mean time of a product of two matrices on the CPU, with all the worker's threads.
/// They are too small to show in its memory. Results files record the time, so they must not
/// change.
double time_reference();

/// Stands for the layers that a sweep leaves out, whose weights would pass through the caches.
class Evictor {
 public:
  explicit Evictor(const msg::Evict& request);
  void run();

 private:
  std::unique_ptr<Device> device_;
  at::Tensor weights_;
};

// Untimed work just before a timed pass, in place of the layer that would precede it in a stage.
//
// A worker is woken for each pass, with its threads asleep and its code out of the caches. A stage
// pays for that once, and a sum of layers would pay once per layer. So the threads are woken first,
// and a short shard is run first. Running the shard itself would leave its weights in the cache,
// where the whole model does not, so one layer of a model has a twin with weights of its own.

class LeadIn {
 public:
  LeadIn(const Runtime& runtime, msg::Load request, Shard& shard, Device& device,
         PassInputs& inputs);

  /// Only the threads and the device.
  void wake();
  /// Given the workload's shortest pass so far. Returns how often it ran the shard or its twin.
  int run(const Workload& workload, double shortest_pass_s);

  /// What `run` runs, ready for an input of that workload; null if nothing.
  Shard* runner_for(const Workload& workload);
  bool has_twin() const { return twin_ != nullptr; }
  /// On the device.
  std::uint64_t twin_bytes() const { return twin_bytes_; }

 private:
  Shard* choose_runner();

  const Runtime& runtime_;
  msg::Load request_;
  Shard& shard_;
  Device& device_;
  PassInputs& inputs_;
  std::unique_ptr<Shard> twin_;
  std::uint64_t twin_bytes_ = 0;
  std::optional<Shard*> runner_;  // null if nothing may be run
};

}  // namespace shardprof
