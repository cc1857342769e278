// What the sweep needs from the outside world. Tests script it, with no process and no clock.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "common/bundle.hpp"
#include "orchestrator/results/layer_range.hpp"

namespace shardprof {

using SharedBundle = std::shared_ptr<const Bundle>;

struct PassOutcome {
  double seconds = 0;
  bool disturbed = false;  // the run was suspended meanwhile, so the time means nothing
  std::uint64_t footprint_bytes = 0;
  std::vector<TensorInfo> outputs;
  SharedBundle published;
};

struct ShardMemory {
  std::uint64_t resident_bytes = 0;
  std::uint64_t weights_bytes = 0;
};

/// A process that holds a range of layers and its input. It is stopped between calls, and ends
/// with this object. Its functions throw `WorkerFailure`.
class RangeWorker {
 public:
  virtual ~RangeWorker() = default;
  virtual ShardMemory memory() const = 0;
  virtual PassOutcome pass(bool timed, bool publish) = 0;
};

class Executor {
 public:
  virtual ~Executor() = default;
  /// What the range's weights will take, known without loading them.
  virtual std::uint64_t expected_weights_bytes(const LayerRange& range) const = 0;
  virtual std::unique_ptr<RangeWorker> start(const LayerRange& range, const Bundle& inputs) = 0;
};

}  // namespace shardprof
