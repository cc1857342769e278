// Runs jobs in groups that fit the memory budget.
//
// A group's workers all stay alive, and take their passes in turns, which `Turns` chooses. Drift in
// the machine's speed then falls on all alike, and no layer finds its own weights still in the
// cache, just as in a real stage. Drift between groups is measured by timing one layer in all of
// them. A failure costs only the jobs that cannot do without what failed.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "orchestrator/profile/executor.hpp"
#include "orchestrator/profile/input_chain.hpp"
#include "orchestrator/profile/job.hpp"
#include "orchestrator/profile/stopping.hpp"

namespace shardprof {

struct SweepSettings {
  StoppingRule rule;
  Budget budget;
  std::uint64_t cache_bytes = 0;  // This is the size of the device's caches.
  // Where layers are left out because others do the same:
  std::map<int, int> stand_ins;  // as `InputChain` takes them
  std::uint64_t evict_bytes = 0;
  /// A copy with a few blocks takes no further ones beyond so many bytes.
  std::uint64_t part_bytes = no_limit;
};

struct SweepAction {
  enum class Kind { feed, load, warm_up, time };
  Kind kind = Kind::load;
  LayerRange range;
  double expected_s = 0;  // 0 if that is not known
};

/// It is called only while every worker is stopped, so its work disturbs no timing.
class SweepObserver {
 public:
  virtual ~SweepObserver() = default;
  virtual void starting(const SweepAction& step) = 0;
  /// The job has a new sample, or something else that is new for its row.
  virtual void measured(const Job& job) = 0;
  /// A group has all its samples. These are its single layers, whose workers may run further
  /// passes.
  virtual void sampled(const std::map<const Job*, RangeWorker*>& /*layers*/) {}
  virtual void finished(const Job& job) = 0;
  virtual void failed(const RowUpdates::Failed& failure) = 0;
  virtual void over_budget(const LayerRange& range, const Footprint& needed) = 0;
};

/// `inputs` are by the layer that they enter, the first at or before the first layer of every job.
/// Layers between that no job covers run once, untimed. Each job ends done, failed, or blocked by a
/// failure before it. A layer that is too large for the machine is passed with made-up outputs.
void run_sweep(std::vector<Job>& jobs, std::map<int, SharedBundle> inputs,
               const SweepSettings& settings, Executor& executor, SweepObserver& observer);

}  // namespace shardprof
