#pragma once

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "orchestrator/sweep/executor.hpp"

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

}  // namespace shardprof
