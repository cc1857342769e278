// Runs jobs in groups that fit the memory budget.
//
// A group's workers all stay alive, and each round takes one pass from each in turn. Drift in the
// machine's speed then falls on all alike, and no layer finds its own weights still in the cache,
// just as in a real stage. Drift between groups is measured by timing one layer in all of them. A
// failure costs only the jobs that cannot do without what failed.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "orchestrator/profile/executor.hpp"
#include "orchestrator/profile/job.hpp"
#include "orchestrator/profile/stopping.hpp"

namespace shardprof {

/// The tensors that enter each layer, as far as they have been made and are still needed.
class InputChain {
 public:
  /// `first` is by the layer that they enter. No layer before the first of them is asked for.
  explicit InputChain(std::map<int, SharedBundle> first) : bundles_(std::move(first)) {}

  bool has(int layer) const { return bundles_.contains(layer); }
  void put(int layer, SharedBundle bundle) { bundles_[layer] = std::move(bundle); }
  /// The last layer up to this one that has its input.
  int nearest(int layer) const { return std::prev(bundles_.upper_bound(layer))->first; }

  /// Makes the layer's input from the nearest before it, if need be. `run` gives a layer's outputs.
  /// Null if a layer that has failed is in the way.
  SharedBundle make(int layer, const std::function<SharedBundle(int, const Bundle&)>& run);
  void note_failure(int layer) { failed_.insert(layer); }

  /// Drops all but what the inputs of these layers can be made from.
  void keep_for(const std::vector<int>& layers);
  std::uint64_t bytes() const;

 private:
  std::map<int, SharedBundle> bundles_;
  std::set<int> failed_;
};

struct SweepSettings {
  StoppingRule rule;
  Budget budget;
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
  virtual void finished(const Job& job) = 0;
  virtual void failed(const LayerRange& range, const std::string& cause) = 0;
  virtual void over_budget(const LayerRange& range, const Footprint& needed) = 0;
};

/// `inputs` are by the layer that they enter, the first at or before the first layer of every job.
/// Layers between that no job covers run once, untimed. Each job ends done, failed, or blocked by a
/// failure before it.
void run_sweep(std::vector<Job>& jobs, std::map<int, SharedBundle> inputs,
               const SweepSettings& settings, Executor& executor, SweepObserver& observer);

}  // namespace shardprof
