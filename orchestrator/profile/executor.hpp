// What the sweep needs from the outside world. Tests script it, with no process and no clock.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <vector>

#include "common/measurements.hpp"
#include "common/messages.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {

constexpr std::uint64_t no_limit = std::numeric_limits<std::uint64_t>::max();

/// What the live workers may take together.
struct Budget {
  Footprint memory{no_limit, no_limit};
  /// Several layers whose weights exceed either are not tried together.
  Footprint largest_range{no_limit, no_limit};
  /// What the machine has. One layer is tried unless its weights exceed this.
  Footprint capacity{no_limit, no_limit};
  std::size_t most_workers = 1;

  bool holds(std::uint64_t weights_bytes) const {
    return weights_bytes <= std::min(capacity.host_bytes, capacity.device_bytes);
  }
};

inline Footprint operator+(const Footprint& a, const Footprint& b) {
  return {a.host_bytes + b.host_bytes, a.device_bytes + b.device_bytes};
}

inline bool fits(const Footprint& needed, const Footprint& limit) {
  return needed.host_bytes <= limit.host_bytes && needed.device_bytes <= limit.device_bytes;
}

using SharedBundle = std::shared_ptr<const Bundle>;

struct PassOutcome {
  PassTime time;
  PassMemory memory;
  bool led_in = false;
  double turn_s = 0;               // from waking the worker until it is stopped again
  bool disturbed = false;          // the run was suspended meanwhile, so the times mean nothing
  std::vector<TensorInfo> inputs;  // See `msg::Passed`.
  std::vector<TensorInfo> outputs;
  SharedBundle published;
  std::string backward_failure;
  std::optional<FirstPrompt> first_prompt;
};

/// A process that holds a range of layers and its input. It is stopped between calls, and ends
/// with this object. Its functions throw `WorkerFailure`.
class RangeWorker {
 public:
  virtual ~RangeWorker() = default;
  virtual const msg::Loaded& loaded() const = 0;
  virtual PassOutcome pass(const msg::Pass& request) = 0;
  /// After the last pass. Workers that have all been told so do the work side by side.
  virtual void begin_release() = 0;
  /// Empty where memory cannot be read by phase.
  virtual std::optional<msg::Released> release() = 0;
};

class Executor {
 public:
  virtual ~Executor() = default;
  /// What the range's weights will take, known without loading them.
  virtual std::uint64_t expected_weights_bytes(const LayerRange& range) const = 0;
  /// False if the two can never be live at the same time.
  virtual bool can_join(const LayerRange& /*a*/, const LayerRange& /*b*/) const { return true; }
  /// Returns a text for each of those layers, which is the same for layers whose code and weights'
  /// shapes are. It is empty for a layer of which that cannot be told.
  virtual std::vector<std::string> describe_work(const std::vector<int>& layers) {
    return std::vector<std::string>(layers.size());
  }
  /// Loads those ranges side by side, for calls of `start` that follow, which throw any failure. It
  /// drops those of an earlier call that were not started.
  virtual void preload(const std::vector<LayerRange>& ranges) = 0;
  /// A pass names one of the workloads by its index.
  virtual std::unique_ptr<RangeWorker> start(const LayerRange& range,
                                             const std::vector<Workload>& workloads,
                                             const Bundle& inputs) = 0;
  /// Tensors like those that the layer would give for `inputs`; null if their shapes are not known.
  virtual SharedBundle make_up_outputs(int layer, const Workload& workload,
                                       const Bundle& inputs) = 0;
  /// Pushes the workers' weights out of the device's caches, by reading so many other bytes. With
  /// none, it frees those.
  virtual void evict(std::uint64_t bytes) = 0;
};

}  // namespace shardprof
