// The tensors that enter each layer, as far as they have been made and are still needed.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "orchestrator/profile/executor.hpp"

namespace shardprof {

class InputChain {
 public:
  /// `first` is by the layer that they enter. No layer before the first of them is asked for.
  /// `stand_ins` has, for a layer that need not run, an earlier one whose outputs will do.
  explicit InputChain(std::map<int, SharedBundle> first, std::map<int, int> stand_ins = {})
      : bundles_(std::move(first)), stand_ins_(std::move(stand_ins)) {}

  bool has(int layer) const { return bundles_.contains(layer); }
  void put(int layer, SharedBundle bundle) { bundles_[layer] = std::move(bundle); }
  /// The layers that have yet to run before that one has its input, in order.
  std::vector<int> feeders(int layer) const;

  /// Makes the layer's input, if need be. `run` gives a layer's outputs, or null if it cannot. Null
  /// if such a layer is in the way, or one that has failed.
  SharedBundle make(int layer, const std::function<SharedBundle(int, const Bundle&)>& run);
  void note_failure(int layer) { failed_.insert(layer); }

  /// Drops all but what the inputs of these layers can be made from.
  void keep_for(const std::vector<int>& layers);
  std::uint64_t bytes() const;

 private:
  /// The layer whose input that one takes.
  int entry_for(int layer) const;

  std::map<int, SharedBundle> bundles_;
  std::map<int, int> stand_ins_;
  std::set<int> failed_;
};

/// Runs the layer once, in a worker of its own. Throws `WorkerFailure`.
SharedBundle outputs_of(int layer, const Workload& workload, const Bundle& inputs,
                        Executor& executor);

}  // namespace shardprof
